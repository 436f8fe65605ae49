"""The ops of whole models: references against torch and ONNX, decompositions, and refusals."""

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

import opreg
from opreg import ops
from opreg.ops.sampling import pick, values
from opreg.testing import assert_close


def reference(op, *inputs, **attrs):
    return opreg.dispatch(op, *inputs, **attrs, backend="reference")


def tensors(rng, *shapes):
    return [torch.tensor(values(rng, "d", *shape)) for shape in shapes]


def onnx(op, *inputs, outputs="y", **attrs):
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    node = helper.make_node(op, names, list(outputs), **attrs)
    return ReferenceEvaluator(node).run(None, dict(zip(names, inputs, strict=True)))


def assert_all_close(got, want):
    for ours, theirs in zip(got if isinstance(got, tuple) else [got], want, strict=True):
        assert_close(ours, theirs)


def test_norms(rng):
    x, scale, bias, plane = tensors(rng, (2, 6, 3, 5), (6,), (6,), (3, 5))
    assert_close(
        reference("layer_norm", x, plane, -plane, axis=2),
        functional.layer_norm(x, (3, 5), plane, -plane),
    )
    assert_close(
        reference("rms_norm", x, plane, axis=2), functional.rms_norm(x, (3, 5), plane, 1e-6)
    )
    assert_close(
        reference("group_norm", x, scale, bias, groups=2), functional.group_norm(x, 2, scale, bias)
    )
    assert_close(reference("instance_norm", x, scale), functional.instance_norm(x, weight=scale))
    assert_close(reference("log_softmax", x, 1), x.log_softmax(1))


def test_attention(rng):
    q, k, v, bias = tensors(rng, (2, 4, 3, 8), (2, 2, 7, 8), (2, 2, 7, 5), (4, 3, 7))

    def attend(*masks, keys=7, **attrs):
        return functional.scaled_dot_product_attention(
            q, k[:, :, :keys], v[:, :, :keys], *masks, enable_gqa=True, **attrs
        )

    for mask in (bias, bias > 0.8):
        assert_close(reference("attention", q, k, v, mask, scale=0.5), attend(mask, scale=0.5))
    assert_close(reference("attention", q, k, v, causal=True), attend(is_causal=True))
    cached = reference(
        "attention", q, k, v, None, np.int64(5), causal=True, alignment="bottom_right"
    )
    assert_close(cached, attend(torch.ones(3, 5, dtype=bool).tril(2), keys=5))


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved, rng):
    x, (cos, sin) = values(rng, "d", 2, 3, 4, 8), values(rng, "d", 2, 2, 4, 3)
    want = onnx("RotaryEmbedding", x, cos, sin, interleaved=interleaved, rotary_embedding_dim=6)
    assert_all_close(
        reference("rotary_embedding", x, cos[:, None], sin[:, None], interleaved), want
    )


def test_indexing(rng):
    x, places = values(rng, "d", 3, 5, 4), rng.integers(-3, 3, (3, 5, 2))
    assert_all_close(reference("gather", x, places, 1), onnx("Gather", x, places, axis=1))
    assert_close(reference("gather_elements", x, places, 2), np.take_along_axis(x, places, 2))
    assert_all_close(
        reference("gather_nd", x, places, 1), onnx("GatherND", x, places, batch_dims=1)
    )
    assert_close(reference("embedding", abs(places), x[0]), x[0][abs(places)])
    for reduction in ("none", "add", "mul", "max", "min"):
        want = onnx("ScatterND", x, places, x, reduction=reduction)
        assert_all_close(reference("scatter_nd", x, places, x, reduction), want)
        want = onnx("ScatterElements", x, places, x[..., :2], axis=2, reduction=reduction)
        assert_all_close(reference("scatter_elements", x, places, x[..., :2], 2, reduction), want)


