"""conv2d_xpu, on the device and as the reference, against a loop over Python's own integers."""

import math
from itertools import product

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.backends.xpu import matrix_unit
from opreg.backends.xpu.quantization import quantize_weights

TRIPLES = [
    ("float32", "int16", "float32"),
    ("float32", "int16", "float16"),
    ("float32", "int8", "float32"),
    ("float32", "int8", "int8"),
    ("float32", "float32", "float32"),
    ("float16", "int16", "float32"),
    ("float16", "int16", "float16"),
    ("float16", "int8", "float16"),
    ("float16", "int8", "int8"),
    ("int8", "int8", "float32"),
    ("int8", "int8", "float16"),
    ("int8", "int8", "int8"),
]
TOP = {"int8": 127, "int16": 32767}
ACTS = {
    0: lambda y, p: y,
    1: lambda y, p: max(y, 0),
    2: lambda y, p: 1 / (1 + math.exp(-y)),
    3: lambda y, p: math.tanh(y),
    4: lambda y, p: y * (1 + math.erf(y / math.sqrt(2))) / 2,
    5: lambda y, p: y if y >= 0 else p * y,
    14: lambda y, p: y * min(max(y + 3, 0), 6) / 6,
    15: lambda y, p: min(max(p * y + 0.5, 0), 1),
    16: lambda y, p: y / (1 + math.exp(-y)),
    17: lambda y, p: min(max(y, 0), 6),
}
ALGEBRAIC_ACTS = (0, 1, 5, 14, 15, 17)  # the others depend on the maths library's last bit


def f32(*entries):
    return np.array(entries, np.float32)


def rounded(values, largest, top):
    if not largest:
        return np.zeros(values.shape, np.int64)
    factor = np.float32(top) / np.float32(largest)
    integers = [min(max(round(float(np.float32(v) * factor)), -top), top) for v in values.flat]
    return np.array(integers).reshape(values.shape)


def naive_sums(x, w, paddings=(0, 0, 0, 0), strides=(1, 1), dilations=(1, 1), groups=1):
    (batch, _, height, width), (outputs, depth, kh, kw) = x.shape, w.shape
    top, bottom, left, right = paddings
    rows = (height + top + bottom - dilations[0] * (kh - 1) - 1) // strides[0] + 1
    columns = (width + left + right - dilations[1] * (kw - 1) - 1) // strides[1] + 1
    sums, x, w = np.zeros((batch, outputs, rows, columns), object), x.tolist(), w.tolist()
    for n, o, y, z in np.ndindex(sums.shape):
        first = o // (outputs // groups) * depth
        for c, i, j in product(range(depth), range(kh), range(kw)):
            h, v = y * strides[0] + i * dilations[0] - top, z * strides[1] + j * dilations[1] - left
            if 0 <= h < height and 0 <= v < width:
                sums[n, o, y, z] += x[n][first + c][h][v] * w[o][c][i][j]
    return sums


def naive(
    x,
    x_max,
    filter,
    filter_max,
    bias=None,
    branch=None,
    branch_max=None,
    scale_max=None,
    out_max_in=None,
    act_type=0,
    act_param=0.0,
    out_dtype="float32",
    **geometry,
):
    top = TOP.get(filter.dtype.name)
    mx = float(abs(x).max() if x_max is None else x_max.max())
    sums = naive_sums(rounded(x, mx, top) if top and x.dtype != np.int8 else x, filter, **geometry)
    y = np.empty(sums.shape, np.float32)
    for at in np.ndindex(y.shape):
        mw = float(filter_max.max()) * (1 if scale_max is None else float(scale_max[at[1]]))
        value = sums[at] * (mx * mw / top**2) if top else sums[at]
        if bias is not None:
            value += float(bias[at[1]])
        if branch is not None and branch.dtype == np.int8:
            value += int(branch[at]) * float(branch_max.max()) / 127
        elif branch is not None:
            value += float(branch[at])
        y[at] = ACTS[act_type](value, act_param)
    out = y if out_dtype == "int8" else y.astype(out_dtype)
    out_max = abs(out).max() if out_max_in is None else out_max_in.max()
    if out_dtype == "int8":
        out = rounded(y, out_max, 127).astype(np.int8)
    return out, np.full(6, out_max, np.float32)


