"""Things that serve one thread at a time, such as cuDNN's and cuBLAS's handles."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any


class _Held(threading.local):
    def __init__(self) -> None:
        self.by_gpu: dict[Any, _Loan] = {}


class _Loan:
    def __init__(self, handle: Any) -> None:
        self.handle = handle


class Handles:
    """A thread that ends leaves its handles to the next.

    Destroying one would wait for the whole GPU, and so break a graph that anyone is recording.
    """

    def __init__(self, create: Callable[[], Any]) -> None:
        self._create, self._held = create, _Held()
        self._idle: defaultdict[Any, list[Any]] = defaultdict(list)

    def on(self, gpu: Any) -> Any:
        if (loan := self._held.by_gpu.get(gpu)) is None:
            try:
                handle = self._idle[gpu].pop()
            except IndexError:
                with gpu.entered():
                    handle = self._create()
            loan = self._held.by_gpu[gpu] = _Loan(handle)
            weakref.finalize(loan, self._idle[gpu].append, handle)
        return loan.handle
