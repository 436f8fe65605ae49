"""What dynamo's example tensors say about its graph: sizes, aliases and writes.

The graph is used as dynamo made it, since tracing it again to ATen ops would cost more than the
rest of the first call. So it holds views and in-place calls, and our ops only ever make copies.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.multiprocessing.reductions import StorageWeakRef

from opreg.torch import compat
from opreg.torch.tensors import DTYPES

_LAYERS = ("batch_norm", "conv2d", "conv_transpose2d", "linear")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Example(NamedTuple):
    """What torch would make of a node, for the sizes at hand."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    device: torch.device
    requires_grad: bool


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [leaf for leaf in compat.tree_leaves(example_of(node)) if isinstance(leaf, torch.Tensor)]


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).removesuffix(".default")


def is_number(node: Node) -> bool:
    """Whether the node is a number, or a shape."""
    example = example_of(node)
    members = example if isinstance(example, tuple) else [example]
    return all(isinstance(member, (int, float, *_SYMBOLIC)) for member in members)


def is_arithmetic(node: Node) -> bool:
    """Whether the node computes a number from numbers."""
    inputs = node.all_input_nodes
    return bool(inputs) and is_number(node) and all(map(is_number, inputs))


class Graph:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        self.module = module
        self.nodes: list[Node] = list(module.graph.nodes)
        self.inputs = [node for node in self.nodes if node.op == "placeholder"]
        self._position = {node: at for at, node in enumerate(self.nodes)}
        self._follow_in_place_calls()
        self._tensors = {node: tensors_of(node) for node in self.nodes}
        self._aliases = self._find_aliases()
        self._reshaped = {
            alias
            for node in filter(_reshapes_in_place, self.nodes)
            for alias in self._aliases[node]
        }
        self.numbers = [at for at, node in enumerate(self.inputs) if _holds_number(node)]
        self.weights = [at for at, node in enumerate(self.inputs) if self._is_weight(node)]
        self.makes_tangents = any(name_of(node) == "_make_dual" for node in self.nodes)
        self.is_training = torch.is_grad_enabled() and any(
            tensor.requires_grad
            for node in self.nodes
            if node.op != "placeholder" and not self.is_alias(node)
            for tensor in self._tensors[node]
        )

    def is_alias(self, node: Node) -> bool:
        """Whether the node returns memory that it was given: a view, or a tensor that it wrote."""
        return any(given in self._aliases[node] for given in node.all_input_nodes)

    def is_view(self, node: Node) -> bool:
        """Whether the node returns memory that it was given, and surely leaves it as it was."""
        if not self.is_alias(node) or node in self._reshaped:
            return False
        examples = map(example_of, node.all_input_nodes)
        given = [example for example in examples if isinstance(example, torch.Tensor)]
        is_new = not any(result is tensor for result in self._tensors[node] for tensor in given)
        return is_new or not self._is_written(node)

    def may_copy(self, node: Node) -> bool:
        """Whether an alias could be a copy: nothing else will ever see the memory that it got."""
        at = self._position[node]
        earlier = [alias for alias in self._aliases[node] if self._position[alias] < at]
        return all(
            alias.op not in ("placeholder", "get_attr")
            and all(self._position[user] <= at for user in alias.users)
            for alias in earlier
        )

    def describe(self, node: Node, tensor: torch.Tensor, symbols: Symbols) -> Example:
        """One of the node's tensors, unless it is of a kind that only torch can work on."""
        if not _is_dense(tensor):
            raise NotImplementedError("opreg takes only ordinary dense tensors")
        if tensor.dtype not in DTYPES or tensor.device.type not in ("cpu", "cuda"):
            raise NotImplementedError(f"opreg takes no {tensor.dtype} on {tensor.device}")
        if node in self._reshaped:
            raise NotImplementedError("the tensor is later reshaped or detached in place")
        shape, strides = symbols.evaluate(tensor.shape), symbols.evaluate(tensor.stride())
        dtype = DTYPES[tensor.dtype]
        return Example(tuple(shape), strides, dtype, tensor.device, tensor.requires_grad)

    def _follow_in_place_calls(self) -> None:
        """After `x.relu_()`, have the graph go on from that call's result and not from `x`."""
        for node in self.nodes:
            if not isinstance(result := example_of(node), torch.Tensor):
                continue
            for given in node.all_input_nodes:
                if example_of(given) is result:
                    for user in list(given.users):
                        if self._position[user] > self._position[node]:
                            user.replace_input_with(given, node)

    def _find_aliases(self) -> dict[Node, set[Node]]:
        memories: dict[Node, list[Any]] = {}
        holders, real = defaultdict(set), dict[Any, Any]()
        for node, tensors in self._tensors.items():
            if _is_idle_dropout(node):
                real[_memory(tensors[0])] = memories[node.all_input_nodes[0]][0]
            memories[node] = [real.get(memory, memory) for memory in map(_memory, tensors)]
            for memory in memories[node]:
                holders[memory].add(node)
        return {node: set().union(*(holders[each] for each in memories[node])) for node in memories}

    def _is_written(self, node: Node) -> bool:
        tensors = [tensor for alias in self._aliases[node] for tensor in self._tensors[alias]]
        users = (user for alias in self._aliases[node] for user in alias.users)
        is_counted = any(tensor.is_inference() or compat.version_of(tensor) for tensor in tensors)
        return is_counted or any(map(_writes_uncounted, users))

    def _is_weight(self, node: Node) -> bool:
        """A parameter, or a buffer of a layer. Other buffers may be state that is written to."""
        if not compat.is_module_state(node) or not _is_dense(example_of(node)):
            return False
        is_of_layers = all(name_of(u) in _LAYERS and node in u.args[1:] for u in node.users)
        is_parameter = isinstance(example_of(node), torch.nn.Parameter)
        return (is_parameter or is_of_layers) and not self._is_written(node)