def test_slicing_and_filling(rng):
    (x,) = tensors(rng, (2, 4, 5))
    for _ in range(60):
        start, stop, step = *pick(rng, -7, 7), int(rng.choice([-3, -1, 1, 2]))
        assert_close(reference("slice", x, start, stop, step, -1), x.numpy()[..., start:stop:step])
    for ours, theirs in {"constant": "constant", "reflect": "reflect", "edge": "replicate"}.items():
        assert_close(
            reference("pad", x, (2, 1, -1, 2), ours), functional.pad(x, (-1, 2, 2, 1), theirs)
        )
    assert_close(reference("pad", x, (2, 1), "wrap"), functional.pad(x, (2, 1), "circular"))
    assert_all_close(reference("split", x, 3, -1), x.chunk(3, -1))
    assert_close(
        reference("update_slice", x, x[:, :2], np.int64(1), 1), x.slice_scatter(x[:, :2], 1, 1, 3)
    )
    assert_close(reference("expand", x[:, :1], (3, -1, 4, 1)), x[:, :1].expand(3, 2, 4, 5))
    assert_close(reference("tile", x, (2, 1)), x.tile(2, 1))
    assert_close(reference("trilu", x, -1), x.triu(-1))
    assert_close(reference("arange", 5, -2, 4), torch.arange(5, -2, -2))


def test_reductions_and_searches(rng):
    (x,) = tensors(rng, (3, 4, 5))
    for ours, theirs in {
        "sum": x.sum,
        "mean": x.mean,
        "prod": x.prod,
        "max": x.amax,
        "min": x.amin,
    }.items():
        assert_close(reference(f"reduce_{ours}", x, 1, True), theirs(1, True))
    assert reference("reduce_mean", np.int8([-100, -100, -99])).numpy() == -99
    assert reference("reduce_max", np.zeros(0)).numpy() == -np.inf
    tied = x.round().numpy()
    assert_all_close(
        reference("cumsum", tied, 1, True, True),
        onnx("CumSum", tied, np.array(1), exclusive=1, reverse=1),
    )
    assert_all_close(
        reference("argmax", tied, 1, True, True), onnx("ArgMax", tied, axis=1, select_last_index=1)
    )
    assert_close(reference("argmin", tied), x.round().argmin(-1))
    assert_close(reference("nonzero", tied), x.round().nonzero())
    for largest in (True, False):
        assert_all_close(
            reference("topk", tied, None, 1, largest),
            x.round().sort(dim=1, descending=largest, stable=True),
        )
    boxes, scores = values(rng, "f", 2, 20, 4), values(rng, "f", 2, 2, 20)
    want = onnx("NonMaxSuppression", boxes, scores, np.array([5]), *np.float32([[0.1], [-0.2]]))
    assert_all_close(reference("non_max_suppression", boxes, scores, 5, 0.1, -0.2), want)


@pytest.mark.parametrize("rank", [1, 3])
def test_convolutions(rank, rng):
    x, filter, bias = tensors(
        rng, (2, 4, *pick(rng, 6, 8, rank)), (4, 2, *pick(rng, 2, 3, rank)), (4,)
    )
    want = getattr(torch, f"conv{rank}d")(x, filter, bias, 2, 1, 2, 2)
    assert_close(reference(f"conv{rank}d", x, filter, bias, 2, 1, dilations=2, groups=2), want)
    want = getattr(torch, f"conv_transpose{rank}d")(x, filter, bias, 2, 1, 1, 2, 3)
    assert_close(reference("conv_transpose", x, filter, bias, 2, 1, 1, 3, 2), want)


@pytest.mark.parametrize("rank", [2, 3])
def test_pools(rank, rng):
    for _ in range(15):
        (x,) = tensors(rng, (1, 2, *pick(rng, 5, 9, rank)))
        window = pick(rng, 2, 3, rank), pick(rng, 1, 3, rank), pick(rng, 0, 1, rank)
        ceil, exclusive = map(bool, pick(rng, 0, 1))
        want = getattr(functional, f"max_pool{rank}d")(
            x.round(), *window, 2, ceil_mode=ceil, return_indices=True
        )
        assert_all_close(reference("max_pool_with_indices", x.round(), *window, 2, ceil), want)
        assert_close(reference("pool", x.round(), *window, 2, ceil), want[0])
        want = getattr(functional, f"avg_pool{rank}d")(x, *window, ceil, not exclusive)
        for backend in ("reference", "cpu"):
            assert_close(ops.pool(x, *window, 1, ceil, exclusive, "avg", backend=backend), want)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("coordinates", ops.resizing._COORDINATES)
