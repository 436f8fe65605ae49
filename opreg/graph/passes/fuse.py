"""Runs of elementwise nodes become the epilogue of the product before them, or else one node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from opreg.cache import freeze
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Node, Stage, Value
from opreg.graph.examples import Examples
from opreg.graph.rewriting import Sweep
from opreg.op.expression import Expr

MAX_OPS = 32
MAX_INPUTS = 8

# Those that `fused_conv2d` takes by name, with their defaults.
_ACTIVATIONS = (
    *("relu", "relu6", "sigmoid", "tanh", "gelu"),
    *("swish", "hard_swish", "leaky_relu", "hard_sigmoid"),
)
_QUANTIZED = ("conv2d_int8", "linear_int8", "avg_pool2d_int8", "linear_weight_only")


def fuse(graph: Graph, known: Examples) -> Graph:
    sweep = Sweep(graph, known)
    ends = _runs(graph, sweep.readers)
    visited: dict[Value, Node] = {}
    for node in sweep:
        visited[node.outputs[0]] = node
        if members := ends.get(node.outputs[0]):
            _fuse(sweep, [visited[value] for value in members])
    return sweep.finished()


def _is_elementwise(node: Node) -> bool:
    is_real = all(spec.dtype.kind != "c" for spec in (*node.call.present, node.outputs[0].spec))
    is_plain = not (node.has_sizes or node.request.kernel or node.outputs[0].is_guess)
    return bool(node.op.formula) and is_real and is_plain and node.outputs[0].stage is Stage.DATA


def _runs(graph: Graph, readers: Counter[Value]) -> dict[Value, list[Value]]:
    """By its result, the values of each run in order. Nothing outside reads any but the last."""
    free = {node.outputs[0]: node for node in graph.nodes if _is_elementwise(node)}
    position = {value: at for at, value in enumerate(free)}
    runs = {}
    while free:
        result, last = free.popitem()
        members, inputs = [result], Counter(last.values)
        while len(members) < MAX_OPS and len(inputs) < MAX_INPUTS:
            # A run is the epilogue of one product. The result of another is stored as bytes.
            has_product = any(_awaits_epilogue(value.origin) for value in inputs)
            # What is broadcast would be computed again for each element that it meets.
            joining = [
                value
                for value, count in inputs.items()
                if value in free
                and count == readers[value]
                and value.spec.size == result.spec.size
                and free[value].request == last.request
                and not (has_product and value.made_by("quantize_per_tensor"))
            ]
            if not joining:
                break
            members.append(value := max(joining, key=position.__getitem__))
            del inputs[value]
            inputs.update(free.pop(value).values)
        runs[result] = sorted(members, key=position.__getitem__)
    return runs


def _fuse(sweep: Sweep, run: Sequence[Node]) -> None:
    made = {node.outputs[0] for node in run}
    inputs = Counter(value for node in run for value in node.values if value not in made)
    for value in reversed(inputs):
        product = sweep.producer(value)
        result = run[-1].outputs[0]
        is_whole = value.spec.shape == result.spec.shape and inputs[value] == sweep.readers[value]
        keeps_dtype = value.dtype == result.dtype
        if (
            product
            and is_whole
            and (_awaits_epilogue(product) or (keeps_dtype and _takes_epilogue(product)))
        ):
            operands = [each for each in inputs if each is not value]
            write = partial(_with_epilogue, product, _expression(run, [value, *operands]), operands)
            if not _declined(sweep, [product, *run], write):
                return
    if len(run) > 1:
        expression = _expression(run, list(inputs))
        _declined(
            sweep, run, lambda call: call("fused_elementwise", [*inputs], expression=expression)
        )


def _declined(sweep: Sweep, nodes: Sequence[Node], write: Any) -> bool:
    if reason := sweep.replace(nodes, write):
        sweep.notes.append(f"{nodes[-1].label} is not fused with {nodes[0].label}: {reason}")
    return bool(reason)


def _expression(run: Sequence[Node], inputs: Sequence[Value]) -> Expr:
    known: dict[Value, Expr] = {value: Expr.input(at) for at, value in enumerate(inputs)}
    for node in run:
        args = [known[x] if type(x) is Value else x for x in node.inputs]
        known[node.outputs[0]] = Expr.apply(node.op, *args, **node.call.attrs)
    return known[run[-1].outputs[0]]


def _awaits_epilogue(node: Any) -> bool:
    """Whether it is a quantised layer without one. Theirs may give any dtype."""
    is_layer = type(node) is Node and node.op.is_built_in and node.op.name in _QUANTIZED
    return is_layer and node.attrs["epilogue"] is Expr.input(0)


def _takes_epilogue(node: Node) -> bool:
    if node.op.key == "opreg::fused_conv2d":
        return node.inputs[3] is None and node.attrs["activation"] is None
    is_product = node.op.key == "opreg::matmul" and not any(node.call.attrs.values())
    return node.op.key in ("opreg::conv2d", "opreg::linear") or (
        is_product and node.call.present[1].ndim == 2
    )


def _with_epilogue(product: Node, epilogue: Expr, operands: list[Value], call: Builder) -> Any:
    if _awaits_epilogue(product):
        attrs = product.attrs | {"epilogue": epilogue}
        return call(product.op, *product.inputs, operands, **attrs)
    x, weight, bias = (*product.inputs, None)[:3]
    if "strides" not in product.attrs:
        return call("linear_with_epilogue", x, weight, bias, operands, epilogue=epilogue)
    attrs = {name: value for name, value in product.attrs.items() if name != "activation"}
    activation, rest = None, epilogue
    if _is_named_activation(epilogue):
        activation, rest = epilogue.op and epilogue.op.name, epilogue.args[0]  # type: ignore[assignment]
    # The older op wherever it suffices: users' kernels and tuned rules name it.
    if rest is Expr.input(0):
        return call("fused_conv2d", x, weight, bias, activation=activation, **attrs)
    is_sum = rest.op and rest.op.key == "opreg::add" and {*rest.args} == {*map(Expr.input, (0, 1))}
    if is_sum and repr(operands[0]) == repr(product.outputs[0]):
        return call("fused_conv2d", x, weight, bias, *operands, activation=activation, **attrs)
    return call("conv2d_with_epilogue", x, weight, bias, operands, epilogue=epilogue, **attrs)


def _is_named_activation(expression: Expr) -> bool:
    op = expression.op
    if not (op and op.is_built_in and op.name in _ACTIVATIONS):
        return False
    return freeze(expression.attrs) == freeze(Expr.apply(op, Expr.input(0)).attrs)
