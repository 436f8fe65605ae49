"""Files that are whole, damaged or hostile."""

import os
import pickle
from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_same, normal, parsed, session

import opreg
import opreg.onnx
from opreg import InvalidArgumentError, ModelFileError

ROUNDS = int(os.environ.get("OPREG_FUZZ_ROUNDS", "400"))
X = normal(2, 8)
DENSE = "g (float[n, 8] x) => (float[n, 8] y) { h = MatMul(x, w) y = Relu(h) }"


@pytest.fixture
def load(tmp_path):
    def saved_and_loaded(model):
        path = tmp_path / "model.onnx"
        path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        return opreg.load(path, backend="reference")

    return saved_and_loaded


def dense():
    return parsed(DENSE, w=normal(8, 8))


def with_weights_at(location, **entries):
    weight = (model := dense()).graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    return model


def test_external_data_is_read_once_and_pickled(tmp_path):
    onnx.save(dense(), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    model, expected = opreg.load(path), session(path).run(None, {"x": X})
    (weights,) = set(tmp_path.iterdir()) - {path}
    weights.write_bytes(b"")
    assert_same(pickle.loads(pickle.dumps(model))(x=X), expected)


def test_a_hubs_links_to_its_blobs_are_followed(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    files = {"m.onnx": with_weights_at("w").SerializeToString(), "w": normal(8, 8).tobytes()}
    for at, (name, data) in enumerate(files.items()):
        (blobs / str(at)).write_bytes(data)
        (snapshot / name).symlink_to(blobs / str(at))
    assert_same(opreg.load(snapshot / "m.onnx")(X), [np.maximum(X @ normal(8, 8), 0)])


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(load, tmp_path, tmp_path_factory, way):
    (outside := tmp_path_factory.mktemp("other") / "w").write_bytes(bytes(256))
    (tmp_path / "link").symlink_to(outside)
    location = {"relative": os.path.relpath(outside, tmp_path), "absolute": outside}.get(way, way)
    with pytest.raises(ModelFileError, match="outside the model's folder"):
        load(with_weights_at(location))


@pytest.mark.parametrize(
    ("data", "entries", "message"),
    [
        (None, {}, "w.data: no such file"),
        (bytes(100), {}, "has 100 bytes, not 256"),
        (bytes(256), {"offset": -1}, "from -1 on"),
        (bytes(256), {"length": 2**50}, "has 256 bytes"),
        (bytes(256), {"offset": "x"}, "the tensor 'w'"),
        (b"version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_weights_are_named(load, tmp_path, data, entries, message):
    if data:
        (tmp_path / "w.data").write_bytes(data)
    with pytest.raises(ModelFileError, match=message):
        load(with_weights_at("w.data", **entries))


def test_a_file_that_is_cut_anywhere_is_refused(load):
    data = parsed(DENSE, w=normal(8, 8))
    del data.opset_import[1:]
    for end in range(len(data := data.SerializeToString())):
        with pytest.raises(ModelFileError, match="truncated"):
            load(data[:end])
    with pytest.raises(ModelFileError, match="git lfs pull"):
        load(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")


@pytest.mark.parametrize("dims", [[2**20, 2**15], [2**62, 4], [-8, -8], [1] * 99])
@pytest.mark.parametrize("is_raw", [False, True])
def test_sizes_that_the_file_cannot_hold(load, dims, is_raw):
    model = parsed(DENSE)
    model.graph.initializer.append(helper.make_tensor("w", 1, [1], np.ones(1, "f"), raw=is_raw))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ModelFileError, match="the tensor 'w'"):
        load(model)


@pytest.mark.parametrize("count", [2**36, 2**62])
@pytest.mark.parametrize("node", ["ConstantOfShape(s)", "Expand(x, s)", "Tile(x, s)"])
def test_a_result_that_no_memory_holds(load, node, count):
    text = f"g (float[1] x) => (float y) {{ z = {node} y = ReduceMax<keepdims = 0>(z) }}"
    with pytest.raises((opreg.OpregError, MemoryError)):
        load(parsed(text, s=np.int64([count])))([1.0])


def doubling(depth):
    body = '<domain: "my"> F{} (a) => (c) {{ b = {op}(a) c = {op}(b) }}'
    return " ".join(body.format(n, op=f"my.F{n - 1}" if n else "Abs") for n in range(depth))


@pytest.mark.parametrize(
    ("nodes", "functions", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", "", "cycle"),
        ("y = Relu(a) a = Abs(x)", "", "out of order"),
        ("y = Add(x, z)", "", "nothing defines 'z'"),
        ("z = Abs(x)", "", "nothing defines the output 'y'"),
        ("y = Abs(x) y = Relu(x)", "", "defined twice"),
        ("y = Relu<alpha = 1.0>(x)", "", "Relu.*alpha"),
        ("y = Softmax<axis = 1.0>(x)", "", "'axis' of type INT"),
        ("y = Cast<to = 8>(x)", "", "STRING is not supported"),
        ("y = my.F(x)", '<domain: "my"> F (a) => (b) { b = my.F(a) }', "calls itself"),
        pytest.param("y = my.F29(x)", doubling(30), "more than 200,000 nodes", id="huge"),
        pytest.param("y = my.F39(x)", doubling(40), "more than 32 deep", id="deep"),
        ("y = Loop(, , x)<body = b (i, c, s) => (c, s) {}>", "", "more than 4,096 trips"),
    ],
)
def test_bad_graphs(load, nodes, functions, message):
    with pytest.raises(ModelFileError, match=message):
        load(parsed(f"g (float[2, 8] x) => (float[2, 8] y) {{ {nodes} }} {functions}"))(X)


def test_one_error_names_all_unsupported_ops(load):
    text = """g (float[2] x, bool c) => (float[2] y) {
        [first] a = my.Odd(x) [second] b = my.Odd(a) d = my.F(b)
        y = If(c)<then_branch = t () => (r) { [inner] r = Det(d) }, else_branch = e () => (d) {}>
    } <domain: "my"> F (a) => (b) { [local] b = my.Even(a) }"""
    listing = "Det, in inner\n  my::Even, in local\n  my::Odd, in first, second"
    with pytest.raises(ModelFileError, match=listing):
        load(parsed(text))


@pytest.mark.parametrize("x", [X[0], X[:, :7], X.astype(float), [["a"]]])
def test_a_wrong_input_is_named_with_what_was_expected(load, x):
    with pytest.raises(InvalidArgumentError, match=r"the input x: float32\[n, 8\]"):
        load(dense())(x)


def test_names_stay_text(tmp_path, backend):
    model, name = dense(), f'"""\'\nopen(r"{tmp_path}/ran", "w") # {{0}} %s \\'
    matmul, relu = model.graph.node
    model.graph.input[0].name = matmul.input[0] = matmul.name = relu.name = name
    model.graph.output[0].name = relu.output[0] = f"{name}y"
    prepared = opreg.onnx.Backend.prepare(model, backend=backend)
    for _ in range(3):
        assert_same([prepared.run({name: X})[f"{name}y"]], [np.maximum(X @ normal(8, 8), 0)])
    assert not list(tmp_path.iterdir())


VARIED = """g (float[1, 2, h, 4] x) => (y, z) <int64[2] s = {0, -1}, int64[1] k = {2}> {
    a = Conv<pads = [1, 1, 1, 1], strides = [1, 2], group = 1>(x, w)
    b = AveragePool<kernel_shape = [2, 2], ceil_mode = 1>(a)
    c = Reshape(b, s)
    d = my.F<slope = 0.5>(c)
    y, i = TopK<axis = -1>(d, k)
    n = Size(k)
    t = Cast<to = 9>(n)
    z = If(t)<
        then_branch = p () => (u) { u = Einsum<equation = "ab,cb">(y, y) },
        else_branch = q () => (v) { v = Transpose<perm = [1, 0]>(y) }
    >
} <domain: "my"> F <slope> (a) => (c) { b = LeakyRelu<alpha: float = @slope>(a) c = Softmax(b) }"""


def test_damaged_bytes_give_results_or_our_errors(load, rng):
    data, x = parsed(VARIED, w=normal(1, 2, 3, 3)).SerializeToString(), normal(1, 2, 4, 4)
    assert len(load(data)(x)) == 2
    ran = 0
    for _ in range(ROUNDS):
        damaged = bytearray(data)
        for at in rng.integers(len(data), size=rng.integers(1, 3)):
            damaged[at] = rng.choice([0, 1, 127, 255, damaged[at] ^ 1, rng.integers(256)])
        with suppress(opreg.OpregError):
            ran += bool(load(bytes(damaged))(x))
    assert 0 < ran < ROUNDS


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_nodes_give_results_or_our_errors(load, rng):
    ops = [op for op in opreg.onnx.supported_ops() if onnx.defs.has(op)]
    arrays = {"a": normal(1, 2, 3, 3), "b": normal(2, 2), "c": np.float32(2), "d": normal(0)}
    arrays |= {"e": np.int64([1, -1]), "f": np.int64(0), "g": np.array(True), "h": normal(2)}
    numbers, ran = [-(2**63), -3, -1, 0, 0, 1, 1, 2, 3, 2**63 - 1], 0
    for _ in range(ROUNDS):
        schema = onnx.defs.get_schema(rng.choice(ops))
        values = {
            "INT": int(rng.choice(numbers)),
            "INTS": rng.choice(numbers, rng.choice([1, 2, 2, 4])).tolist(),
            "FLOAT": rng.choice([0.0, -1.0, np.nan]),
            "STRING": rng.choice(["", "ab,b", "linear", "SAME_UPPER"]),
        }
        attrs = {
            name: values[each.type.name]
            for name, each in sorted(schema.attributes.items())
            if each.type.name in values and (each.required or rng.random() < 0.3)
        }
        count = rng.integers(schema.min_input, min(schema.max_input, 9) + 1)
        model = parsed(
            "g (float[1, 2, 3, 3] x) => (y) {}", onnx.defs.onnx_opset_version(), **arrays
        )
        inputs = rng.choice(["x", "x", "x", "", *arrays], count)
        model.graph.node.append(helper.make_node(schema.name, inputs, ["y"], **attrs))
        with suppress(opreg.OpregError):
            ran += bool(load(model)(arrays["a"]))
    assert 0 < ran < ROUNDS
