"""Taking out the nodes that need no data: they run once, or once per shape on the host."""

from dataclasses import replace

from opreg.dtypes import is_inexact
from opreg.graph.core import Graph, Node, Stage
from opreg.graph.examples import Examples
from opreg.graph.favourites import is_favoured
from opreg.graph.rewriting import pruned


def fold_constants(graph: Graph, known: Examples) -> Graph:
    return pruned(replace(graph, nodes=tuple(filter(_stays, graph.nodes))))


def _stays(node: Node) -> bool:
    """A constant is folded by the user's kernel, if there is one. Sizes never leave the host."""
    stage = node.outputs[0].stage
    if stage is Stage.SIZES:
        return is_inexact(node.call.dtype) and is_favoured(node)
    return stage is Stage.DATA
