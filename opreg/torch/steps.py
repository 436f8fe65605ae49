"""Op calls that are written down and not yet run: what lowerings make and fusion rewrites."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from opreg.devices.core import Spec
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dtypes import is_inexact
from opreg.errors import UnknownNameError
from opreg.layouts import Shape
from opreg.op.call import Call
from opreg.op.definition import Op
from opreg.registry import default_dispatcher
from opreg.tensors.core import outputs_of
from opreg.tensors.operands import specs_of
from opreg.tensors.trees import flatten, map_leaves

NO_GRADIENT = "opreg has no gradient for {}; for inference, call the model under torch.no_grad()"


class Source(NamedTuple):
    """A tensor that torch holds: that of one node, or `prepare(*tensors, *numbers)` of several."""

    nodes: tuple[torch.fx.Node | None, ...]
    prepare: Callable[..., torch.Tensor] | None = None
    numbers: tuple[Any, ...] = ()

    def fetch(self, env: dict[torch.fx.Node, Any]) -> torch.Tensor:
        tensors = [node and env[node] for node in self.nodes]
        return self.prepare(*tensors, *self.numbers) if self.prepare else tensors[0]


@dataclass(eq=False)
class Value:
    """A tensor's stand-in. One without a `source` is the result of a step."""

    shape: Shape
    dtype: np.dtype[Any]
    source: Source | None = None
    requires_grad: bool = False
    is_guess: bool = False  # it comes of an op without a shape rule

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Step:
    op: Op
    arguments: dict[str, Any]  # inputs and attributes, by name
    choice: dict[str, Any]  # backend and kernel
    outputs: tuple[Value, ...]

    @property
    def inputs(self) -> list[Value]:
        return list(values_in([self.arguments[name] for name in self.op.inputs]))

    def run(self, dispatch: Callable[..., Any], tensors: dict[Value, Any]) -> None:
        arguments = substitute(self.arguments, tensors.__getitem__)
        result = dispatch(self.op.name, **arguments, **self.choice)
        results = outputs_of(result)
        tensors.update(zip(self.outputs, results, strict=True))


class Writer:
    """The `call` that a lowering gets. It raises what running the op would have raised."""

    def __init__(self, dispatcher: Dispatcher, backend: str | None, needs_grad: bool) -> None:
        self.steps: list[Step] = []
        self._dispatcher, self._backend, self._needs_grad = dispatcher, backend, needs_grad

    def __call__(self, op: str | Callable[..., Any], /, *inputs: Any, **attrs: Any) -> Any:
        try:
            definition = self._dispatcher.op(op)
        except UnknownNameError:  # the table serves every registry; a misspelt name still raises
            raise NotImplementedError(
                f"this registry has no {default_dispatcher.op(op).name}"
            ) from None
        return definition.bind(self._write)(*inputs, **attrs)

    def _write(self, op: Op, inputs: Any, attrs: Any, backend: Any, kernel: Any) -> Any:
        given = list(values_in(inputs))
        call = Call.validate(op, specs_of(op.flatten(substitute(inputs, spec_of))), attrs)
        if call.dtype.name not in op.dtypes:
            raise NotImplementedError(f"{op.name} is not defined for {call.dtype}")
        if self._needs_grad and not op.gradient and any(is_inexact(v.dtype) for v in given):
            raise NotImplementedError(NO_GRADIENT.format(op.name))
        is_guess = call.outputs is None or any(value.is_guess for value in given)
        specs = call.outputs or call.present[:1] * len(op.outputs)
        outputs = tuple(
            Value(call.as_returned(at, spec).shape, spec.dtype, is_guess=is_guess)
            for at, spec in enumerate(specs)
        )
        arguments = dict(zip((*op.inputs, *op.attrs), (*inputs, *attrs), strict=True))
        choice = {"backend": backend or self._backend, "kernel": kernel}
        self.steps.append(Step(op, arguments, choice, outputs))
        return outputs[0] if len(outputs) == 1 else outputs


def spec_of(value: Value) -> Spec:
    return Spec(value.shape, value.dtype)


def substitute(tree: Any, function: Callable[[Value], Any]) -> Any:
    return map_leaves(lambda leaf: function(leaf) if type(leaf) is Value else leaf, tree)


def values_in(tree: Any) -> Iterator[Value]:
    flatten(tree, leaves := list[Any]())
    return (leaf for leaf in leaves if type(leaf) is Value)