def test_resize_as_onnx(mode, coordinates, rng):
    x, scales, roi = (
        values(rng, "d", 7, 5),
        np.array([0.625, 1.75]),
        np.array([0.2, -0.1, 0.9, 1.3]),
    )
    for attrs in [{}, {"antialias": 1}, {"exclude_outside": 1}][: 1 if mode == "nearest" else 3]:
        want = onnx(
            "Resize", x, roi, scales, mode=mode, coordinate_transformation_mode=coordinates, **attrs
        )
        got = reference("resize", x, None, scales, None, mode, coordinates, roi=roi, **attrs)
        dtype = "f" if mode == "cubic" else "d"  # ONNX works out cubic weights in float32
        assert_close(got.numpy().astype(dtype), want[0].astype(dtype))


def test_resize_as_torch(rng):
    cases = [
        (
            {"mode": "nearest"},
            {"coordinates": "asymmetric", "rounding": "floor", "float32_coordinates": True},
        ),
        ({"mode": "area"}, {"mode": "area"}),
        ({"mode": "bicubic"}, {"mode": "cubic"}),
        (
            {"mode": "bilinear", "antialias": True},
            {"mode": "linear", "antialias": True, "exclude_outside": True},
        ),
    ]
    for theirs, ours in cases * 5:
        (x,), size = tensors(rng, (1, 2, *pick(rng, 2, 30))), pick(rng, 2, 40)
        assert_close(
            reference("resize", x, size, **ours), functional.interpolate(x, size, **theirs)
        )


@pytest.mark.parametrize(
    ("op", "order", "attrs"),
    [("lstm", [0, 3, 1, 2], {}), ("gru", [1, 0, 2], {"linear_before_reset": True})],
)
@torch.no_grad()
def test_recurrent_layers_as_torch(op, order, attrs, rng):
    layer = getattr(torch.nn, op.upper())(4, 5, bidirectional=True).double()
    for parameter in layer.parameters():
        parameter.copy_(*tensors(rng, parameter.shape))

    def stacked(name):
        both = torch.stack([getattr(layer, f"{name}_l0{way}") for way in ("", "_reverse")])
        return both.unflatten(1, (-1, 5))[:, order].flatten(1, 2)

    (x,), lengths = tensors(rng, (6, 3, 4)), torch.tensor([6, 4, 1])
    out, states = layer(torch.nn.utils.rnn.pack_padded_sequence(x, lengths))
    out = torch.nn.utils.rnn.pad_packed_sequence(out)[0].unflatten(2, (2, 5)).transpose(1, 2)
    weights = (
        stacked("weight_ih"),
        stacked("weight_hh"),
        torch.cat([stacked("bias_ih"), stacked("bias_hh")], 1),
    )
    got = reference(op, x, *weights, lengths, direction="bidirectional", **attrs)
    assert_all_close(got, [out, *(states if op == "lstm" else [states])])


@pytest.mark.parametrize(("op", "outputs"), [("lstm", "yh"), ("gru", "yh")])
def test_recurrent_layers_as_onnx(op, outputs, rng):
    inputs = list(getattr(ops, op).op.samples(rng, np.dtype("d")))[2].inputs
    assert_all_close(
        reference(op, *inputs)[:2], onnx(op.upper(), *inputs, outputs=outputs, hidden_size=5)
    )