def random_call(rng, x_dtype, filter_dtype, out_dtype):
    def draw(dtype, *shape):
        if dtype in TOP:
            return rng.integers(-TOP[dtype] - 1, TOP[dtype] + 1, shape).astype(dtype)
        return rng.standard_normal(shape).astype(dtype)

    def maxima(length):  # many normal values lie beyond these, and saturate
        return rng.uniform(0.5, 2, length).astype(np.float32)

    def perhaps(value):
        return value if rng.integers(2) else None

    batch, groups, depth, outputs, kh, kw = rng.integers(1, 4, 6).tolist()
    geometry = {
        "paddings": rng.integers(0, 4, 4).tolist(),
        "strides": rng.integers(1, 4, 2).tolist(),
        "dilations": rng.integers(1, 3, 2).tolist(),
        "groups": groups,
    }
    x = draw(x_dtype, batch, groups * depth, *rng.integers(5, 8, 2))
    filter = draw(filter_dtype, groups * outputs, depth, kh, kw)
    shape = naive_sums(x[:0], filter, **geometry).shape[1:]
    return geometry | {
        "x": x,
        "x_max": maxima(3) if x_dtype == "int8" else perhaps(maxima(1)),
        "filter": filter,
        "filter_max": maxima(4),
        "bias": perhaps(draw("float32", len(filter))),
        "branch": perhaps(draw([x_dtype, out_dtype][rng.integers(2)], batch, *shape)),
        "branch_max": maxima(6),
        "scale_max": perhaps(maxima(len(filter))) if filter_dtype in TOP else None,
        "out_max_in": perhaps(maxima(2)),
        "act_type": int(rng.choice(ALGEBRAIC_ACTS)),
        "act_param": 0.3,
        "out_dtype": out_dtype,
    }


def assert_as_naive(call, backend, tolerance=0):
    for got, want in zip(ops.conv2d_xpu(**call, backend=backend), naive(**call), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got.numpy(), want, rtol=tolerance, atol=tolerance)


@pytest.fixture(params=["xpu", "reference"])
def backend(request):
    return request.param


@pytest.fixture
def call():
    return {
        "x": np.ones((1, 2, 3, 3), np.float32),
        "x_max": None,
        "filter": np.ones((4, 2, 1, 1), np.int8),
        "filter_max": f32(1),
    }


@pytest.mark.parametrize("triple", TRIPLES, ids="-".join)
def test_random_geometry_and_inputs(triple, backend):
    rng = np.random.default_rng(TRIPLES.index(triple))
    for _ in range(12):
        assert_as_naive(random_call(rng, *triple), backend, 1e-5 if triple[1] == "float32" else 0)


@pytest.mark.parametrize("act_type", ACTS)
def test_activations(act_type, backend):
    call = random_call(np.random.default_rng(act_type), "float32", "int16", "float32")
    assert_as_naive(call | {"act_type": act_type}, backend, tolerance=2**-23)


@pytest.mark.parametrize("most", [1, 40, 300, 2000])
def test_any_tiling_gives_the_same(most, monkeypatch):
    monkeypatch.setattr(matrix_unit, "PATCH_ELEMENTS", most)
    rng = np.random.default_rng(most)
    for _ in range(6):
        assert_as_naive(random_call(rng, "float32", "int8", "int8"), "xpu")


@pytest.mark.parametrize(
    ("dtype", "depth"), [("int16", 3), ("int16", 2500), ("int8", 1024), ("int8", 2**17 + 9000)]
)
def test_long_sums_lose_no_bit(dtype, depth, backend):
    """The bias takes away nearly the whole sum, so that float32 shows its lowest bits."""
    top, rng = TOP[dtype], np.random.default_rng(0)
    x, w = (top - rng.integers(0, 2, (1, depth, 1, 1)) for _ in range(2))
    total = sum(a * b for a, b in zip(x.ravel().tolist(), w.ravel().tolist(), strict=True))
    assert total > 2**31 or depth == 1024
    bias = f32(-total)
    out, _ = ops.conv2d_xpu(
        x.astype(np.float32), f32(top), w.astype(dtype), f32(top), bias, backend=backend
    )
    assert float(out) == total + int(bias[0])


