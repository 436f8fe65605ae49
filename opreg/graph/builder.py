"""The `call` that lowerings and patterns get. It writes nodes, and raises what running would."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import methodcaller
from typing import Any

import numpy as np

from opreg.cache import freeze
from opreg.devices.core import HOST, Device, Spec
from opreg.dispatching.menus import Menu, has_users_kernels
from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, OpregError
from opreg.graph.core import TO, Graph, Node, Stage, Value
from opreg.graph.examples import SMALL, Examples, NoExample
from opreg.graph.requests import Request
from opreg.graph.shape_tensors import array_of, follow_elements
from opreg.graph.sizes import Size, derive, examples, fixed, sizes_in
from opreg.layouts import PLAIN
from opreg.op.call import Call
from opreg.op.definition import Attrs, Op
from opreg.tensors.core import Tensor, as_constant, as_tensor, constant
from opreg.tensors.operands import SCALARS, is_literal, specs_of

MAX_SIZED_ELEMENTS = 2**16  # a larger function of the sizes, such as a mask, is left to kernels


class Builder:
    """`call(op, *inputs, **attrs)` adds a node, and gives its value or a tuple of them.

    An input is a `Value`, a Python scalar or a `Size`; any array becomes a constant. An attribute
    may hold sizes, and values, which stand for their `.tolist()`.
    """

    def __init__(self, request: Request, known: Examples | None = None) -> None:
        self.request, self.known = request, known or Examples()
        self.inputs: list[Value | Size] = []
        self.nodes: list[Node] = []
        self.names: tuple[str, ...] = ()  # for the nodes that are being written
        self.is_built_in = False  # whether opreg's own code writes, to which names mean its own ops
        self.device: Device = HOST  # for work on data whose inputs are all on the host

    def __call__(self, op: str | Op | Callable[..., Any], /, *inputs: Any, **attrs: Any) -> Any:
        definition = self.request.dispatcher.op(op, caller=self)
        try:
            given, values, backend, kernel = definition.arguments(*inputs, **attrs)
        except TypeError:
            definition.check_arguments(inputs, attrs)
            raise
        request = self.request._replace(backend=backend or self.request.backend, kernel=kernel)
        attrs = dict(zip(definition.attrs, map(self._attribute, values), strict=True))
        outputs = self.add(definition, definition.flatten(given), attrs, request).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    @property
    def has_users_kernels(self) -> bool:
        """Whether any kernel might be the user's, and so expect what the source model gives it."""
        return self.request.scope().memo(has_users_kernels)

    def has_users_kernel_for(self, op: str) -> bool:
        """Whether the user brought a kernel for that built-in op."""
        scope = self.request.scope()
        return bool(scope.memo(Menu, scope.catalog.op(f"opreg::{op}")).users)

    def lower(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`function(call, *args, **kwargs)`, for the part of the source model called `name`."""
        outer = self.names, self.is_built_in
        self.names = (name,)
        self.is_built_in = str(getattr(function, "__module__", "")).startswith("opreg.")
        try:
            return function(self, *args, **kwargs)
        except OpregError as error:
            error.args = error.args if outer[0] else (f"{error} (in {name})",)
            raise
        finally:
            self.names, self.is_built_in = outer

    def input(self, example: Tensor | Spec, *, is_fixed: bool = False) -> Value:
        """The graph's next input. Unless `is_fixed`, its sizes may differ in other calls."""
        spec = example if isinstance(example, Spec) else example.spec
        value = Value(spec.in_layout(PLAIN), Stage.DATA, None if is_fixed else self.known.guards)
        if isinstance(example, Tensor):
            self.known.tensors[value] = example
        self.inputs.append(value)
        return value

    def number(self, example: Any) -> Size:
        """The graph's next input, if that is a Python number."""
        size = Size(methodcaller("number", len(self.inputs)), example, self.known.guards)
        self.inputs.append(size)
        return size

    def constant(self, values: Any, dtype: Any = None) -> Value:
        """A copy of `values`. Pass a large one as an `opreg.constant`, which graphs then share."""
        if isinstance(values, Tensor) and values.spec.constant and dtype in (None, values.dtype):
            return self._constant(_Identity(values), lambda: values)
        tensor = as_tensor(values if dtype is None else np.asarray(values, as_dtype(dtype)))
        is_small = tensor.size <= SMALL and tensor.device == HOST
        key = freeze(tensor.layout.unpack(tensor._array, tensor.shape)) if is_small else object()
        return self._constant(key, lambda: constant(tensor))

    def folded(self, function: Callable[..., np.ndarray], /, *args: Any) -> Value:
        """The constant `function(*args)`, of the arrays of constants and of plain arguments.

        It is made once for all graphs of a model, so `function` should be the same object for each.
        """
        values = [arg for arg in args if type(arg) is Value]
        if not all(value.is_constant for value in values):
            raise InvalidArgumentError(f"expected constants to fold, got {values}")

        def make() -> Tensor:
            result = function(*(self.known.array(x) if type(x) is Value else x for x in args))
            home = values[0].spec.device if values else HOST
            return as_constant(as_tensor(np.asarray(result)).to(home))

        key = (function, *(arg.key if type(arg) is Value else freeze(arg) for arg in args))
        return self._constant(key, make)

    def on_host(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """`function(*args)` with an array for each value and a number for each `Size`.

        The result is a `Size`, unless every call of the graph gives the same. If it looks into
        data, the graph waits for that data and copies it to the host.
        """
        return derive(function, *(self._contents(x) if type(x) is Value else x for x in args))

    def decide(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """As `on_host`, but gives the example's result itself, and keeps it as a guard."""
        return fixed(self.on_host(function, *args))

    def tensor(self, sizes: Any, dtype: Any = np.int64) -> Value:
        """A small tensor of numbers or sizes: `call.tensor(x.whole_shape)` is the shape of `x`."""
        array = derive(np.array, sizes, as_dtype(dtype))
        if type(array) is not Size:
            return self.constant(array)
        has_rank_only = type(sizes) is Size and type(sizes.example) not in (tuple, *SCALARS)
        spec = Spec(array.example.shape, array.example.dtype).in_layout(PLAIN)
        if not has_rank_only and spec.ndim:
            fixed(derive(np.shape, array))
        value = Value(spec, Stage.SIZES, array.guards if has_rank_only else None, array)
        elements = tuple(sizes) if type(sizes) in (tuple, list) else (sizes,)
        if spec.dtype == np.int64 and all(type(x) is int for x in examples(elements)):
            value.elements = elements
        return value

    def moved(self, value: Value, device: Device) -> Value:
        """`value.to(device)`."""
        form = {"device": device, "layout": None, "dtype": value.dtype}
        return self.add(
            TO, [value], form, self.request, [value.spec._replace(device=device)]
        ).outputs[0]

    def graph(self, outputs: Sequence[Any], updates: Mapping[Value, Value] | None = None) -> Graph:
        """`updates` says what each call leaves in those of its inputs that it overwrites."""
        values = tuple(x if type(x) is Value else self.constant(x) for x in outputs)
        known, inputs, nodes = self.known, tuple(self.inputs), tuple(self.nodes)
        return Graph(inputs, nodes, values, known.guards, dict(updates or {}), tuple(known.reads))

    def add(
        self,
        op: Op,
        operands: Sequence[Any],
        attrs: Attrs,
        request: Request,
        results: Sequence[Spec] = (),
    ) -> Node:
        """A node from its parts. `results` are for a caller who has run it already."""
        inputs = self._operands(operands)
        specs = specs_of([x.spec if type(x) is Value else x for x in inputs])
        call = Call.validate(op, specs, examples([*attrs.values()]))
        node = Node(op, inputs, attrs, call, request, self.names)
        is_guess = any(value.is_guess for value in node.values)
        tensors: Sequence[Tensor] = ()
        if not results and node.is_open:
            try:
                tensors = self.known.run(node)
                results = [tensor.spec for tensor in tensors]
            except NoExample:
                is_guess, results = True, _guessed(call)
        if not results:
            inferred = (spec._replace(device=call.device) for spec in call.outputs or ())
            results = [call.as_returned(at, spec) for at, spec in enumerate(inferred)]
        stage = _stage(node, results)
        if stage is Stage.DATA and call.device == HOST != self.device and op is not TO:
            first = next(iter(node.values), None) or self.tensor(inputs[0], call.present[0].dtype)
            at = [x is first for x in inputs].index(True) if node.values else 0
            moved = (*inputs[:at], self.moved(first, self.device), *inputs[at + 1 :])
            return self.add(op, moved, attrs, request)
        guards = None if node.is_fixed and not node.is_open else self.known.guards
        key = stage is Stage.CONSTANT and (op, node.attrs_key, *map(_key, inputs))
        node.outputs = tuple(
            Value(
                Spec(spec.shape, spec.dtype, PLAIN, spec.device, bool(key)).in_layout(PLAIN),
                stage,
                guards,
                node,
                key and (key, at),
                is_guess=is_guess,
            )
            for at, spec in enumerate(results)
        )
        if tensors:
            self.known.keep(node, tensors)
        if stage is Stage.SIZES:  # later calls will need its constants, when the examples are gone
            for value in filter(lambda each: each.is_constant, node.values):
                self.known.array(value)
            follow_elements(node)
        self.nodes.append(node)
        return node

    def _constant(self, key: Hashable, make: Callable[[], Tensor]) -> Value:
        known = self.known
        if key not in known.constants:
            # A weak entry whose key is its own tensor would never go.
            tensor = make() if type(key) is _Identity else known.shared(key, make)
            known.constants[key] = value = Value(tensor.spec, Stage.CONSTANT, None, key=key)
            known.tensors[value] = tensor
        return known.constants[key]

    def _operands(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        given = [
            x if type(x) in (Value, Size) or is_literal(x) else self.constant(x) for x in operands
        ]
        if not sizes_in(given):
            return tuple(given)
        specs: Any = specs_of([x.spec if type(x) is Value else examples(x) for x in given])
        pairs = zip(given, specs, strict=True)
        return tuple(self.tensor(x, spec.dtype) if type(x) is Size else x for x, spec in pairs)

    def _attribute(self, given: Any) -> Any:
        if type(given) in (tuple, list):
            return type(given)(map(self._attribute, given))
        return self.on_host(np.ndarray.tolist, given) if type(given) is Value else given

    def _contents(self, value: Value) -> Any:
        known = self.known
        if value.is_constant:
            return known.array(value)
        if value.elements:
            return derive(array_of, value.elements, value.spec.shape)
        if value.stage is Stage.DATA:
            known.reads[value] = None
        if value not in known.guards.sizes:
            size = Size(methodcaller("contents", value), known.array(value), known.guards)
            known.guards.sizes[value] = size
        return known.guards.sizes[value]


class _Identity:
    """A tensor as a key. Its own `==` compares values."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __hash__(self) -> int:
        return id(self._tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._tensor is self._tensor


def _key(operand: Any) -> Hashable:
    return operand.key if type(operand) is Value else freeze(operand)


def _stage(node: Node, results: Sequence[Spec]) -> Stage:
    """A user's op is never run ahead of its time: it may keep state, or draw random numbers."""
    if not node.op.is_built_in or node.op is TO or node.request.kernel or node.is_open:
        return Stage.DATA
    stage = max((x.stage for x in node.values), default=Stage.CONSTANT)
    if stage is Stage.DATA or (stage is Stage.CONSTANT and not node.has_sizes):
        return stage
    is_small = all(x.spec.size <= SMALL for x in node.values if x.is_constant)
    fits = is_small and all(spec.size <= MAX_SIZED_ELEMENTS for spec in results)
    return Stage.SIZES if fits and not node.op.images else Stage.DATA


def _guessed(call: Call) -> list[Spec]:
    """The front end may know better, and set the value's spec."""
    specs = call.outputs or call.present[:1] * len(call.op.outputs)
    return [
        call.as_returned(at, spec._replace(shape=tuple(size or 1 for size in spec.shape)))
        for at, spec in enumerate(specs)
    ]
