"""Compiling loops with numba, once for each dtype, and keeping them on disk."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numba
import numpy as np
from numba.extending import register_jitable

from opreg.backends.cpu.numba_internals import LEAN_OPTIONS, keep_on_disk
from opreg.backends.cpu.threads import for_ranges

Input = Annotated[np.ndarray, "read-only"]
Output = np.ndarray

_OPTIONS = {"error_model": "numpy", **LEAN_OPTIONS}

inline: Callable[[Callable[..., Any]], Any] = register_jitable(forceinline=True, **_OPTIONS)
subroutine: Callable[[Callable[..., Any]], Any] = register_jitable(**_OPTIONS)


class Loop:
    """Decorates `function(start, stop, *args)`, which does the tasks from `start` to `stop`.

    The dtype of the first argument must decide the types of the rest. A parameter annotated `Input`
    takes read-only and writable arrays with the same machine code.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: dict[np.dtype[Any], Callable[..., Any]] = {}

    def __call__(
        self, tasks: int, work: int, *args: Any, scratch: Callable[[], Any] | None = None
    ) -> list[Any]:
        """Do all tasks, in parallel if `work` repays it. `scratch` makes a last argument."""

        def run(start: int, stop: int) -> Any:
            given = (start, stop, *args, scratch()) if scratch else (start, stop, *args)
            return (self._compiled.get(args[0].dtype) or self._compile(given))(*given)

        return for_ranges(run, tasks, work)

    def _compile(self, given: Sequence[Any]) -> Callable[..., Any]:
        dtype = given[2].dtype
        parameters = inspect.signature(self._function).parameters.values()
        signature = tuple(
            numba.typeof(value).copy(readonly=True)
            if p.annotation is Input
            else numba.typeof(value)
            for p, value in zip(parameters, given, strict=True)
        )
        fresh = numba.njit(nogil=True, **_OPTIONS)(self._function)
        # Each dtype has its own files, so processes that compile side by side cannot mix them up.
        name = f"{self._function.__module__}.{self._function.__name__}.{dtype}"
        keep_on_disk(fresh, name, _SOURCES)
        return self._compiled.setdefault(dtype, fresh.compile(signature))


def _digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).digest()


# numba itself would see a change to the loop's file only, and not to its helpers'.
_SOURCES = _digest(Path(__file__).parent)
