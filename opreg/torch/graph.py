"""What dynamo's example tensors say about its graph: aliases, writes and weights.

The graph is used as dynamo made it, since tracing all of it again to ATen ops would cost more than
the rest of the first call. So it holds views and in-place calls.
"""

from __future__ import annotations

import inspect
import operator
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

from opreg.torch import compat
from opreg.torch.inlining import inline_blocks

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Calls that our ops neither feel nor affect.
_ASIDES = re.compile(
    r"_log_api_usage_once|_set_grad_enabled|_(enter|exit)_autocast|_assert_tensor_metadata"
    r"|_check|_assert_scalar"
)


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors_of(node: Node) -> list[torch.Tensor]:
    example = example_of(node)
    leaves = [example] if isinstance(example, torch.Tensor) else compat.tree_leaves(example)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def name_of(node: Node) -> str:
    target = compat.overload_packet(node.target)
    return str(getattr(target, "__name__", target))


def is_number(node: Node) -> bool:
    """Whether the node is a number, or a shape."""
    example = example_of(node)
    members = example if isinstance(example, tuple) else [example]
    return all(isinstance(member, (int, float, *SYMBOLIC)) for member in members)


def is_arithmetic(node: Node) -> bool:
    """Whether the node computes a number from numbers."""
    inputs = node.all_input_nodes
    return bool(inputs) and is_number(node) and all(map(is_number, inputs))


def is_aside(node: Node) -> bool:
    return node.op == "call_function" and bool(_ASIDES.fullmatch(name_of(node)))


def is_member(node: Node) -> bool:
    """Whether the node picks one of the results of a call that has several."""
    whole = node.args[0] if node.target is operator.getitem else None
    return isinstance(whole, Node) and isinstance(example_of(whole), tuple | list)


def is_dense(tensor: Any) -> bool:
    is_plain = type(tensor) is compat.FakeTensor
    return is_plain and tensor.layout == torch.strided and not tensor.is_nested


def returned_input(node: Node) -> Node | None:
    """The input that the call returns itself, whether or not it has written to it."""
    if _is_idle_dropout(node):
        return node.all_input_nodes[0]
    result = example_of(node)
    inputs = node.all_input_nodes if isinstance(result, torch.Tensor) else ()
    return next((given for given in inputs if example_of(given) is result), None)


def viewed_input(node: Node, result: torch.Tensor) -> Node | None:
    """The input whose memory one of the call's results shares."""
    examples = {given: example_of(given) for given in node.all_input_nodes}
    memory = _memory(result)
    return next((x for x, it in examples.items() if is_dense(it) and _memory(it) == memory), None)


def reshapes_in_place(node: Node) -> bool:
    """Such a call changes the example of every earlier node of its tensor, too."""
    name = name_of(node)
    op = getattr(torch.ops.aten, name, None) if name.endswith("_") and name[0] != "_" else None
    overloads = [getattr(op, overload) for overload in op.overloads()] if op else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _with_weights_as_inputs(module: torch.fx.GraphModule) -> tuple[Any, tuple[torch.Tensor, ...]]:
    """Under inductor's `freezing`, dynamo leaves them in the module. Here they are last inputs."""
    held = list(filter(compat.is_held_state, module.graph.find_nodes(op="get_attr")))
    if not held:
        return module, ()
    graph, copies = torch.fx.Graph(), dict[Node, Node]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    for node in held:
        copies[node] = graph.placeholder(f"held_buffers_{node.name}")  # as dynamo names state
        copies[node].meta = node.meta
    graph.output(graph.graph_copy(module.graph, copies))
    weights = tuple(operator.attrgetter(node.target)(module) for node in held)
    return torch.fx.GraphModule(module, graph), weights


class Graph:
    def __init__(self, module: torch.fx.GraphModule) -> None:
        inline_blocks(module)
        self.module, self.held = _with_weights_as_inputs(module)
        self.nodes: list[Node] = list(self.module.graph.nodes)
        self.inputs = [node for node in self.nodes if node.op == "placeholder"]
        self._tensors = {node: tensors_of(node) for node in self.nodes}
        self.aliases = self._find_aliases()
        self.reshaped = {
            alias for node in filter(reshapes_in_place, self.nodes) for alias in self.aliases[node]
        }
        # Dynamo passes a dynamic int as it is, and a dynamic float in a tensor.
        self.floats = set(filter(compat.is_float_in_tensor, self.inputs))
        self.numbers = [
            at
            for at, node in enumerate(self.inputs)
            if node in self.floats or isinstance(example_of(node), SYMBOLIC)
        ]
        self.weights = [at for at, node in enumerate(self.inputs) if self._is_weight(node)]
        self.written = [at for at, node in enumerate(self.inputs) if self._is_written(node)]
        devices = (tensor.device for tensors in self._tensors.values() for tensor in tensors)
        self.device = next((each for each in devices if each.type == "cuda"), torch.device("cpu"))
        self.makes_tangents = any(name_of(node) == "_make_dual" for node in self.nodes)
        self.is_training = torch.is_grad_enabled() and any(map(self.needs_grad, self.nodes))

    def is_alias(self, node: Node) -> bool:
        """Whether the node returns memory that it was given: a view, or a tensor that it wrote."""
        if is_member(node):
            return self.is_alias(node.args[0])
        return any(given in self.aliases[node] for given in node.all_input_nodes)

    def is_view(self, node: Node) -> bool:
        """Whether the node returns memory that it was given, and surely leaves it as it was."""
        if not self.is_alias(node) or node in self.reshaped:
            return False
        return not returned_input(node) or not self._is_written(node)

    def needs_grad(self, node: Node) -> bool:
        """A view may require grad too, but torch makes any view that it needs itself."""
        is_made = node.op.startswith("call") and not self.is_alias(node)
        return is_made and any(tensor.requires_grad for tensor in self._tensors[node])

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
        tensors = [tensor for alias in self.aliases[node] for tensor in self._tensors[alias]]
        uses = ((alias, user) for alias in self.aliases[node] for user in alias.users)
        is_counted = any(tensor.is_inference() or compat.version_of(tensor) for tensor in tensors)
        return is_counted or any(alias in _written_uncounted(user) for alias, user in uses)

    def _is_weight(self, node: Node) -> bool:
        is_state = compat.is_module_state(node) and is_dense(example_of(node))
        return is_state and not self._is_written(node)


def _memory(tensor: torch.Tensor) -> Any:
    return StorageWeakRef(tensor.untyped_storage()) if is_dense(tensor) else id(tensor)


def _is_idle_dropout(node: Node) -> bool:
    """It returns the very tensor that it got, though its example is a copy."""
    if not re.fullmatch(r"(feature_)?(alpha_)?dropout(\dd)?_?", name_of(node)):
        return False
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    is_idle = given.get("training", given.get("train")) is False or given.get("p") == 0
    return is_idle and bool(tensors_of(node))


def _written_uncounted(node: Node) -> Sequence[Node]:
    """These calls write to their arguments, and leave the examples' version counters alone."""
    if re.fullmatch(r"_(foreach|fused)_\w+_", name_of(node)):
        return node.all_input_nodes
    if node.target not in (functional.batch_norm, functional.instance_norm):
        return ()
    given = inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments
    is_updating = given.get("training", given.get("use_input_stats"))
    return [given.get("running_mean"), given.get("running_var")] if is_updating else ()
