"""Writing a quantised model as the file that it came from, with its layers replaced.

Only standard ops are added: Q/DQ pairs, or DynamicQuantizeLinear and MatMulInteger.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, version_converter

from opreg.errors import InvalidArgumentError, ModelFileError
from opreg.files import write_atomically
from opreg.graph import Graph, Value
from opreg.graph.examples import Examples
from opreg.onnx.encoding import all_nodes, model_proto
from opreg.onnx.ir import Body, Node
from opreg.onnx.reader import MAX_BYTES, source_of
from opreg.onnx.source import OnnxSource
from opreg.quantization.placement import Affine, QuantizedLayer, placed
from opreg.quantization.recipe import Recipe
from opreg.quantization.samples import Sample
from opreg.runtime.model import Model, Port

_OPSET_WITH_AXES, _OPSET_WITH_BLOCKS = 13, 21
_LAYERS = ("Conv", "MatMul", "Gemm", "Gather")


def write(model: Any, recipe: Recipe, example: Sample | None, path: Path) -> None:
    if not (isinstance(model, Model) and isinstance(model.source, OnnxSource)):
        raise InvalidArgumentError("[save] only a model from an ONNX file can be written as one")
    needs_blocks = recipe.bits == 4 or recipe.block_size or _has_halves(model.source)
    source = _upgraded(model.source, _OPSET_WITH_BLOCKS if needs_blocks else _OPSET_WITH_AXES)
    splicer = _Splicer(source.graph, recipe)
    sample = example or Sample(0, tuple(map(_made_up, model.inputs)), {})
    try:
        sample.given_to(model.explain, splicer.follow)
    except Exception as error:
        if not example:
            error.add_note("which was made up, since opreg.quantize was given none")
        raise
    proto = model_proto(replace(source, graph=splicer.spliced(source.graph)))
    if proto.ByteSize() > MAX_BYTES:
        raise ModelFileError(f"{os.fspath(path)}: an ONNX file holds under 2 GiB")
    write_atomically(path, proto.SerializeToString())


def _made_up(port: Port) -> np.ndarray:
    if port.shape is None or port.dtype is None:
        raise InvalidArgumentError(f"[save] to know the input {port}, give opreg.quantize a sample")
    return np.zeros([size if type(size) is int else 1 for size in port.shape], port.dtype)


def _has_halves(source: OnnxSource) -> bool:
    weights = source.graph.weights.values()
    return any(weight.dtype in (np.float16, ml_dtypes.bfloat16) for weight in weights)


def _opset(body: Body) -> int:
    return next((node.opset for node in all_nodes(body) if not node.domain), _OPSET_WITH_BLOCKS)


def _upgraded(source: OnnxSource, opset: int) -> OnnxSource:
    if _opset(source.graph) >= opset:
        return source
    graph = source.graph._replace(nodes=tuple(map(_convertible, source.graph.nodes)))
    try:
        converted = version_converter.convert_version(
            model_proto(replace(source, graph=graph)), opset
        )
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ModelFileError(f"[save] the model cannot be given opset {opset}: {error}") from None
    return replace(source_of(converted), inputs=source.inputs, outputs=source.outputs)


def _convertible(node: Node) -> Node:
    """ONNX's converter trips over a value that the mode of a Pad has no use for."""
    if node.op != "Pad" or node.attrs.get("mode", "constant") == "constant":
        return node
    return node._replace(attrs={name: x for name, x in node.attrs.items() if name != "value"})


