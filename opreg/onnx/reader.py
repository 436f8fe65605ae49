"""From a file, or its parsed message, to a checked `Source`."""

from __future__ import annotations

import os
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from opreg.errors import ModelFileError
from opreg.onnx.checking import check
from opreg.onnx.decoding import Decoder, opsets_of, port_of, text
from opreg.onnx.ir import qualified
from opreg.onnx.source import OnnxSource
from opreg.onnx.table import signature_of
from opreg.onnx.weights import Weights
from opreg.runtime.lowerings import opened

MAX_BYTES = 2**31 - 1  # protobuf's own limit


def read(path: str | os.PathLike[str]) -> OnnxSource:
    """The reader that registry.yaml names for `.onnx`."""
    with opened(Path(path)) as file:
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ModelFileError("an ONNX file holds under 2 GiB; larger weights are external data")
        try:
            proto = ModelProto.FromString(file.read())
        except DecodeError:
            raise ModelFileError("it is truncated, damaged, or not an ONNX model") from None
        return source_of(proto, Path(path))


def source_of(proto: ModelProto, path: Path | None = None) -> OnnxSource:
    if not (proto.graph.output and proto.opset_import):
        raise ModelFileError("it has no outputs or no opset: it is truncated, or not an ONNX model")
    decoder = Decoder(opsets_of(proto.opset_import), Weights(path))
    graph = decoder.graph(proto.graph)
    functions = {
        (qualified(text(each.domain), text(each.name)), each.overload): decoder.function(each)
        for each in proto.functions
    }
    is_random = any("random_key" in signature_of(each).extras for each in check(graph, functions))
    inputs = tuple(port_of(each) for each in proto.graph.input if each.name not in graph.weights)
    metadata = tuple((text(each.key), text(each.value)) for each in proto.metadata_props)
    outputs = tuple(map(port_of, proto.graph.output))
    return OnnxSource(inputs, outputs, graph, functions, metadata, is_random)