def test_the_lowest_int8_is_taken_as_it_is(backend):
    x = np.full((1, 1025, 1, 1), -128, np.int8)
    x[0, -1] = 1
    out, _ = ops.conv2d_xpu(
        x, f32(127), x, f32(127), f32(-(2**24)), out_dtype="float32", backend=backend
    )
    assert float(out) == 1


def test_worked_example(backend):
    x = f32(0.5, -1, 0.25).reshape(1, 3, 1, 1)
    weights = quantize_weights(f32([2, -1, 0.5], [-0.5, 0.25, 1])[..., None, None], "int8")
    assert weights.filter.numpy().reshape(2, 3).tolist() == [[127, -64, 32], [-32, 16, 64]]
    for dtype, want in (("float32", f32(2.2427242, -0.2519685)), ("int8", [127, -14])):
        out, out_max = ops.conv2d_xpu(
            x, None, **weights._asdict(), bias=f32(0.1, 0), out_dtype=dtype, backend=backend
        )
        np.testing.assert_array_equal(out.numpy().ravel(), want)
        np.testing.assert_array_equal(out_max.numpy(), f32(*[2.2427242] * 6))


@pytest.mark.parametrize(
    ("x_max", "want"), [(127, [0, 2, 2, 0, -127, 127]), (0, [0] * 6), (1e-44, [0] * 6)]
)
def test_ties_go_to_even_and_excess_saturates(x_max, want, backend):
    x, one = f32(0.5, 1.5, 2.5, -0.5, -3e38, 128).reshape(1, 1, 1, 6), np.int8([[[[1]]]])
    out, _ = ops.conv2d_xpu(x, f32(x_max), one, f32(127), backend=backend)
    assert out.numpy().ravel().tolist() == want


def test_int8_passes_from_layer_to_layer(backend):
    rng = np.random.default_rng(0)
    first = random_call(rng, "float32", "int8", "int8") | {"out_max_in": None}
    out, out_max = ops.conv2d_xpu(**first, backend=backend)
    filter = rng.integers(-127, 128, (out.shape[1], out.shape[1], 1, 1)).astype(np.int8)
    got, _ = ops.conv2d_xpu(out, out_max, filter, f32(1), None, out, out_max, backend=backend)
    x, x_max = naive(**first)
    want, _ = naive(x, x_max, filter, f32(1), None, x, x_max, out_dtype="int8")
    np.testing.assert_array_equal(got.numpy(), want)


def test_float16_overflows_to_infinity(call, backend):
    call |= {"filter": np.full((1, 2, 1, 1), 32767, np.int16), "filter_max": f32(1e5)}
    out, out_max = ops.conv2d_xpu(**call, out_dtype="float16", backend=backend)
    assert np.isposinf(out.numpy()).all()
    assert np.isposinf(out_max.numpy()).all()


@pytest.mark.parametrize("act_type", ACTS)
def test_a_float_filter_needs_no_range_and_passes_nan(act_type, call, backend):
    call["x"][0, 0, 0, 0] = np.nan
    call |= {"filter": np.ones((1, 2, 1, 1), np.float32), "filter_max": None}
    out, out_max = ops.conv2d_xpu(**call, act_type=act_type, backend=backend)
    assert np.isnan(out.numpy()).ravel().tolist() == [True] + [False] * 8
    assert np.isnan(out_max.numpy()).all()


@pytest.mark.parametrize(("out_max_in", "want"), [(None, 0), (f32(1, 3), 3)])
@pytest.mark.parametrize("out_dtype", ["float32", "int8"])
def test_empty_batch(out_max_in, want, out_dtype, call, backend):
    call["x"] = call["x"][:0]
    out, out_max = ops.conv2d_xpu(
        **call, out_max_in=out_max_in, out_dtype=out_dtype, backend=backend
    )
    assert out.shape == (0, 4, 3, 3)
    assert out_max.numpy().tolist() == [want] * 6


