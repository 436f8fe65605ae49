"""One sweep over a graph, in which nodes are kept or replaced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opreg.errors import Declined, InvalidArgumentError
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Node, Value
from opreg.graph.examples import Examples
from opreg.graph.favourites import hidden_kernel
from opreg.tensors.core import outputs_of


class Sweep:
    """Iterate to visit each node, already reading what took the place of its inputs."""

    def __init__(self, graph: Graph, known: Examples) -> None:
        self.known, self.has_changed = known, False
        self.notes = list(graph.notes)
        self._graph = graph
        self._nodes: dict[Node, None] = {}  # those visited or written, and still needed
        self._producers: dict[Value, Node] = {}
        self._renames: dict[Value, Value] = {}
        self.readers = Counter([*graph.roots, *(x for node in graph.nodes for x in node.values)])

    def __iter__(self) -> Iterator[Node]:
        for node in self._graph.nodes:
            if not self._renames.keys().isdisjoint(node.values):
                node = replace(node, inputs=tuple(map(self._renamed, node.inputs)))
            self._keep(node)
            yield node

    def producer(self, operand: Any, op: str | None = None) -> Node | None:
        """The node that gives an operand, if there is one, and it calls the built-in `op`."""
        node = self._producers.get(operand) if type(operand) is Value else None
        return node if node and (op is None or node.op.key == f"opreg::{op}") else None

    def replace(
        self, old: Sequence[Node], write: Callable[[Builder], Any], *, is_users: bool = False
    ) -> str | None:
        """Have `write` give the results of the node being visited, the last of `old`, anew.

        Those of `old` that nothing else reads go. Returns why not, if the rewrite cannot be made.
        """
        root, guards = old[-1], self.known.guards
        if any(node.request != root.request or node.request.kernel for node in old):
            return "its nodes name a kernel, or ask for different backends"
        call, expected = Builder(root.request, self.known), dict(guards.expected)
        call.names = tuple(dict.fromkeys(name for node in old for name in node.names))
        call.is_built_in = not is_users
        try:
            results = _checked(outputs_of(write(call)), root.outputs)
            if not is_users and (kernel := hidden_kernel(old, call.nodes)):
                raise Declined(f"it would hide the kernel {kernel}")
        except (Declined, InvalidArgumentError) as reason:
            if not is_users:  # the graph is right as it is, whatever was looked at
                guards.expected = expected
            return str(reason)
        for node in call.nodes:
            self._keep(node)
            self.readers.update(node.values)
        self.redirect(root, results, old)
        return None

    def redirect(self, node: Node, results: Sequence[Value], old: Sequence[Node] = ()) -> None:
        """Later nodes read `results` in place of the node's own."""
        self.has_changed = True
        for value, result in zip(node.outputs, results, strict=True):
            self._renames[value] = result
            self.readers[result] += self.readers.pop(value, 0)
        unread = [node]
        while unread:
            node = unread.pop()
            is_needed = node.is_open and node not in old
            if node in self._nodes and not (is_needed or any(map(self.readers.get, node.outputs))):
                del self._nodes[node]
                self.readers.subtract(node.values)
                unread += filter(None, map(self.producer, node.values))

    def swap(self, node: Node, twin: Node) -> None:
        """Put in the place of the node being visited one that gives the very same values."""
        del self._nodes[node]
        self._keep(twin)

    def finished(self) -> Graph:
        graph, renamed = self._graph, self._renamed
        reads = dict.fromkeys(map(renamed, (*graph.reads, *self._new_reads())))
        return pruned(
            replace(
                graph,
                nodes=tuple(self._nodes),
                outputs=tuple(map(renamed, graph.outputs)),
                updates={old: renamed(new) for old, new in graph.updates.items()},
                reads=tuple(reads),
                taps=tuple((renamed(value), look) for value, look in graph.taps),
                renames={old: renamed(new) for old, new in graph.renames.items()} | self._renames,
                notes=tuple(dict.fromkeys(self.notes)),
            )
        )

    def _new_reads(self) -> list[Value]:
        return [self._graph.renames.get(value, value) for value in self.known.reads]

    def _keep(self, node: Node) -> None:
        self._nodes[node] = None
        for value in node.outputs:
            self._producers[value] = value.origin = node

    def _renamed(self, operand: Any) -> Any:
        return self._renames.get(operand, operand) if type(operand) is Value else operand


def pruned(graph: Graph) -> Graph:
    """Without dead nodes. One whose shape depends on the data stays, since a size may need it."""
    needed, kept = set(graph.roots), []
    for node in reversed(graph.nodes):
        if node.is_open or not needed.isdisjoint(node.outputs):
            needed.update(node.values)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def _checked(results: Sequence[Any], old: Sequence[Value]) -> Sequence[Value]:
    for result, value in zip(results, old, strict=False):
        if type(result) is Value and result.is_guess:
            result.spec, result.is_guess = value.spec, value.is_guess
    if list(map(repr, results)) != list(map(repr, old)):
        raise Declined(f"it gives {', '.join(map(repr, results))} for {', '.join(map(repr, old))}")
    return results
