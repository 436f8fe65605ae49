import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper


class File:
    """An ONNX model that is written a node at a time. Arrays among the inputs become weights."""

    def __init__(self, path, rng):
        self.path, self.rng, self.nodes, self.weights = path, rng, [], []

    def random(self, *shape, dtype=np.float32):
        fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
        return (self.rng.standard_normal(shape) / np.sqrt(fan_in)).astype(dtype)

    def __call__(self, op, *inputs, name=None, **attrs):
        name = name or f"{op}_{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{at}" for at, x in enumerate(inputs)]
        for x, called in zip(inputs, names, strict=True):
            if not isinstance(x, str):
                self.weights.append(numpy_helper.from_array(np.asarray(x), called))
        self.nodes.append(helper.make_node(op, names, [f"{name}.out"], name, **attrs))
        return f"{name}.out"

    def conv(self, x, name, inputs, outputs, size=3, **attrs):
        """With a batch norm."""
        filter = self.random(outputs, inputs // attrs.get("group", 1), size, size)
        y = self("Conv", x, filter, name=name, **{"pads": [size // 2] * 4} | attrs)
        scale, shift, mean, variance = self.rng.uniform(0.5, 1.5, (4, outputs)).astype(np.float32)
        return self("BatchNormalization", y, scale, shift, mean, variance)

    def save(self, inputs, output, rank, opset=17, dtype=np.float32, **model):
        def port(name, dtype, shape):
            code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return helper.make_tensor_value_info(name, code, shape)

        ports = [port(name, *each) for name, each in inputs.items()]
        result = port(output, dtype, [None] * rank)
        graph = helper.make_graph(self.nodes, "test", ports, [result], self.weights)
        imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
        proto = helper.make_model(graph, opset_imports=imports, ir_version=10, **model)
        helper.set_model_props(proto, {"labels": "cat dog"})
        onnx.save(proto, self.path)
        return self.path


@pytest.fixture
def file(tmp_path, rng):
    return File(tmp_path / "float.onnx", rng)


@pytest.fixture
def convnet(file):
    """Makes a small residual network, for images of any size."""

    def make(opset=17):
        x = file("Relu", file.conv("x", "stem", 3, 16))
        x = file("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        inner = file("Relu", file.conv(x, "depthwise", 16, 16, group=16))
        branches = file.conv(inner, "wide", 16, 24, 1), file.conv(x, "shortcut", 16, 24, 1)
        x = file("Relu", file("Add", *branches))
        padded = file("Pad", x, np.int64([0, 0, 1, 1, 0, 0, 1, 1]), name="padded")
        x = file("Add", file.conv(padded, "last", 24, 24, pads=[0] * 4), x)
        x = file("Flatten", file("GlobalAveragePool", x))
        y = file("Gemm", x, file.random(10, 24), file.random(10), transB=1, name="head")
        return file.save({"x": (np.float32, ["n", 3, "h", "w"])}, y, 2, opset)

    return make


@pytest.fixture
def encoder(file):
    """Makes a table of embeddings and two linear layers, for any number of tokens."""

    def make(dtype=np.float32):
        x = file("Gather", file.random(1024, 128, dtype=dtype) * 32, "ids", name="table")
        up = file("MatMul", x, file.random(128, 75, dtype=dtype), name="up")
        hidden = file("Tanh", file("Add", up, file.random(75, dtype=dtype)))
        y = file("Add", file("MatMul", hidden, file.random(75, 128, dtype=dtype), name="down"), x)
        return file.save({"ids": (np.int64, ["n", "tokens"])}, y, 3, dtype=dtype)

    return make


@pytest.fixture
def images(rng):
    return list(rng.standard_normal((6, 2, 3, 12, 12), np.float32))


@pytest.fixture
def error():
    def relative(got, want):
        got, want = (np.asarray(x, np.float64) for x in (got, want))
        assert got.shape == want.shape
        return np.linalg.norm(got - want) / np.linalg.norm(want)

    return relative
