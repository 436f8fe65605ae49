"""The passes, in their order. The key `passes` of registry.yaml turns each on or off."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, update_wrapper

from opreg.config.schema import Passes
from opreg.graph.core import Graph, Stage
from opreg.graph.examples import Examples
from opreg.graph.passes.fold_constants import fold_constants
from opreg.graph.passes.fuse import fuse
from opreg.graph.passes.patterns import patterns
from opreg.graph.passes.simplify import simplify
from opreg.graph.rewriting import pruned

Pass = Callable[[Graph, Examples], Graph]


def optimized(graph: Graph, known: Examples, passes: Passes, extra: Pass | None = None) -> Graph:
    """`extra` sees what the patterns left, and they then see what it wrote."""
    first = update_wrapper(partial(patterns, is_last=not extra), patterns)
    graph = _run(pruned(graph), known, passes, simplify, first, simplify)
    if extra:
        graph = _run(extra(graph, known), known, passes, simplify, patterns, simplify)
    return completed(_run(graph, known, passes, fold_constants, fuse), known)


def _run(graph: Graph, known: Examples, passes: Passes, *in_order: Pass) -> Graph:
    for each in in_order:
        try:
            graph = each(graph, known) if getattr(passes, each.__name__) else graph
        except Exception as error:
            error.add_note(f"in the pass {each.__name__}")
            raise
    return graph


def completed(graph: Graph, known: Examples) -> Graph:
    """With the tensor of each constant, so that the examples are needed no more."""
    made = {value for node in graph.nodes for value in node.outputs}
    needed = dict.fromkeys((*graph.roots, *(x for node in graph.nodes for x in node.values)))
    constants = {x: known.tensor(x) for x in needed if x.stage is Stage.CONSTANT and x not in made}
    known.forget()
    return replace(graph, constants=constants)
