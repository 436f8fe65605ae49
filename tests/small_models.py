"""Small ONNX files, written from text."""

import numpy as np
import onnx


def saved(path, graph, **shapes):
    """`shapes` are those of the weights."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]> {graph}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = rng.standard_normal(shape, np.float32) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, path)
    return path


def classifier(path, stem="stem"):
    """A residual block, and a dense layer."""
    graph = """classifier (float[N, 8, 6, 6] x) => (float[N, 5] y) {
        [stem] a = Conv <pads = [1, 1, 1, 1]> (x, w1)
        [stem_relu] b = Relu(a)
        [branch] c = Conv(b, w2)
        [join] d = Add(b, c)
        [flatten] e = Flatten(d)
        [head] f = Gemm(e, w3, b3)
        [scores] y = Softmax(f)
    }"""
    saved(path, graph, w1=(8, 8, 3, 3), w2=(8, 8, 1, 1), w3=(288, 5), b3=(5,))
    (model := onnx.load(path)).graph.node[0].name = stem
    onnx.save(model, path)
    return path


def encoder(path):
    graph = """encoder (int64[N, T] ids) => (float[N, T, 48] y) {
        [embed] a = Gather(table, ids)
        [norm1] b = LayerNormalization(a, scale, bias)
        [dense] c = MatMul(b, w)
        [gate] d = Gelu(c)
        [norm2] y = LayerNormalization(d, scale, bias)
    }"""
    return saved(path, graph, table=(1000, 48), scale=(48,), bias=(48,), w=(48, 48))
