"""The nodes of a graph that can be quantised, and the values that can stay in 8 bits."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from opreg.dtypes import is_inexact
from opreg.graph.core import Graph, Node, Stage, Value
from opreg.graph.examples import Examples
from opreg.quantization.recipe import Mode

Kind = Literal["conv1d", "conv2d", "linear", "embedding"]
Key = tuple[str, int]  # a layer's name and checksum

MIN_TABLE_SHAPE = (1024, 128)  # a smaller table is apt to hold positions, and saves nothing
_HASHED = 2**14  # elements of a weight

_KINDS: dict[str, Kind] = {
    "opreg::conv1d": "conv1d",
    "opreg::conv2d": "conv2d",
    "opreg::fused_conv2d": "conv2d",
    "opreg::linear": "linear",
    "opreg::gather": "embedding",
    "opreg::embedding": "embedding",
}
_HOMOGENEOUS = ("opreg::relu", "opreg::leaky_relu")  # f(g * x) is g * f(x), for a positive g


class Layer(NamedTuple):
    name: str
    checksum: int
    kind: Kind
    node: Node

    @property
    def key(self) -> Key:
        return self.name, self.checksum

    @property
    def input(self) -> Value:
        return self.node.inputs[1 - _weight_position(self.node)]

    @property
    def weight(self) -> Value:
        return self.node.inputs[_weight_position(self.node)]

    @property
    def bias(self) -> Value | None:
        return (*self.node.inputs, None)[2]

    @property
    def result(self) -> Value:
        return self.node.outputs[0]

    @property
    def channel_axis(self) -> int:
        """Of its input."""
        return 1 if self.is_convolution and self.node.attrs.get("data_format") != "NHWC" else -1

    @property
    def is_convolution(self) -> bool:
        return self.kind in ("conv1d", "conv2d")

    @property
    def aliases(self) -> tuple[str, ...]:
        """What `keep_float` may call it."""
        return self.name, self.kind, *self.node.names


def matches(pattern: str, aliases: Iterable[str]) -> bool:
    return any(each == pattern or fnmatchcase(each, pattern) for each in aliases)


def layers_of(graph: Graph, known: Examples, mode: Mode) -> list[Layer]:
    layers, seen = [], Counter[str]()
    for node in graph.nodes:
        if (kind := _KINDS.get(node.op.key)) and _can_quantize(node, kind, mode):
            name = node.names[0] if node.names else kind
            seen[name] += 1
            name = name if name != kind and seen[name] == 1 else f"{name}#{seen[name]}"
            weight = known.array(node.inputs[_weight_position(node)])
            checksum = zlib.crc32(weight.flat[:: weight.size // _HASHED | 1].tobytes())
            layers.append(Layer(name, checksum, kind, node))
    return layers


def _weight_position(node: Node) -> int:
    return 0 if node.op.name == "gather" else 1


def _can_quantize(node: Node, kind: Kind, mode: Mode) -> bool:
    at = _weight_position(node)
    x, weight = node.inputs[1 - at], node.inputs[at]
    if node.request.kernel or type(x) is not Value or type(weight) is not Value:
        return False
    if x.stage is not Stage.DATA or not weight.is_constant or not weight.spec.size:
        return False
    is_float = is_inexact(weight.dtype) and weight.dtype.itemsize <= 4
    if kind == "embedding":
        is_by_rows = weight.ndim == 2 and node.call.attrs.get("axis", 0) == 0
        return is_float and is_by_rows and all(map(int.__ge__, weight.shape, MIN_TABLE_SHAPE))
    if mode == "weights":
        return kind == "linear" and is_float
    return weight.dtype == "float32" and (kind == "linear" or mode == "static")


class Link(NamedTuple):
    """Convolutions of which the first can scale each channel up, and its readers down again."""

    writer: Layer
    readers: list[Layer]


class Flow:
    """Where the results of some layers go."""

    def __init__(self, graph: Graph, layers: Sequence[Layer]) -> None:
        self._graph = graph
        self._layers = {layer.result: layer for layer in layers if layer.kind != "embedding"}
        self._convolutions = {x: each for x, each in self._layers.items() if each.kind == "conv2d"}
        self._readers = Counter([*graph.roots, *(x for node in graph.nodes for x in node.values)])
        self._finishing = set(self._layers)  # what a layer's own kernel could write
        for node in graph.nodes:
            passed_on = list(map(self._is_passed_on, node.values))
            if (node.op.formula and any(passed_on)) or (_only_picks(node) and all(passed_on)):
                self._finishing.update(node.outputs)

    def _is_passed_on(self, value: Value) -> bool:
        return value in self._finishing and self._readers[value] == 1

    def _producer(self, value: Value) -> Node:
        return self._graph.nodes[self._graph.positions[value]]

    def stored_as(self, value: Value) -> Iterator[Value]:
        """The values that need never exist in float, if this input of a layer is quantised.

        Rounding commutes with picking elements, so it is done before a pooling or a concat too.
        """
        pending = [value] if value in self._finishing and value not in self._graph.roots else []
        while pending:
            yield (value := pending.pop())
            if _only_picks(producer := self._producer(value)):
                pending += producer.values

    def readers(self, kind: Kind) -> dict[Value, list[Layer]]:
        reading: dict[Value, list[Layer]] = {}
        for layer in self._layers.values():
            if layer.kind == kind:
                reading.setdefault(layer.input, []).append(layer)
        return reading

    def links(self) -> Iterator[Link]:
        for value, readers in self.readers("conv2d").items():
            if value not in self._finishing or len(readers) != self._readers[value]:
                continue
            path = [self._producer(value)]
            while _is_max_pool(path[-1]) or path[-1].op.key in _HOMOGENEOUS:
                path.append(self._producer(path[-1].inputs[0]))
            nodes = *path, *(each.node for each in readers)
            formats = {x.attrs.get("data_format", "NCHW") for x in nodes if not x.op.formula}
            writer = self._convolutions.get(path[-1].outputs[0])
            if writer and len(formats) == 1 and _scales_with_its_weights(writer):
                yield Link(writer, readers)

    def shortcuts(self) -> Iterator[Layer]:
        """The earlier of two convolutions whose results are only added to each other."""
        convolutions = self._convolutions
        for node in self._graph.nodes:
            if node.op.key == "opreg::add":
                terms = node.values
            elif node.op.key == "opreg::fused_conv2d" and node.inputs[3]:
                terms = [node.inputs[3], *node.outputs]
            else:
                continue
            if len(terms) == 2 and all(term in convolutions for term in terms):
                earlier = min(terms, key=self._graph.positions.__getitem__)
                if self._readers[earlier] == 1:
                    yield convolutions[earlier]


def _scales_with_its_weights(layer: Layer) -> bool:
    activation, residual = layer.node.attrs.get("activation"), layer.node.inputs[3:]
    is_homogeneous = activation is None or f"opreg::{activation}" in _HOMOGENEOUS
    return is_homogeneous and not any(residual) and (not layer.bias or layer.bias.is_constant)


def _is_max_pool(node: Node) -> bool:
    is_pool = node.op.key in ("opreg::pool2d", "opreg::pool")
    return is_pool and node.call.attrs["pooling_type"] == "max"


def _only_picks(node: Node) -> bool:
    return _is_max_pool(node) or node.op.key == "opreg::concat"
