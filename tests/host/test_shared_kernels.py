"""The kernels that cpu and onednn share, on sizes and layouts beyond their ops' samples."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from widths import other_vectors

import opreg
from opreg import ops
from opreg.backends.cpu.device import CPU
from opreg.layouts import as_layout, plain
from opreg.ops.sampling import values
from opreg.testing import assert_close


@pytest.fixture(scope="module", params=["cpu", "onednn", "other vectors"])
def dispatch(request):
    """That of a new registry, with fallbacks forbidden."""
    registry, backend = opreg.Registry(), request.param.replace("other vectors", "cpu")
    try:
        registry.explain("relu", 1.0, backend=backend)
    except opreg.BackendUnavailableError as error:
        pytest.skip(str(error))
    vectors = nullcontext() if backend == request.param else other_vectors()
    with vectors, registry.options(fallback="error"):
        yield lambda op, *inputs, **attrs: registry.dispatch(op, *inputs, **attrs, backend=backend)


def lying(array, order):
    """As a graph's `transpose` leaves it."""
    return opreg.tensor(
        array, layout=plain(array.ndim).transposed(tuple(np.argsort(order).tolist()))
    )


def shuffled(rng, array):
    return lying(array, rng.permutation(array.ndim))


def check(dispatch, op, *inputs, **attrs):
    got = dispatch(op, *inputs, **attrs)
    assert_close(got, opreg.dispatch(op, *inputs, **attrs, backend="reference"))
    return got


def random_shape(rng, rank=4):
    shape = rng.choice([1, 2, 3, 9, 17], rank)
    shape[rng.integers(rank)] = rng.choice([1, 16, 70, 300])
    return shape.tolist()


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "int64"])
def test_copies_in_any_layout(dispatch, dtype):
    rng = np.random.default_rng(0)
    for _ in range(12):
        shape, axis = random_shape(rng), int(rng.integers(4))
        x, y = (shuffled(rng, values(rng, np.dtype(dtype), *shape)) for _ in range(2))
        step, start = int(rng.choice([1, 1, 2, -1])), int(rng.integers(shape[axis]))
        part = check(dispatch, "slice", x, start, None, step, axis)
        assert part.layout == x.layout
        assert {each.layout for each in check(dispatch, "split", x, (start, -1), axis)} == {
            x.layout
        }
        check(dispatch, "concat", [x, part, y], axis)
        check(dispatch, "update_slice", y, part, np.array(shape[axis] - part.shape[axis]), axis)
        check(dispatch, "tile", x, rng.integers(1, 3, 5).tolist())
        check(dispatch, "expand", x, [2, *(max(size, 3) if size == 1 else -1 for size in shape)])
        check(dispatch, "transpose", x, rng.permutation(4).tolist())
        check(dispatch, "gather", x, rng.integers(-shape[axis], shape[axis], (2, 9)), axis)
        for mode in ("constant", "reflect", "edge", "wrap"):
            pads = [int(rng.integers(min(size, 3))) for size in shape for _ in range(2)]
            assert check(dispatch, "pad", x, pads, mode, 1).layout == x.layout


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_lines_along_any_axis(dispatch, dtype):
    rng = np.random.default_rng(1)
    for _ in range(12):
        shape, axis = random_shape(rng), int(rng.integers(4))
        x = shuffled(rng, values(rng, np.dtype(dtype), *shape))
        assert check(dispatch, "softmax", x, axis).layout == x.layout
        check(dispatch, "layer_norm", x, *values(rng, np.float32, 2, *shape[axis:]), axis=axis)
        check(dispatch, "reduce_mean", x, rng.permutation(4)[:2].tolist(), bool(rng.integers(2)))
        if dtype == "float32":
            check(dispatch, "log_softmax", x, axis)
            check(dispatch, "reduce_max", x, axis)
            check(dispatch, "argmax", x, axis, last=True)


@pytest.mark.parametrize("shape", [(1, 2**21), (2**18, 3)])
def test_long_sums_do_not_drift(dispatch, shape):
    check(dispatch, "reduce_sum", np.full(shape, 0.1, np.float32), int(np.argmax(shape)))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", [3, 36])
