"""Writing nodes of dynamo's graph into one of ours."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opreg.errors import UnknownNameError
from opreg.graph import Builder, Size, Value, fixed
from opreg.graph.core import TO, Stage
from opreg.graph.examples import NoExample
from opreg.graph.sizes import derive
from opreg.layouts import PLAIN
from opreg.registry import default_dispatcher
from opreg.torch import compat, table
from opreg.torch.expansion import Expansion
from opreg.torch.graph import (
    SYMBOLIC,
    Graph,
    example_of,
    is_arithmetic,
    is_aside,
    is_member,
    is_number,
    name_of,
    returned_input,
    tensors_of,
    viewed_input,
)
from opreg.torch.memory import REPEATS, Memory, View
from opreg.torch.symbols import DEPENDS_ON_DATA, Example, Symbols, in_terms_of
from opreg.torch.tensors import device_of, from_torch

UNMAPPED = "no op is mapped to it"


def is_about_sizes(node: Node) -> bool:
    return name_of(node) in ("getattr", "numel", "size", "sym_numel", "sym_size") and is_number(
        node
    )


class Translation:
    """`outside(node)` gives the value or number for a node that is not translated here."""

    def __init__(
        self,
        call: Builder,
        graph: Graph,
        expansions: Mapping[Node, Expansion],
        symbols: Symbols,
        outside: Callable[[Node], Any],
    ) -> None:
        self._call, self._graph, self._expansions = call, graph, expansions
        self._symbols, self._outside = symbols, outside
        self._known: dict[Node, Any] = {}  # a view, a number, or a tuple of either
        self._owners: dict[Memory, Node] = {}  # for the tensors from outside
        self._sizes: dict[Any, Any] = {}  # by expression, those that sympy might get wrong
        self.given: dict[Node, Any] = {}  # what came from outside
        self.written: dict[Node, None] = {}  # those of them that were written to

    def add(self, node: Node) -> None:
        """Raises `NotImplementedError` with the reason, if the node must stay in torch."""
        start = len(self._call.nodes)
        try:
            self._known[node] = self._translated(node, _label(node))
        except NoExample:
            raise NotImplementedError(DEPENDS_ON_DATA) from None
        for made in self._call.nodes[start:]:
            if made.op is not TO and made.call.dtype.name not in made.op.dtypes:
                raise NotImplementedError(f"{made.op.name} is not defined for {made.call.dtype}")

    def read(self, tree: Any) -> Any:
        """With values and sizes for nodes, and tuples for fx's immutable lists."""
        if isinstance(tree, Node):
            return self.read(self._find(tree))
        if isinstance(tree, View):
            return tree.read(self._call)
        if isinstance(tree, list | tuple):
            return tuple(map(self.read, tree))
        if isinstance(tree, dict):
            return {key: self.read(item) for key, item in tree.items()}
        return self._call.constant(from_torch(tree)) if isinstance(tree, torch.Tensor) else tree

    def _translated(self, node: Node, label: str) -> Any:
        if is_aside(node):
            return None
        if node.op == "placeholder":  # a size within an expansion
            return self._symbolic(example_of(node))
        if is_about_sizes(node) or is_arithmetic(node):
            return self._number(node)
        if is_member(node):
            return self._find(node.args[0])[node.args[1]]
        lowering = table.find_lowering(node)
        problem = table.misfit(lowering, node.args, node.kwargs) if lowering else UNMAPPED
        if lowering and not problem and tensors_of(node):
            return self._lowered(node, lowering, label)
        if node not in self._expansions:
            raise NotImplementedError(problem or UNMAPPED)
        inputs, nodes, result = self._expansions[node]
        self.read(node.all_input_nodes)
        self._known |= {inner: self._find(outer) for inner, outer in inputs.items()}
        for inner in nodes:
            self._known[inner] = self._translated(inner, label)
        made = [x for x in compat.tree_leaves(result) if isinstance(x, Node)]
        for inner, value in zip(made, self._checked(node, self.read(made)), strict=True):
            if not self._graph.is_alias(node):
                self._known[inner] = View(Memory(value), value)
        return map_arg(result, self._known.__getitem__)

    def _lowered(self, node: Node, lowering: table.Lowering, label: str) -> Any:
        call, tensors = self._call, tensors_of(node)
        expected = self._symbols.describe(node, tensors[0])
        args, kwargs = self.read(node.args), self.read(node.kwargs)
        if table.wants_result(lowering):
            kwargs["result"] = expected
        elif not table.is_built_in(lowering):
            args, kwargs = fixed((args, kwargs))  # it may check that a number is a float
        call.device = device_of(expected.device)
        try:
            result = call.lower(label, lowering, *args, **kwargs)
        except UnknownNameError as error:  # the table serves every registry
            if call.request.dispatcher is default_dispatcher:
                raise
            raise NotImplementedError(f"this registry has no such op: {error}") from None
        values = self._checked(node, result if isinstance(result, tuple | list) else [result])
        views = tuple(map(partial(self._placed, node), values, tensors))
        return views[0] if isinstance(example_of(node), torch.Tensor) else views

    def _checked(self, node: Node, values: Any) -> list[Value]:
        """Where torch promotes or rounds a size otherwise than our op does, torch is right."""
        expected = [self._symbols.describe(node, tensor) for tensor in tensors_of(node)]
        if len(values) != len(expected) or any(type(value) is not Value for value in values):
            raise NotImplementedError(f"it has {len(expected)} result(s), its lowering {values}")
        values = list(map(self._as_described, values, expected))
        for value, tensor in zip(values, tensors_of(node), strict=True):
            self._assume_sizes(value, tensor)
        return values

    def _assume_sizes(self, value: Value, example: torch.Tensor) -> None:
        """What dynamo knows to be fixed or equal, patterns need not check for each shape."""
        if value.guards and self._symbols.is_exact(shape := tuple(example.shape)):
            value.assume(in_terms_of(shape, self._symbol))

    def _as_described(self, value: Value, example: Example) -> Value:
        if value.is_guess:
            value.spec = value.with_shape(example.shape)._replace(dtype=example.dtype)
            value.spec, value.is_guess = value.spec.in_layout(PLAIN), False
        if (value.spec.shape, value.dtype) != (example.shape, example.dtype):
            raise NotImplementedError(
                f"it gives {example.dtype}{list(example.shape)} in torch, and {value!r} here"
            )
        device = device_of(example.device)
        is_elsewhere = value.stage is Stage.DATA and value.spec.device != device
        return self._call.moved(value, device) if is_elsewhere else value

    def _placed(self, node: Node, value: Value, example: torch.Tensor) -> View:
        if returned := returned_input(node):
            view = self._find(returned)
            if value is not view.read(self._call):
                self._write(view, value)
            return view
        viewed = viewed_input(node, example)
        return View(self._find(viewed).memory if viewed else Memory(value), value)

    def _write(self, view: View, value: Value) -> None:
        if owner := self._owners.get(view.memory):
            if example_of(owner).requires_grad or self.given[owner].is_constant:
                raise NotImplementedError("it writes in place to a weight, or under autograd")
            if len(self.given.keys() & self._graph.aliases[owner]) > 1:
                raise NotImplementedError("it writes in place to memory that two tensors share")
            if self._symbols.describe(owner, example_of(owner)).may_overlap:
                raise NotImplementedError(REPEATS)
            self.written[owner] = None
        view.write(self._call, value)

    def _find(self, node: Node) -> Any:
        if node in self._known:
            return self._known[node]
        if not self._graph.aliases[node].isdisjoint(self.written):
            raise NotImplementedError("it reads memory that was written under another name")
        if not (is_number(node) or isinstance(example_of(node), torch.Tensor)):
            raise NotImplementedError(f"its argument {node.name} is no tensor and no number")
        self.given[node] = found = self._outside(node)
        if type(found) is Value:
            self._assume_sizes(found, example_of(node))
            found = View(Memory(found), found)
            self._owners[found.memory] = node
            self._note_sizes(node, found)
        elif isinstance(example_of(node), SYMBOLIC):
            self._sizes.setdefault(example_of(node).node.expr, found)
        self._known[node] = found
        return found

    def _note_sizes(self, node: Node, view: View) -> None:
        sizes = zip(example_of(node).shape, view.read(self._call).sizes, strict=True)
        for theirs, ours in sizes:
            if not self._symbols.is_exact(theirs):
                self._sizes.setdefault(theirs.node.expr, ours)

    def _number(self, node: Node) -> Any:
        example = example_of(node)
        if self._symbols.is_exact(example):
            return in_terms_of(example, self._symbol)
        args, kwargs = self.read(node.args), self.read(node.kwargs)
        if is_arithmetic(node):
            function = partial(node.target, **fixed(kwargs)) if kwargs else node.target
            number = function(*args) if node.target is operator.getitem else derive(function, *args)
        elif name_of(node).endswith("numel"):
            number = prod(args[0].sizes)
        else:
            axis = next((x for x in (*args[1:], *kwargs.values()) if type(x) is int), slice(None))
            number = args[0].sizes[axis]
        if isinstance(example, SYMBOLIC):
            self._sizes[example.node.expr] = number
        return number

    def _symbolic(self, number: Any) -> Size:
        if not self._symbols.is_exact(number) and number.node.expr in self._sizes:
            return self._sizes[number.node.expr]
        return in_terms_of(number, self._symbol)

    def _symbol(self, symbol: Any) -> Any:
        if symbol in self._symbols.inputs:
            return self._find(self._symbols.inputs[symbol])
        if symbol not in self._sizes:
            raise NotImplementedError(DEPENDS_ON_DATA)
        return self._sizes[symbol]


def _label(node: Node) -> str:
    """As `layers.0.mlp.linear`: the module that makes the call, and the call."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = (
        paths[-1].partition("]")[2].replace("._modules['", ".").replace("']", "") if paths else ""
    )
    return f"{path}.{name_of(node)}".lstrip(".") if path else node.name