class Symbols:
    """The values of a dynamic graph's symbols in one call.

    sympy rearranges sums and products of floats, so Python redoes the graph's own arithmetic.
    """

    def __init__(self, graph: Graph, arguments: Sequence[Any]) -> None:
        self._values: dict[Any, Any] = {}
        for at in graph.numbers:
            node, given = graph.inputs[at], arguments[at]
            if not isinstance(given, torch.Tensor):
                self._values[example_of(node).node.expr] = given
                continue
            for user in node.users:
                if isinstance(number := example_of(user), _SYMBOLIC):
                    self._values[number.node.expr] = given.item()
        self._computed: dict[Node, Any] = {}
        self._ambiguous: set[Any] = set()  # one expression to sympy, and two values to Python
        for node in graph.nodes if graph.numbers else ():
            if node.op == "call_function" and is_arithmetic(node):
                with suppress(NotImplementedError, ArithmeticError, ValueError):
                    self._compute(node)

    def _compute(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self.number)
        self._computed[node] = value = node.target(*args, **kwargs)
        if isinstance(example := example_of(node), torch.SymInt):
            expression = example.node.expr
            if self._values.setdefault(expression, value) != value:
                self._ambiguous.add(expression)

    def number(self, node: Node) -> Any:
        return self._computed[node] if node in self._computed else self.evaluate(example_of(node))

    def evaluate(self, number: Any) -> Any:
        if isinstance(number, tuple):
            return type(number)(list(map(self.evaluate, number)))
        if not isinstance(number, _SYMBOLIC):
            return number
        expression = number.node.expr
        if expression.has(*self._ambiguous):
            raise NotImplementedError("a size depends on how floats are rounded")
        if expression not in self._values:
            if not expression.free_symbols <= self._values.keys():
                raise NotImplementedError("a size or an attribute depends on the data")
            if re.search(r"floor.*\d\.\d", str(expression), re.IGNORECASE):
                raise NotImplementedError("sympy rounds a float's // otherwise than Python does")
            self._values[expression] = expression.xreplace(self._values)
        return number.node.pytype(self._values[expression])


def _holds_number(node: Node) -> bool:
    """Dynamo passes a dynamic int as it is, and a dynamic float in a tensor."""
    return compat.is_float_in_tensor(node) or isinstance(example_of(node), _SYMBOLIC)


def _memory(tensor: torch.Tensor) -> Any:
    return StorageWeakRef(tensor.untyped_storage()) if _is_dense(tensor) else id(tensor)


def _is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) is compat.FakeTensor
    return is_plain and tensor.layout == torch.strided and not tensor.is_nested


def _is_idle_dropout(node: Node) -> bool:
    """It returns the very tensor that it got, though its example is a copy."""
    if not re.fullmatch(r"\w*dropout(\dd)?", name_of(node)) or not tensors_of(node):
        return False
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    return given.get("training", given.get("train")) is False or given.get("p") == 0


def _writes_uncounted(node: Node) -> bool:
    """These calls write to their arguments, and leave the examples' version counters alone."""
    if name_of(node) == "batch_norm":
        return bool(node.args[5] if len(node.args) > 5 else node.kwargs.get("training"))
    return bool(re.fullmatch(r"_(foreach|fused)_\w+_", name_of(node)))


def _reshapes_in_place(node: Node) -> bool:
    """Such a call changes the example of every earlier node of its tensor, too."""
    name = name_of(node)
    op = getattr(torch.ops.aten, name, None) if name.endswith("_") and name[0] != "_" else None
    overloads = [getattr(op, overload) for overload in op.overloads()] if op else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)
