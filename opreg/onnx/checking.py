"""What can be told of a model before its first call: its wiring, its size, and its ops."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping
from typing import NoReturn

from opreg.errors import ModelFileError
from opreg.onnx.functions import fixed_body, is_standard_function
from opreg.onnx.ir import Body, Functions, Node
from opreg.onnx.table import signature_of, table
from opreg.runtime.lowerings import MAX_DEPTH, MAX_NODES, Lowering, refuse_order, refuse_unsupported


def check(graph: Body, functions: Functions) -> set[Lowering]:
    """Gives the lowerings that the model needs."""
    checker = _Checker(functions)
    checker.count(graph, {}, ())
    refuse_unsupported(checker.unsupported, "opreg.onnx.register_lowering")
    return checker.lowerings


class _Checker:
    def __init__(self, functions: Functions) -> None:
        self.unsupported: list[tuple[str, str]] = []
        self.lowerings: set[Lowering] = set()
        self._functions = functions
        self._counts: dict[Hashable, int] = {}

    def count(self, body: Body, outer: Mapping[str, None], callers: tuple[Hashable, ...]) -> int:
        """Checks a body, and gives the number of nodes that it expands to."""
        if len(callers) > MAX_DEPTH:
            raise ModelFileError(f"its functions and branches are more than {MAX_DEPTH} deep")
        own = dict.fromkeys(("", *body.inputs, *body.weights))
        known, total = ChainMap(own, outer), 0  # type: ignore[arg-type]
        for node in body.nodes:
            for name in node.inputs:
                if name not in known:
                    _refuse_order(body, node, name)
            total += 1 + self._within(node, callers)
            total += sum(self.count(each, known, (*callers, None)) for each in node.subgraphs)
            if total > MAX_NODES:
                raise ModelFileError(f"it has more than {MAX_NODES:,} nodes")
            for name in filter(None, node.outputs):
                if name in own:
                    raise ModelFileError(f"{name!r} is defined twice (in {node.name})")
                own[name] = None
        for name in body.outputs:
            if not name or name not in known:
                raise ModelFileError(f"nothing defines the output {name!r}")
        return total

    def _within(self, node: Node, callers: tuple[Hashable, ...]) -> int:
        if lowering := table.find(node.op, node.opset):
            try:
                signature_of(lowering).check(len(node.inputs), tuple(node.attrs))
            except TypeError as error:
                raise ModelFileError(f"{node.op}: {error} (in {node.name})") from None
            self.lowerings.add(lowering)
            return 0
        if (key := (node.op, node.overload)) in callers:
            raise ModelFileError(f"the function {node.op} calls itself")
        if key not in self._functions:
            if not is_standard_function(node) or not _has_lowerings(fixed_body(node)):
                self.unsupported.append((node.op, node.name))
            return 0
        if key not in self._counts:
            self._counts[key] = self.count(self._functions[key], {}, (*callers, key))
        return self._counts[key]


def _has_lowerings(body: Body | None) -> bool:
    nodes: Iterable[Node] = body.nodes if body else ()
    return all(table.find(node.op, node.opset) or is_standard_function(node) for node in nodes)


def _refuse_order(body: Body, reader: Node, name: str) -> NoReturn:
    inputs_of = {output: node.inputs for node in body.nodes for output in node.outputs if output}
    refuse_order(inputs_of, reader.name, name)
