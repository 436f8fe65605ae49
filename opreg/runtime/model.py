"""`opreg.load`: a model file as a function of arrays."""

from __future__ import annotations

import os
import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol

import numpy as np

from opreg.devices.core import Spec, outline
from opreg.dispatching.dispatcher import DefaultDispatcher, Dispatcher
from opreg.errors import InvalidArgumentError, InvalidTypeError, ModelFileError, unknown
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Value
from opreg.runtime.explanation import ModelExplanation
from opreg.runtime.runner import Runner
from opreg.tensors.core import Tensor, as_tensor
from opreg.tensors.trees import is_array


class Port(NamedTuple):
    """An input or output, as its file declares it. A size that may vary is a name, or None."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str | None, ...] | None = None

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(type(size) is int for size in self.shape)

    def takes(self, spec: Spec) -> bool:
        shape = spec.shape if self.shape is None else self.shape
        sizes = zip(shape, spec.shape, strict=False)
        fits = all(type(wanted) is not int or wanted == size for wanted, size in sizes)
        return fits and len(shape) == spec.ndim and (self.dtype is None or self.dtype == spec.dtype)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if s is None else s for s in self.shape]
        return f"{self.name}: {self.dtype or 'any'}[{', '.join(map(str, sizes))}]"


class Source(Protocol):
    """What a reader makes of a path. It pickles with its weights.

    If it has a true `is_random`, `build` gets one more input: a uint64 seed, new in each call.
    """

    @property
    def inputs(self) -> Sequence[Port]: ...
    @property
    def outputs(self) -> Sequence[Port]: ...
    def build(self, call: Builder, *inputs: Value) -> Sequence[Value]: ...


class Model:
    """Call it with arrays, by position or by name, for a tuple of tensors that are yours to keep.

    Threads may share one, and it pickles.
    """

    def __init__(self, dispatcher: Dispatcher, source: Source, backend: str | None = None) -> None:
        dispatcher.scope().require(backend)
        self.inputs, self.outputs = tuple(source.inputs), tuple(source.outputs)
        self.dispatcher, self.source, self.backend = dispatcher, source, backend
        self._runner = Runner(dispatcher, partial(_graph, source), backend)

    def __call__(self, /, *inputs: Any, **named: Any) -> tuple[Tensor, ...]:
        return tuple(self._runner(self._tensors(inputs, named)))

    def explain(self, /, *inputs: Any, **named: Any) -> ModelExplanation:
        """Say what a call would run: each kernel, what was fused, and what a pattern declined."""
        return ModelExplanation(self._runner.schedule(self._tensors(inputs, named)))

    def _tensors(self, inputs: Sequence[Any], named: dict[str, Any]) -> list[Tensor]:
        if named or len(inputs) != len(self.inputs):
            inputs = self._in_order(inputs, named)
        tensors = list(map(_checked, self.inputs, inputs))
        if getattr(self.source, "is_random", False):
            tensors.append(as_tensor(np.array(random.getrandbits(64), np.uint64)))
        return tensors

    def _in_order(self, inputs: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        names = [port.name for port in self.inputs]
        for name in named:
            if name not in names:
                raise InvalidTypeError(unknown("input", name, names))
            if name in names[: len(inputs)]:
                raise InvalidTypeError(f"the input {name} is given twice")
        if len(inputs) > len(names):
            raise InvalidTypeError(f"expected the inputs {', '.join(names)}, got {len(inputs)}")
        if missing := [port for port in self.inputs[len(inputs) :] if port.name not in named]:
            raise InvalidTypeError(f"expected also the input {' and '.join(map(str, missing))}")
        return [*inputs, *(named[name] for name in names[len(inputs) :])]

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self.dispatcher, DefaultDispatcher):
            raise InvalidTypeError("a model of a private registry cannot be pickled")
        return _restored, (self.source, self.backend)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return f"Model({inputs}) -> ({outputs})"


def load(dispatcher: Dispatcher, path: str | os.PathLike[str], backend: str | None) -> Model:
    config, file = dispatcher.loaded_scope().config, Path(path).expanduser()
    if not file.exists():
        raise ModelFileError(f"{file}: no such file or folder")
    readers, kind = config.settings.readers, "/" if file.is_dir() else file.suffix.lower()
    if kind not in readers:
        suffixes = ", ".join(sorted(readers.keys() - {"/"}))
        raise ModelFileError(f"{file}: expected a folder, or a name that ends in one of {suffixes}")
    read = config.place_of("readers", kind).check(resolve_name, readers[kind])
    return Model(dispatcher, read(file), backend)


def _restored(source: Source, backend: str | None) -> Model:
    return Model(resolve_name("opreg:_default").dispatcher, source, backend)


def _graph(source: Source, call: Builder, inputs: Sequence[Tensor]) -> Graph:
    ports = zip((*source.inputs, Port("seed", shape=())), inputs, strict=False)
    values = [call.input(tensor, is_fixed=port.is_fixed) for port, tensor in ports]
    return call.graph(source.build(call, *values))


def _checked(port: Port, given: Any) -> Tensor:
    """Python's numbers and lists take the input's dtype. An array must have it."""
    try:
        tensor = as_tensor(given if is_array(given) else np.asarray(given))
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(f"expected the input {port}: {error}") from None
    if not is_array(given) and port.dtype and np.can_cast(tensor.dtype, port.dtype, "same_kind"):
        tensor = tensor.to(dtype=port.dtype)
    if not port.takes(tensor.spec):
        raise InvalidArgumentError(f"expected the input {port}, got {outline(tensor.spec)}")
    return tensor
