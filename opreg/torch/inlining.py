"""`torch.export` moves a block under `autocast` or `no_grad` into a graph of its own."""

import operator

import torch
from torch.fx import GraphModule, Node

from opreg.torch import compat


def inline_blocks(module: GraphModule) -> None:
    """Put them back, between the calls with which dynamo marks such a block."""
    calls = [node for node in module.graph.nodes if _is_block(node)]
    for node in calls:
        with module.graph.inserting_before(node):
            _inline(module, node)
    if calls:
        module.recompile()


def _is_block(node: Node) -> bool:
    if node.target is compat.wrap_with_set_grad_enabled:
        return not (node.args[0] or torch.is_grad_enabled())  # so it changes nothing
    return node.target is compat.wrap_with_autocast


def _inline(module: GraphModule, call: Node) -> None:
    graph, is_autocast = module.graph, call.target is compat.wrap_with_autocast
    at = 4 if is_autocast else 1
    settings, (getter, *inputs) = call.args[:at], call.args[at:]
    inline_blocks(body := getattr(module, getter.target))
    if body.graph.find_nodes(op="get_attr", sort=False) or not _is_only_indexed(call):
        return
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    mode = is_autocast and graph.call_function(compat.enter_autocast, settings)
    results = graph.graph_copy(body.graph, copies)
    if is_autocast:
        graph.call_function(compat.exit_autocast, (mode,))
    for user in list(call.users):
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(call)
    if not getter.users:
        graph.erase_node(getter)


def _is_only_indexed(call: Node) -> bool:
    return all(user.target is operator.getitem for user in call.users)
