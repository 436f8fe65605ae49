"""`capture`: record a function's ops once, and replay them without dispatch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from functools import partial, update_wrapper
from typing import Any

from opreg import observers
from opreg.cache import BoundedCache, freeze
from opreg.capturing.recording import Recorder, Recording, Unreplayable
from opreg.capturing.replay import Replayer
from opreg.dispatching.dispatcher import Dispatcher
from opreg.errors import CaptureWarning, InvalidTypeError
from opreg.tensors.core import Tensor, as_tensor
from opreg.tensors.trees import flatten, is_array

MAX_SIGNATURES = 16


class Captured:
    """`is_sealed` promises that nothing which the function closes over is ever replaced."""

    def __init__(
        self, dispatcher: Dispatcher, function: Callable[..., Any], *, is_sealed: bool = False
    ) -> None:
        update_wrapper(self, function, updated=())
        self._dispatcher, self._function, self._is_sealed = dispatcher, function, is_sealed
        # None for a signature with which the function cannot be replayed.
        self._replayers: BoundedCache[Hashable, Replayer | None] = BoundedCache(MAX_SIGNATURES)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(watcher, Recorder) for watcher in observers.active.get()):
            return self._function(*args, **kwargs)  # its ops join the outer recording
        leaves: list[Any] = []
        key: list[Any] = [flatten((args, kwargs), leaves), self._dispatcher.state()]
        inputs = []
        for leaf in leaves:
            if is_array(leaf):
                inputs.append(tensor := as_tensor(leaf))
                key.append(tensor.spec)
            else:
                key.append(freeze(leaf))
        signature = tuple(key)
        try:
            replayer = self._replayers.get(signature)
        except TypeError as error:
            raise InvalidTypeError(f"[capture] an argument cannot be a key: {error}") from None
        if replayer is None and signature in self._replayers:
            return self._function(*args, **kwargs)
        if replayer is None or not replayer.recording.is_current():
            return self._record(signature, inputs, args, kwargs)
        try:
            return replayer(inputs)
        except Unreplayable as reason:
            self._give_up(signature, reason)
            return self._function(*args, **kwargs)

    def _record(self, signature: Hashable, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        recording = Recording(self._is_sealed)
        result = recording.make(self._function, inputs, args, kwargs)
        if recording.obstacle:
            self._give_up(signature, recording.obstacle)
        else:
            self._replayers.keep(signature, Replayer(recording))
        return result

    def _give_up(self, signature: Hashable, reason: object) -> None:
        name = getattr(self._function, "__qualname__", type(self._function).__name__)
        warnings.warn(CaptureWarning(f"{name} runs without replay: {reason}"), stacklevel=4)
        self._replayers.keep(signature, None)