def test_images_keep_their_layout(dispatch, layout, channels):
    rng = np.random.default_rng(2)
    x = opreg.tensor(values(rng, np.float32, 2, channels, 37, 29) + 10, layout=layout)
    scale, bias = values(rng, np.float32, 2, channels)
    steps = np.abs(scale) + 0.1, rng.integers(-9, 9, channels, np.int8)
    results = [
        check(dispatch, "group_norm", x, scale, bias, groups=3),
        check(dispatch, "instance_norm", x, scale, bias),
        check(dispatch, "nearest_interp", x, (50, 13)),
        check(dispatch, "bilinear_interp", x, (74, 31)),
        check(dispatch, "resize", x, (20, 45), mode="cubic"),
        check(dispatch, "resize", x, (3,), axes=2, mode="linear", coordinates="asymmetric"),
        quantized := check(dispatch, "quantize_linear", x, *steps),
        check(dispatch, "dequantize_linear", quantized, *steps),
    ]
    assert {result.layout for result in results} == {x.layout}


def heads(rng, dtype, *shape):
    return lying(values(rng, np.dtype(dtype), *shape), (0, 2, 1, 3))


@pytest.mark.parametrize(("dtype", "masked"), [("float32", "bool"), ("bfloat16", "float32")])
def test_attention_takes_heads_as_they_lie(dispatch, dtype, masked):
    rng = np.random.default_rng(3)
    for queries in (1, 3, 8, 17, 49, 100, 450):
        keys, depth, value_depth = (int(rng.choice(n)) for n in ([5, 64, 333], [7, 64], [40, 64]))
        query = heads(rng, dtype, 2, 4, queries, depth)
        key, value = (
            heads(rng, dtype, 2, 2, keys, depth),
            heads(rng, dtype, 2, 2, keys, value_depth),
        )
        for rows, alignment in ((1, "top_left"), (queries, "bottom_right")):
            mask = values(rng, np.dtype(masked), 2, 1, rows, keys)
            lengths, causal = rng.integers(keys // 2, keys + 1, 2), bool(rng.integers(2))
            inputs = query, key, value, mask, lengths
            out = check(dispatch, "attention", *inputs, causal=causal, alignment=alignment)
            assert out.layout == query.layout


def test_attention_agrees_with_torch(dispatch):
    query, key, value = values(np.random.default_rng(4), np.float32, 3, 1, 3, 200, 128)
    tensors = map(torch.from_numpy, (query, key, value))
    want = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)
    assert_close(dispatch("attention", query, key, value, causal=True), want.numpy())


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_takes_heads_as_they_lie(dispatch, interleaved):
    rng = np.random.default_rng(5)
    x, tables = heads(rng, "float32", 2, 5, 70, 96), values(rng, np.float32, 2, 2, 1, 70, 43)
    assert check(dispatch, "rotary_embedding", x, *tables, interleaved).layout == x.layout


@pytest.mark.parametrize(
    "call",
    [
        lambda x, at: ops.embedding(at, ops.reshape(x, (8, -1))),
        lambda x, at: ops.gather(x, at, 2),
        lambda x, at: ops.update_slice(x, ops.slice(x, 0, 1, axes=2), at, 2),
        lambda x, at: ops.attention(x, x, x, None, at),
    ],
)
def test_a_replay_reads_each_index_anew_and_refuses_a_wild_one(call):
    def model(x, at):  # what a kernel is bound to must lie in planned buffers
        return ops.relu(call(ops.relu(x), ops.add(at, 1)))

    x, replay = values(np.random.default_rng(6), np.float32, 1, 2, 8, 4), opreg.capture(model)
    for at in (0, 1, 2, 3, 2**40, 4, -(2**40), 5):
        if abs(at) < 8:
            with opreg.use("reference"):
                want = model(x, np.array(at))
            assert_close(replay(x, np.array(at)), want)
        else:
            with pytest.raises(opreg.InvalidArgumentError, match=f"got {at + 1}"):
                replay(x, np.array(at))


def test_a_reorder_fills_a_given_array_and_its_padding():
    x, blocked = values(np.random.default_rng(7), np.float32, 2, 11, 9, 9), as_layout("nChw8c")
    step, want = CPU.prepare_reorder(opreg.Spec(x.shape, x.dtype), blocked), blocked.pack(x)
    step.into(x, first := np.full_like(want, np.nan))
    step.bound(x, second := np.full_like(want, np.nan))()
    assert np.array_equal(first, want)
    assert np.array_equal(second, want)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
@pytest.mark.parametrize("strands", [2, 3, 4])
def test_a_short_axis_is_woven_in_and_out(dispatch, strands, dtype, rng):
    for length in (7, 8, 29, 300):
        x = rng.integers(100, size=(3, strands, length)).astype(dtype)
        for each in (x, np.ascontiguousarray(x.mT)):
            assert np.array_equal(dispatch("transpose", each, (0, 2, 1)), each.mT)