class _Splicer:
    """Follows the pass over the graph, and does the same to the file's nodes, by their names."""

    def __init__(self, body: Body, recipe: Recipe) -> None:
        self._recipe, self._opset = recipe, _opset(body)
        self._nodes = list(all_nodes(body))
        self._positions: dict[str, list[int]] = {}
        for at, node in enumerate(self._nodes):
            self._positions.setdefault(node.name, []).append(at)
        taken = [*body.inputs, *body.weights, *(x for node in self._nodes for x in node.outputs)]
        free = (f"q{n}/" for n in count() if not any(x.startswith(f"q{n}/") for x in taken))
        self._prefix, self._numbers = next(free), count()
        self._weights: dict[str, np.ndarray] = {}
        self._constants: dict[Any, str] = {}
        self._replacements: dict[str, list[Node]] = {}  # by the name of the node that they replace
        self._written: list[Node] = []

    def follow(self, graph: Graph, known: Examples) -> Graph:
        self._known, placement = known, placed(graph, known, self._recipe)
        for quantized in placement.layers:
            parts = self._parts(quantized.layer.node.names, quantized.layer.name)
            self._written = []
            self._layer(quantized, parts, placement.reads_stored(quantized))
            self._replace(parts[-1])
        for value, affine in placement.stored.items():
            node = graph.nodes[graph.positions[value]]
            last = self._parts(node.names, node.label)[-1]
            *self._written, final = self._replacements.get(last.name, [last])
            self._written.append(final._replace(outputs=(exact := self._name("exact"),)))
            self._rounded(exact, affine)
            self._replace(last)
        return graph

    def spliced(self, body: Body) -> Body:
        return self._pruned(body._replace(weights={**body.weights, **self._weights}))[0]

    def _pruned(self, body: Body) -> tuple[Body, set[str]]:
        """With the replacements, and with the names that it reads."""
        nodes = [new for old in body.nodes for new in self._replacements.get(old.name, [old])]
        needed, kept = set(body.outputs), []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                branches = {k: self._pruned(x) for k, x in node.attrs.items() if type(x) is Body}
                needed.update(filter(None, node.inputs), *(read for _, read in branches.values()))
                attrs = {**node.attrs, **{k: branch for k, (branch, _) in branches.items()}}
                kept.append(node._replace(attrs=attrs))
        weights = {name: weight for name, weight in body.weights.items() if name in needed}
        return body._replace(nodes=tuple(reversed(kept)), weights=weights), needed

    def _parts(self, names: Iterable[str], label: str) -> list[Node]:
        """The file's nodes that became one of the graph, in order."""
        positions = [self._positions.get(name, []) for name in names]
        if any(len(each) != 1 for each in positions):
            raise _unwritable(label, "it lies in a function, or shares its name")
        return [self._nodes[at] for (at,) in sorted(positions)]

    def _layer(self, quantized: QuantizedLayer, parts: Sequence[Node], is_rounded: bool) -> None:
        layer = quantized.layer
        products = [each for each in parts if each.op in _LAYERS]
        if len(products) != 1:
            raise _unwritable(layer.name, f"it is part of a {parts[0].op}")
        (node,) = products
        if layer.kind == "embedding":
            return self._rows(quantized, node)
        x = node.inputs[0]
        if node.attrs.get("transA"):
            x = self._add("Transpose", x)
        if quantized.attenuation:
            x = self._add("Mul", x, quantized.attenuation)
        if quantized.input and not is_rounded:
            x = self._rounded(x, quantized.input)
        if layer.is_convolution:
            bias = node.inputs[2:]
            if quantized.bias_scales:
                bias = (
                    self._add("DequantizeLinear", quantized.bias, quantized.bias_scales, axis=0),
                )
            self._add("Conv", x, self._dequantized_weight(quantized), *bias, **node.attrs)
        else:
            self._product(quantized, node, x)
        return None

    def _product(self, quantized: QuantizedLayer, node: Node, x: str) -> None:
        if quantized.is_dynamic:
            outputs = integers, scale, zero = tuple(map(self._name, ("integers", "scale", "zero")))
            self._add("DynamicQuantizeLinear", x)
            self._written[-1] = self._written[-1]._replace(outputs=outputs)
            weight, weight_zero = self._stored_weight(quantized)
            sums = self._add("MatMulInteger", integers, weight, zero, weight_zero)
            scales = self._add("Mul", scale, quantized.scales)
            out = self._add("Mul", self._add("Cast", sums, to=TensorProto.FLOAT), scales)
        else:
            out = self._add("MatMul", x, self._dequantized_weight(quantized))

        def scaled(term: str, factor: str) -> str:
            number = np.array(node.attrs.get(factor, 1), quantized.scales.dtype)
            return term if number == 1 else self._add("Mul", term, number)

        out = scaled(out, "alpha")
        if quantized.bias:
            self._add("Add", out, quantized.bias)
        elif node.inputs[2:] and node.attrs.get("beta", 1):
            self._add("Add", out, scaled(node.inputs[2], "beta"))

    def _rows(self, quantized: QuantizedLayer, node: Node) -> None:
        scales, indices = self._known.array(quantized.scales)[:, None], node.inputs[1]
        rows = self._add("Gather", quantized.integers, indices)
        reals = self._add("Cast", rows, to=helper.np_dtype_to_tensor_dtype(scales.dtype))
        self._add("Mul", reals, self._add("Gather", scales, indices))

    def _dequantized_weight(self, quantized: QuantizedLayer) -> str:
        weight, zero = self._stored_weight(quantized)
        form = {"axis": quantized.axis, "block_size": quantized.block_size or None}
        return self._add("DequantizeLinear", weight, quantized.scales, zero, **form)

    def _stored_weight(self, quantized: QuantizedLayer) -> tuple[str, Any]:
        """Without VNNI, ONNX Runtime's products of uint8 and int8 saturate; two uint8 do not."""
        key, shape = quantized.integers.key, quantized.scales.shape
        integers = self._known.array(quantized.integers)
        if self._recipe.mode == "weights":
            stored = integers.astype(ml_dtypes.int4) if quantized.bits == 4 else integers
            return self._constant(stored, key), None
        if self._recipe.symmetric:
            return self._constant(integers, key), np.zeros(shape, np.int8)
        return self._constant(integers.view(np.uint8) ^ 128, key), np.full(shape, 128, np.uint8)

    def _rounded(self, x: str, affine: Affine) -> str:
        terms = [self._constant(each) for each in affine]
        return self._add("DequantizeLinear", self._add("QuantizeLinear", x, *terms), *terms)

    def _add(self, op: str, *inputs: Any, **attrs: Any) -> str:
        names = [x if type(x) is str else self._constant(x) for x in inputs if x is not None]
        attrs = {name: value for name, value in attrs.items() if value is not None}
        name = self._name(op)
        self._written.append(Node(name, "", op, "", self._opset, tuple(names), (name,), attrs))
        return name

    def _replace(self, old: Node) -> None:
        self._written[-1] = self._written[-1]._replace(outputs=old.outputs)
        self._replacements[old.name] = self._written

    def _constant(self, given: Value | np.ndarray, key: Any = None) -> str:
        """Layers that share their weights share what has the same `key`."""
        if isinstance(given, Value):
            return self._constant(self._known.array(given), ("as it is", given.key))
        name = self._constants.setdefault(key or object(), self._name("constant"))
        self._weights[name] = given
        return name

    def _name(self, role: str) -> str:
        return f"{self._prefix}{role}_{next(self._numbers)}"


def _unwritable(layer: str, reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"[save] {layer} cannot be written as ONNX, since {reason}; keep it in float"
    )
