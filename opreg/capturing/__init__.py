"""`capture`: record a function's ops once, and replay them without dispatch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from functools import partial, update_wrapper
from typing import Any

from opreg import observers
from opreg.cache import BoundedCache, freeze
from opreg.capturing.recorder import Recorder
from opreg.capturing.recording import Recording, Unreplayable
from opreg.dispatching.dispatcher import Dispatcher
from opreg.errors import CaptureError, CaptureWarning, InvalidTypeError
from opreg.runtime.explanation import ModelExplanation
from opreg.runtime.variants import PerVariant, extra_pass
from opreg.tensors.core import Tensor, as_tensor
from opreg.tensors.trees import flatten, is_array

MAX_SIGNATURES = 16


class Captured:
    def __init__(
        self, dispatcher: Dispatcher, function: Callable[..., Any], *, optimize: bool = False
    ) -> None:
        update_wrapper(self, function, updated=())
        self._dispatcher, self._function = dispatcher, function
        self._new_recording = partial(Recording, dispatcher, optimize)
        # None for a signature with which the function cannot be replayed.
        self._recordings = PerVariant(
            partial(BoundedCache[Hashable, Recording | None], MAX_SIGNATURES)
        )

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else partial(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(watcher, Recorder) for watcher in observers.active.get()):
            return self._function(*args, **kwargs)  # its ops join the outer recording
        signature, inputs = self._signature(args, kwargs)
        recording = self._recordings().get(signature)
        if recording is None and signature in self._recordings():
            return self._function(*args, **kwargs)
        if recording is None or not recording.is_current():
            return self._record(signature, inputs, args, kwargs)
        try:
            return recording.replay(inputs)
        except Unreplayable as reason:
            self._give_up(signature, reason)
            return self._function(*args, **kwargs)

    def explain(self, /, *args: Any, **kwargs: Any) -> ModelExplanation:
        """Say what a replay runs. The function is called first, unless it is recorded already."""
        signature, inputs = self._signature(args, kwargs)
        recording = self._recordings().get(signature)
        if recording is None or not recording.is_current():
            self._record(signature, inputs, args, kwargs)
        if not (recording := self._recordings().get(signature)):
            raise CaptureError("[capture] the function is not replayed, so it has no graph")
        return recording.explain(inputs)

    def _signature(self, args: Any, kwargs: Any) -> tuple[Hashable, list[Tensor]]:
        leaves: list[Any] = []
        key: list[Any] = [flatten((args, kwargs), leaves), self._dispatcher.state()]
        inputs = []
        for leaf in leaves:
            if is_array(leaf):
                inputs.append(tensor := as_tensor(leaf))
                key.append(tensor.spec)
            else:
                key.append(freeze(leaf))
        try:
            hash(signature := tuple(key))
        except TypeError as error:
            raise InvalidTypeError(f"[capture] an argument cannot be a key: {error}") from None
        return signature, inputs

    def _record(self, signature: Hashable, inputs: list[Tensor], args: Any, kwargs: Any) -> Any:
        recording = self._new_recording()
        result = recording.make(self._function, inputs, args, kwargs)
        if recording.obstacle:
            self._give_up(signature, recording.obstacle)
        else:
            self._recordings().keep(signature, recording)
        return recording.replay(inputs) if extra_pass.get() else result

    def _give_up(self, signature: Hashable, reason: object) -> None:
        name = getattr(self._function, "__qualname__", type(self._function).__name__)
        if extra_pass.get():
            raise CaptureError(f"{name} has no graph to rewrite: {reason}")
        warnings.warn(CaptureWarning(f"{name} runs without replay: {reason}"), stacklevel=4)
        self._recordings().keep(signature, None)