def test_quantization(rng):
    x = np.arange(-150, 150, dtype="f").reshape(2, 5, 30) / 2
    for shape, attrs in (((), {}), ((5,), {}), ((2, 3, 30), {"block_size": 2})):
        scale, zero = rng.choice(np.float32([0.25, 1]), shape), values(rng, "b", *shape)
        (want,) = onnx("QuantizeLinear", x, np.asarray(scale), zero, **attrs)
        assert_close(reference("quantize_linear", x, scale, zero, **attrs), want)
        real = onnx("DequantizeLinear", want, np.asarray(scale), zero, **attrs)
        assert_all_close(reference("dequantize_linear", want, scale, zero, **attrs), real)
    a, b, zeros = (
        rng.integers(0, 256, (2, 3, 4, 4), "B"),
        values(rng, "b", 2, 3, 4, 4),
        (np.array(7, "B"), np.array(-3, "b")),
    )
    assert_all_close(reference("matmul_integer", a, b, *zeros), onnx("MatMulInteger", a, b, *zeros))
    assert_all_close(
        reference("conv2d_integer", a, b, *zeros, paddings=1),
        onnx("ConvInteger", a, b, *zeros, pads=[1] * 4),
    )


DECOMPOSED = (
    "attention conv1d conv2d_integer embedding group_norm instance_norm layer_norm log_softmax"
)
DECOMPOSED += " matmul_integer packed_attention rms_norm rotary_embedding split squeeze_excite"
DECOMPOSED += " tile trilu"


@pytest.mark.parametrize("name", DECOMPOSED.split())
def test_decompositions(name, rng):
    op = getattr(ops, name).op

    def decompose(op, inputs, attrs, *choice):
        call = opreg._default.dispatcher.select(op, inputs, attrs, "reference", None).call
        return op.decompose(reference, *inputs, **call.attrs)

    for sample in op.samples(rng, np.dtype("int8" if "integer" in name else "float64")):
        if "data_format" not in sample.attrs:
            want = reference(name, *sample.inputs, **sample.attrs)
            assert_all_close(
                op.bind(decompose)(*sample.inputs, **sample.attrs),
                want if type(want) is tuple else [want],
            )


X = np.ones((1, 4, 6, 6), "f")

INVALID = [
    ("layer_norm", (X, X[0, 0]), {}),
    ("group_norm", (X,), {"groups": 3}),
    ("attention", (X, X[:, :3], X[:, :3]), {}),
    ("attention", (X, X, X, X[..., :5]), {}),
    ("attention", (X, X, X, None, np.int64(7)), {}),
    ("packed_attention", (X,), {}),
    ("packed_attention", (X,), {"heads": 4}),
    ("packed_attention", (X, X[..., :5]), {"heads": 2}),
    ("squeeze_excite", (X, X[..., :1, :1], X[..., :1, :1]), {}),
    ("rotary_embedding", (X, X, X), {}),
    ("gather", (X, np.array([-5])), {"axis": 1}),
    ("embedding", (np.array([-1]), X[0, 0]), {}),
    ("gather_elements", (X, X.astype("l")), {}),
    ("gather_nd", (X, np.array([0, 4])), {}),
    ("scatter_nd", (X, np.array([[1]]), X), {}),
    ("scatter_elements", (X, X.astype("l"), X[0]), {}),
    ("slice", (X, 0, 1, 0), {}),
    ("update_slice", (X, X[:, :2], np.int64(3)), {"axis": 1}),
    ("split", (X, (1, 2), 1), {}),
    ("pad", (X, (-4, -3)), {}),
    ("expand", (X, (5, 6)), {}),
    ("tile", (X, (2**30, 2**30)), {}),
    ("reduce_sum", (X, (1, -3)), {}),
    ("argmax", (X[:0], 0), {}),
    ("topk", (X, 7), {}),
    ("conv3d", (X, X), {}),
    ("pool", (X, 7), {}),
    ("resize", (X,), {}),
    ("lstm", (X[0], X[0], X[0]), {}),
    ("quantize_linear", (X, np.ones(3, "f")), {}),
]


@pytest.mark.parametrize(("op", "inputs", "attrs"), INVALID)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_invalid_calls(op, inputs, attrs, backend):
    with pytest.raises(opreg.InvalidArgumentError, match=rf"^\[{op}\] expected"):
        opreg.dispatch(op, *inputs, **attrs, backend=backend)
