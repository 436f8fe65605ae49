"""A call that the table lacks, as the ATen calls that torch makes of it.

This is how indexing, `einsum` and the long tail of `torch.nn.functional` get by without entries.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from opreg.torch import compat, table
from opreg.torch.decompositions import decomposition_of
from opreg.torch.graph import (
    SYMBOLIC,
    Graph,
    example_of,
    is_dense,
    is_member,
    is_number,
    name_of,
    returned_input,
    tensors_of,
)

_MODULES = ("torch", "_operator", "builtins")


class Expansion(NamedTuple):
    inputs: dict[Node, Node]  # the node of the outer graph for each placeholder
    nodes: list[Node]
    result: Any


def expansions(graph: Graph) -> dict[Node, Expansion]:
    """Made while dynamo compiles, so that it guards whatever a decomposition asks about a size."""
    found, entered = {}, {}
    with ExitStack() as stack:
        for node in graph.nodes:
            if name_of(node) == "_enter_autocast":
                entered[node] = stack.enter_context(ExitStack())
                entered[node].enter_context(torch.autocast(*node.args))
            elif name_of(node) == "_exit_autocast" and node.args[0] in entered:
                entered[node.args[0]].close()
            elif _needs_one(graph, node) and (expansion := _expanded(node)):
                found[node] = expansion
    return found


def _needs_one(graph: Graph, node: Node) -> bool:
    module = str(getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    if not (node.op == "call_method" or (node.op == "call_function" and module in _MODULES)):
        return False
    lowering = table.find_lowering(node)
    if lowering and not (table.is_built_in(lowering) and table.misfit(lowering, *_given(node))):
        return False
    tensors = tensors_of(node.args[0] if node.target is operator.setitem else node)
    inputs = [x for x in node.all_input_nodes if not is_number(x)]
    return (
        bool(tensors)
        and all(map(is_dense, (*tensors, *map(example_of, inputs))))
        and not (is_member(node) or graph.needs_grad(node) or node in graph.reshaped)
        and not (graph.is_training and returned_input(node))
    )


def _given(node: Node) -> tuple[Any, Any]:
    return map_arg((node.args, node.kwargs), example_of)


def _expanded(node: Node) -> Expansion | None:
    recorder, (args, kwargs) = _Recorder(node), _given(node)
    example = tensors_of(node.args[0] if node.target is operator.setitem else node)[0]
    try:
        function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
        # In inference mode, ops that are made of others reach the recorder whole.
        modes = torch.inference_mode(), _without_cached_casts(), compat.python_dispatcher()
        with ExitStack() as stack:
            for mode in (*modes, example.fake_mode, recorder):
                stack.enter_context(mode)
            result = function(*args, **kwargs)
        result = recorder.named(result)
    except Exception:  # whatever torch cannot run on examples stays with it
        return None
    has_hidden_effect = name_of(node).endswith("_") and not recorder.calls
    return None if has_hidden_effect else Expansion(recorder.inputs, recorder.calls, result)


@contextmanager
def _without_cached_casts() -> Iterator[None]:
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


class _Recorder(compat.DispatchMode):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self._graph = torch.fx.Graph()
        self._nodes: dict[int, Node] = {}  # by the identity of their examples
        self.calls: list[Node] = []
        self.inputs = {
            self._holding(self._graph.placeholder(given.name), example_of(given)): given
            for given in node.all_input_nodes
            if not is_number(given)
        }

    def named(self, tree: Any) -> Any:
        """With a node for each example. A real tensor is a constant that the call has made."""
        return map_aggregate(tree, self._named)

    def _named(self, leaf: Any) -> Any:
        if isinstance(leaf, SYMBOLIC):
            self.calls.append(self._holding(self._graph.placeholder("size"), leaf))
        return self._nodes[id(leaf)] if isinstance(leaf, (compat.FakeTensor, *SYMBOLIC)) else leaf

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, lowering = kwargs or {}, table.lowering_of(op)
        if compat.is_question(op):
            return op(*args, **kwargs)
        if not lowering or table.misfit(lowering, args, kwargs):
            return self._decomposed(op, args, kwargs)
        node = self._graph.call_function(op, self.named(args), dict(self.named(kwargs)))
        self.calls.append(self._holding(node, result := op(*args, **kwargs)))
        for at, member in enumerate(result if isinstance(result, tuple | list) else ()):
            picked = self._graph.call_function(operator.getitem, (node, at))
            self.calls.append(self._holding(picked, member))
        return result

    def _decomposed(self, op: Any, args: Any, kwargs: Any) -> Any:
        with self, torch.overrides.enable_reentrant_dispatch():  # for autocast to see the parts
            result = op.decompose(*args, **kwargs)
            if result is NotImplemented and (decomposition := decomposition_of(op)):
                result = decomposition(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError(op)
        return result

    def _holding(self, node: Node, example: Any) -> Node:
        node.meta["example_value"] = example
        self._nodes[id(example)] = node
        return node