def test_other_triples_are_refused_by_name(call):
    dtypes = ("float32", "float16", "float64", "int16", "int8")
    for x, filter, out in set(product(dtypes, repeat=3)) - set(TRIPLES):
        with pytest.raises(NotImplementedError, match=f"{x}, filter in {filter} and out in {out}"):
            inputs = call["x"].astype(x), f32(1), call["filter"].astype(filter), f32(1)
            ops.conv2d_xpu(*inputs, out_dtype=out, backend="xpu")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"act_type": 6}, NotImplementedError, "act_type 6"),
        ({"act_type": "relu"}, ValueError, "act_type"),
        ({"x": np.ones((1, 2, 3, 3), np.int8)}, ValueError, "x_max beside int8"),
        ({"filter_max": None}, ValueError, "filter_max beside int8"),
        ({"x_max": f32()}, ValueError, "x_max of rank 1"),
        ({"x_max": f32([1])}, ValueError, "x_max of rank 1"),
        ({"x_max": np.ones(6)}, NotImplementedError, "x_max in float32"),
        ({"x_max": f32(1, -1)}, ValueError, "in x_max, got -1"),
        ({"filter_max": f32(np.inf)}, ValueError, "in filter_max, got inf"),
        ({"branch_max": f32(np.nan)}, ValueError, "in branch_max, got nan"),
        ({"out_max_in": f32(-2)}, ValueError, "in out_max_in"),
        ({"scale_max": f32(1, 1, -1, 1)}, ValueError, "in scale_max"),
        ({"scale_max": f32(1)}, ValueError, "scale_max of shape"),
        ({"bias": f32(1)}, ValueError, "bias of shape"),
        (
            {"filter": np.ones((1, 2, 1, 1), np.float32), "scale_max": f32(1)},
            ValueError,
            "no scale_max",
        ),
        ({"branch": np.ones((1, 4, 3, 2), np.float32)}, ValueError, "branch of shape"),
        ({"branch": np.ones((1, 4, 3, 3), np.float16)}, NotImplementedError, "branch in float32"),
        ({"branch": np.ones((1, 4, 3, 3), np.int8), "out_dtype": "int8"}, ValueError, "branch_max"),
        ({"x": np.full((1, 2, 3, 3), np.nan, np.float32)}, ValueError, "NaN or infinity"),
        ({"x": np.full((1, 2, 1, 1), -np.inf, np.float32), "x_max": f32(1)}, ValueError, "NaN or"),
        ({"bias": f32(0, 0, np.inf, 0), "out_dtype": "int8"}, ValueError, "in the result"),
        ({"strides": 0}, ValueError, "strides"),
        ({"groups": 2}, ValueError, "input channels"),
    ],
)
def test_bad_calls(change, error, message, call, backend):
    with pytest.raises(error, match=rf"\[conv2d_xpu\].*{message}") as raised:
        ops.conv2d_xpu(**call | change, backend=backend)
    assert isinstance(raised.value, opreg.OpregError)


@pytest.mark.parametrize("precision", TOP)
@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_float_ops_round_as_the_naive_loop_does(precision, per_channel, dtype):
    rng = np.random.default_rng(0)
    x, w, residual = (
        rng.standard_normal(shape).astype(dtype)
        for shape in ((2, 4, 5, 6), (6, 2, 3, 2), (2, 6, 3, 3))
    )
    bias, geometry = f32(*range(6)), {"paddings": (1, 1, 0, 0), "strides": (2, 2), "groups": 2}

    def want(x, w, *others, **attrs):
        maxima = f32(*(abs(each if per_channel else w).max() for each in w))
        filter = [rounded(*each, TOP[precision]) for each in zip(w, maxima, strict=True)]
        inputs = x, None, np.array(filter, precision), f32(1), *others
        return naive(*inputs, scale_max=maxima, out_dtype=dtype, **attrs)[0]

    options = {"precision": precision, "per_channel": per_channel}
    rows, matrix = x.reshape(40, 6), w.reshape(6, 12)
    with opreg.use("xpu"), opreg.options(backends={"xpu": {"options": options}}):
        plain = ops.conv2d(x, w, **geometry)
        fused = ops.fused_conv2d(x, w, bias, residual, activation="leaky_relu", **geometry)
        linear = ops.linear(rows, matrix, f32(*range(12)))
    np.testing.assert_array_equal(plain.numpy(), want(x, w, **geometry))
    leaky = {"act_type": 5, "act_param": 0.01}
    np.testing.assert_array_equal(fused.numpy(), want(x, w, bias, residual, **leaky, **geometry))
    pointwise = want(rows[..., None, None], matrix.T[..., None, None], f32(*range(12)))
    np.testing.assert_array_equal(linear.numpy(), pointwise[..., 0, 0])
