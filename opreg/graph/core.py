"""Values, nodes and graphs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from opreg.cache import cached_property, freeze
from opreg.devices.core import Spec, outline
from opreg.graph.requests import Request
from opreg.graph.sizes import Guards, Size, derive, fixed, sizes_in
from opreg.layouts import Shape
from opreg.op.call import Call
from opreg.op.definition import Attrs, Op
from opreg.op.origins import Origin
from opreg.tensors.core import Tensor
from opreg.tensors.operands import specs_of


class Stage(IntEnum):
    """What a value depends on."""

    CONSTANT = 0
    SIZES = 1  # constants and the shapes of the inputs: the host works it out, once per shape
    DATA = 2


@dataclass(eq=False, repr=False)
class Value:
    """A tensor of a graph. `spec` is what it is in the call that builds the graph."""

    spec: Spec
    stage: Stage
    guards: Guards | None  # None if its shape is the same in every call
    origin: Node | Size | None = None  # what defines it, which a pass may have dropped since
    key: Hashable = None  # of a constant: equal for equal ones, in every graph of a model
    array: np.ndarray | None = None  # the example's contents, once a small one has been read
    elements: tuple[Any, ...] = ()  # of a few int64 sizes, where each is known on its own
    is_guess: bool = False  # it comes of an op without a shape rule, and no example could be run

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def is_constant(self) -> bool:
        return self.stage is Stage.CONSTANT

    @property
    def shape(self) -> Shape:
        """As integers, so that a call with another shape builds another graph. Prefer `sizes`."""
        return fixed(self.whole_shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def sizes(self) -> tuple[Any, ...]:
        """A `Size` for each axis, or an integer if every call has the same."""
        return tuple(self.whole_shape[axis] for axis in range(self.ndim))

    @cached_property
    def whole_shape(self) -> Any:
        if self.guards is None:
            return self.spec.shape
        return Size(lambda known: known.shape(self), self.spec.shape, self.guards)

    @cached_property
    def sized_spec(self) -> Any:
        """Its spec in each call, for a decision that is kept as a guard."""
        return derive(self.with_shape, self.whole_shape)

    def made_by(self, op: str) -> Node | None:
        """The node that gives it, if that calls the built-in `op`."""
        node = self.origin
        return node if type(node) is Node and node.op.key == f"opreg::{op}" else None

    def assume(self, sizes: tuple[Any, ...]) -> None:
        """Take its sizes from a front end that knows them for every call, which saves guards."""
        vars(self).update(sizes=sizes, whole_shape=derive(tuple, sizes))
        self.guards = self.guards if sizes_in(sizes) else None

    def with_shape(self, shape: Shape) -> Spec:
        return Spec(shape, *self.spec[1:])

    def takes(self, given: Spec) -> bool:
        """Whether an input can stand for a tensor, as far as that is not up to guards."""
        own = self.spec
        is_alike = (own.dtype, own.device, own.ndim) == (given.dtype, given.device, given.ndim)
        return is_alike and (self.guards is not None or own.shape == given.shape)

    def __repr__(self) -> str:
        return outline(self.spec)


@dataclass(eq=False, repr=False)
class Node:
    """One call of an op. `inputs` are flattened: each is a value, a Python scalar or None."""

    op: Op
    inputs: tuple[Any, ...]
    attrs: Attrs  # all of them in the op's order, as they were given: they may hold sizes
    call: Call  # on the example, with normalised attributes
    request: Request
    names: tuple[str, ...] = ()  # of what it stands for in the source model
    outputs: tuple[Value, ...] = ()

    @cached_property
    def values(self) -> list[Value]:
        return [each for each in self.inputs if type(each) is Value]

    @property
    def specs(self) -> list[Any]:
        return specs_of([x.spec if type(x) is Value else x for x in self.inputs])

    @cached_property
    def normalises_by_size(self) -> bool:
        """Whether other shapes could give other normalised attributes, as for a size of -1."""
        if self.has_sizes or self.is_fixed or not self.op.normalize:
            return self.has_sizes
        ranks = [x and SimpleNamespace(ndim=x.ndim, dtype=x.dtype) for x in self.call.inputs]
        try:
            self.op.normalize(*self.op.regroup(ranks), **self.call.attrs)
        except AttributeError:
            return True
        return False

    @cached_property
    def has_sizes(self) -> bool:
        return bool(sizes_in(self.attrs))

    @cached_property
    def attrs_key(self) -> Hashable:
        return freeze(tuple(self.attrs.values()))

    @cached_property
    def inputs_key(self) -> tuple[Any, ...]:
        """With the shapes of its values, all that its shape rule sees of its inputs."""
        return tuple([x.dtype if type(x) is Value else type(x) for x in self.inputs])

    @cached_property
    def is_fixed(self) -> bool:
        """Whether its shape rule sees the same in every call."""
        return not (self.has_sizes or any(value.guards for value in self.values))

    def sized_call(self, guards: Guards) -> Any:
        """`call` as it is in each call of the graph, for a decision that is kept as a guard."""
        if self.is_fixed:
            return self.call
        return Size(lambda known: known.validated(self), self.call, guards)

    @property
    def is_open(self) -> bool:
        return self.call.is_open

    @property
    def label(self) -> str:
        return self.names[-1] if self.names else self.op.name


@dataclass(frozen=True, repr=False)
class Graph:
    """Inputs, nodes in order, and outputs. A pass makes a new one, which shares what it kept."""

    inputs: tuple[Value | Size, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    guards: Guards
    updates: Mapping[Value, Value] = field(default_factory=dict)  # inputs that are overwritten
    reads: tuple[Value, ...] = ()  # values of data that a size or a guard looks into
    taps: tuple[tuple[Value, Callable[[Tensor], None]], ...] = ()  # who is shown what, each call
    renames: Mapping[Value, Value] = field(default_factory=dict)  # what passes put in whose place
    constants: Mapping[Value, Tensor] = field(default_factory=dict)  # filled in after the passes
    notes: tuple[str, ...] = ()  # why a rewrite was not made

    @property
    def roots(self) -> tuple[Value, ...]:
        """The values that are needed whether or not a node reads them."""
        tapped = (value for value, _ in self.taps)
        return (*self.outputs, *self.updates.values(), *self.reads, *tapped)

    @cached_property
    def positions(self) -> dict[Value, int]:
        """Of the node that gives each value."""
        return {value: at for at, node in enumerate(self.nodes) for value in node.outputs}

    def with_notes(self, notes: Sequence[str]) -> Graph:
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *notes))))

    def __repr__(self) -> str:
        name = _Names()
        lines = [f"graph({', '.join(f'{name(each)}: {each!r}' for each in self.inputs)}):"]
        lines += [f"  {line}" for line in self._listing(name)]
        lines += [f"  {name(old)} <- {name(new)}" for old, new in self.updates.items()]
        return "\n".join((*lines, f"  return {', '.join(map(name, self.outputs))}"))

    def _listing(self, name: Callable[[Any], str]) -> Iterator[str]:
        for node in self.nodes:
            inputs = list(node.inputs)
            while inputs[-1] is None:
                inputs.pop()
            arguments = ", ".join((*map(name, inputs), *_unusual(node.op, node.attrs)))
            results = ", ".join(f"{name(value)}: {value!r}" for value in node.outputs)
            source = f"  # {node.label}" if node.names else ""
            yield f"{results} = {node.op.name}({arguments}){source}"


class _Names(dict[Any, str]):
    def __call__(self, operand: Any) -> str:
        if type(operand) is Value and operand.stage is not Stage.DATA:
            return f"{'constant' if operand.is_constant else 'sized'} {operand!r}"
        is_named = type(operand) in (Value, Size)
        return self.setdefault(operand, f"%{len(self)}") if is_named else repr(operand)


def _unusual(op: Op, attrs: Attrs) -> Sequence[str]:
    parameters = op.signature.parameters
    return [f"{k}={v}" for k, v in attrs.items() if freeze(v) != freeze(parameters[k].default)]


def _to(x: Any, *, device: Any, layout: Any, dtype: Any) -> Any:
    """`Tensor.to`, as a node. No kernel runs it."""


TO = Op("to", _to, _to, Origin.of(_to), infer=lambda x, dtype, **_: Spec(x.shape, dtype))
