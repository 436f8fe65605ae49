"""Dropping what changes nothing, merging what is computed twice, and making scalars numbers."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opreg.cache import freeze
from opreg.graph.core import Graph, Node, Stage, Value
from opreg.graph.examples import Examples
from opreg.graph.rewriting import Sweep
from opreg.graph.sizes import derive, fixed
from opreg.tensors.operands import specs_of


def simplify(graph: Graph, known: Examples) -> Graph:
    for step in (_with_numbers, _shortened, _shortened):
        graph = step(Sweep(graph, known))
    return _merged(Sweep(graph, known))


def _with_numbers(sweep: Sweep) -> Graph:
    """A constant of one element becomes a Python number, where that means the same."""
    for node in sweep:
        if node.op.formula and node.outputs[0].stage is Stage.DATA:
            inputs = node.inputs
            for at, operand in enumerate(node.inputs):
                if type(operand) is Value and operand.is_constant and operand.spec.size == 1:
                    number = sweep.known.array(operand).item()
                    if _means_the_same(node, simpler := (*inputs[:at], number, *inputs[at + 1 :])):
                        inputs = simpler
            if inputs is not node.inputs:
                sweep.swap(node, replace(node, inputs=inputs))
    return sweep.finished()


def _means_the_same(node: Node, inputs: tuple[Any, ...]) -> bool:
    specs: Any = specs_of([x.spec if type(x) is Value else x for x in inputs])
    has_rank = max(spec.ndim for spec in specs) == node.outputs[0].ndim
    return has_rank and [x.dtype for x in specs] == [x.dtype for x in node.call.present]


def _shortened(sweep: Sweep) -> Graph:
    for node in sweep:
        rule = _RULES.get(node.op.key.removeprefix("opreg::")) if node.op.is_built_in else None
        if rule and node.outputs[0].stage is Stage.DATA:
            rule(sweep, node)
    return sweep.finished()


def _merged(sweep: Sweep) -> Graph:
    first: dict[Hashable, Node] = {}
    for node in sweep:
        key = (node.op, node.request, node.attrs_key, freeze(node.inputs))
        with suppress(TypeError):  # an attribute that is no key is reported by the plan
            if node.op.is_built_in and first.setdefault(key, node) is not node:
                sweep.redirect(node, first[key].outputs, [node])
    return sweep.finished()


def _drop(sweep: Sweep, node: Node, kept: Any) -> None:
    if type(kept) is Value:
        sweep.replace([node], lambda call: kept)  # which declines if a dtype or a shape differs


def _drop_if_same_shape(sweep: Sweep, node: Node) -> None:
    (x,) = node.inputs

    def unchanged(call: Any) -> Value:
        # By the node's own rule, since its result is about to be another name of `x`.
        fixed(derive(_keeps_shape, node.sized_call(sweep.known.guards)))
        return x

    if type(x) is Value and _keeps_shape(node.call):
        sweep.replace([node], unchanged)


def _keeps_shape(call: Any) -> bool:
    is_forwards = all(step == 1 for step in call.attrs.get("steps", ()))
    return is_forwards and call.inputs[0].shape == call.outputs[0].shape


def _reshape(sweep: Sweep, node: Node) -> None:
    if inner := sweep.producer(node.inputs[0], "reshape"):
        sweep.replace([inner, node], lambda call: call("reshape", *inner.inputs, **node.attrs))
    else:
        _drop_if_same_shape(sweep, node)


def _transpose(sweep: Sweep, node: Node) -> None:
    perm, inner = node.call.attrs["perm"], sweep.producer(node.inputs[0], "transpose")
    if node.has_sizes:
        return
    if inner and not inner.has_sizes:
        both = tuple(inner.call.attrs["perm"][axis] for axis in perm)
        sweep.replace([inner, node], lambda call: call("transpose", *inner.inputs, both))
    elif list(perm) == sorted(perm):
        _drop(sweep, node, node.inputs[0])


def _drop_if_alone(sweep: Sweep, node: Node) -> None:
    if len(node.inputs) == len(node.outputs) == 1 and not node.has_sizes:
        _drop(sweep, node, node.inputs[0])


def _times_one(sweep: Sweep, node: Node) -> None:
    x, y = node.inputs
    if type(y) in (int, float) and y == 1:
        _drop(sweep, node, x)
    elif type(x) in (int, float) and x == 1 and node.op.name == "multiply":
        _drop(sweep, node, y)


_RULES: dict[str, Callable[[Sweep, Node], None]] = {
    "cast": _drop_if_alone,
    "concat": _drop_if_alone,
    "divide": _times_one,
    "expand": _drop_if_same_shape,
    "multiply": _times_one,
    "reshape": _reshape,
    "slice": _drop_if_same_shape,
    "split": _drop_if_alone,
    "transpose": _transpose,
}
