"""The generated products and convolutions against torch, at each width of vectors."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.nn import functional
from widths import other_vectors

import opreg
from opreg import ops
from opreg.backends.onednn.library import dnnl
from opreg.op import Expr
from opreg.ops.sampling import pick, values
from opreg.testing import assert_close, check_kernel

TILED = {"backend": "onednn", "kernel": "tiled"}
X, Y, Z = map(Expr.input, range(3))


@pytest.fixture(scope="module", params=["own", "other"])
def dispatch(request):
    """That of a new registry, with this CPU's vectors, or those that it does not have."""
    with other_vectors() if request.param == "other" else nullcontext():
        yield opreg.Registry().dispatch


def swapped(tensor):
    """As a graph's `transpose` leaves it."""
    *batch, rows, columns = range(tensor.ndim)
    return tensor._view(tensor.spec.transposed((*batch, columns, rows)))


def wide(*arrays):
    return [torch.tensor(array).double() for array in arrays]


def test_products(dispatch, rng):
    for _ in range(60):
        rows, depth, columns = (int(2 ** rng.uniform(0, top)) for top in (8, 12, 8))
        x, weight = values(rng, "f", rows, depth) / 8, values(rng, "f", depth, columns)
        bias, stored = values(rng, "f", columns), np.ascontiguousarray(weight.T)
        want = (x.astype("d") @ weight + bias).astype("f")
        forms = [opreg.constant(weight), swapped(opreg.constant(stored))]
        for given in forms + [swapped(opreg.tensor(stored))] + [weight] * (rows > 32):
            assert_close(dispatch("linear", x, given, bias, **TILED), want)


def test_convolutions(dispatch, rng):
    kinds = [(2, 24, 70), (1, 3, 20), (3, 5, 9), (1, 420, 24)]  # groups, inputs and outputs
    kinds += [(7, 1, 1), (32, 1, 1), (5, 4, 4), (3, 8, 8)]
    for turn in range(64):
        kernel, strides, dilations = pick(rng, 1, 3), pick(rng, 1, 2), pick(rng, 1, 2)
        groups, inputs, outputs = kinds[turn % len(kinds)]
        if inputs == outputs:  # each shape of a row is compiled
            kernel, strides, dilations = (
                (kernel[0], 3),
                (strides[0], 1 + inputs % 2),
                (2, groups % 2 + 1),
            )
        x = values(rng, "f", *pick(rng, 1, 2, 1), groups * inputs, *pick(rng, 5, 30))
        filter, bias = (
            values(rng, "f", groups * outputs, inputs, *kernel),
            values(rng, "f", groups * outputs),
        )
        top, bottom, left, right = pads = pick(rng, 0, 3, 4)
        images, *weights = wide(x, filter, bias)
        padded = functional.pad(images, (left, right, top, bottom))
        want = functional.conv2d(padded, *weights, strides, 0, dilations, groups).float()
        attrs = {"strides": strides, "paddings": pads, "dilations": dilations, "groups": groups}
        x = opreg.tensor(x, layout=rng.choice(["PLAIN", "NHWC"]))
        assert_close(
            dispatch("fused_conv2d", x, opreg.constant(filter), bias, **attrs, **TILED), want
        )


def test_batches_of_products(dispatch, rng):
    for turn in range(40):
        rows, depth, columns = (int(2 ** rng.uniform(0, 7)) for _ in range(3))
        x = values(rng, "f", *[(2, 3), ()][turn % 5 == 0], rows, depth)
        y, flag = values(rng, "f", 2, 3, depth, columns), bool(turn & 1)
        given = y.mT if flag else y
        given = swapped(opreg.tensor(given.mT)) if turn & 2 else given
        got = dispatch("matmul", x, given, transpose_y=flag, **TILED)
        assert_close(got, (x.astype("d") @ y).astype("f"))


def test_transposed_convolutions(dispatch, rng, monkeypatch):
    monkeypatch.setattr("opreg.backends.host.tiled.convolutions._MOST_PLACES", 4)
    for _ in range(40):
        (inputs, outputs), strides = rng.choice([1, 5, 24], 2).tolist(), pick(rng, 1, 3)
        kernel = np.multiply(strides, pick(rng, 1, 3))
        x, filter = (
            values(rng, "f", 2, inputs, *pick(rng, 6, 12)),
            values(rng, "f", inputs, outputs, *kernel),
        )
        pads, extra = (rng.integers(each).tolist() for each in (kernel, strides))
        bias, attrs = values(rng, "f", outputs), {"output_padding": extra, **TILED}
        got = dispatch("conv2d_transpose", x, opreg.constant(filter), bias, strides, pads, **attrs)
        want = torch.conv_transpose2d(*wide(x, filter, bias), strides, pads, extra)
        assert_close(got, want.float())


@pytest.mark.parametrize(("channels", "size"), [(40, 18), (32, 30)])
def test_winograd(dispatch, channels, size, rng):
    x, filter = values(rng, "f", 8, channels, size, size), values(rng, "f", 64, channels, 3, 3) / 8
    choice = {"backend": "onednn", "kernel": "minimal_filtering"}
    got = dispatch("conv2d", x, opreg.constant(filter), paddings=1, **choice)
    assert_close(got, functional.conv2d(*wide(x, filter), padding=1).float())


def test_pools_over_windows(dispatch, rng):
    for turn in range(40):
        x = values(rng, "f", 2, int(rng.choice([3, 32, 70])), *pick(rng, 4, 12))
        x[rng.random(x.shape) < 0.2 * (turn % 4 == 0)] = np.nan
        kernel = pick(rng, 1, 4)
        window = kernel, pick(rng, 1, 3), [int(rng.integers(kernel[at // 2])) for at in range(4)]
        attrs = {"pooling_type": ("max", "avg")[turn % 2], "exclusive": rng.random() < 0.5}
        want = dispatch("pool2d", x, *window, **attrs, backend="reference")
        assert_close(dispatch("pool2d", x, *window, **attrs, **TILED), want)


@pytest.mark.parametrize(("op", "gates"), [("lstm", 4), ("gru", 3)])
def test_recurrent_layers(op, gates, dispatch, rng):
    for direction in ("forward", "reverse", "bidirectional") * 6:
        steps, batch, width, size = *pick(rng, 1, 6), *pick(rng, 1, 40)
        ways, flags = 1 + (direction == "bidirectional"), {"linear_before_reset": True}
        x = values(rng, "f", steps, batch, width)
        weights = [values(rng, "f", ways, gates * size, depth) / 4 for depth in (width, size)]
        optional = [values(rng, "f", ways, 2 * gates * size), rng.integers(0, steps + 1, batch)]
        optional += [*values(rng, "f", gates - 2, ways, batch, size)]
        inputs = x, *weights, *(each if rng.random() < 0.7 else None for each in optional)
        attrs = {"direction": direction} | (flags if op == "gru" else {})
        want = dispatch(op, *inputs, **attrs, backend="reference")
        for ours, theirs in zip(dispatch(op, *inputs, **attrs, **TILED), want, strict=True):
            assert_close(ours, theirs)
    with pytest.raises(opreg.InvalidArgumentError, match="lengths"):
        dispatch(op, *inputs[:4], np.full(batch, steps + 1), **attrs, **TILED)


@pytest.mark.parametrize(
    "shape", [(2, 20, 3, 9), (20, 1, 1), (2, 1, 3, 9), (), (2, 20, 1, 1), (1, 20, 3, 1)]
)
@pytest.mark.parametrize("groups", [1, 20])
def test_operands_of_an_epilogue(shape, groups, rng):
    x, filter = values(rng, "f", 2, 20, 3, 9), values(rng, "f", 20, 20 // groups, 1, 1)
    scale, shift = values(rng, "f", *shape), values(rng, "f", 2, 20, 3, 9)
    epilogue = Expr.apply(ops.add, Expr.apply(ops.multiply, Expr.apply(ops.gelu, X), Y), Z)
    inputs = x, opreg.constant(filter), None, [scale, shift]
    got = ops.conv2d_with_epilogue(*inputs, groups=groups, epilogue=epilogue, **TILED)
    x, filter, scale, shift = wide(x, filter, scale, shift)
    want = functional.gelu(functional.conv2d(x, filter, groups=groups)) * scale + shift
    assert_close(got, want.float())


@pytest.mark.parametrize("shape", [(2, 5, 1, 1), (3, 40, 7, 41), (1, 2, 1024, 1024)])
def test_the_mean_of_whole_images(shape, rng):
    x = values(rng, "f", *shape) + 100
    got = ops.pool2d(x, 1, global_pooling=True, pooling_type="avg", **TILED)
    assert_close(got, x.mean((2, 3), "d", keepdims=True).astype("f"))


def test_a_nan_stays_in_its_window_and_passes_relu():
    x = np.ones((1, 32, 9, 20), "f")
    x[0, 3, 4, 10] = np.nan
    for filter, groups in ((np.ones((5, 32, 2, 2), "f"), 1), (np.ones((32, 1, 2, 2), "f"), 32)):
        attrs = {"paddings": 1, "groups": groups, "activation": "relu"}
        got = ops.fused_conv2d(x, opreg.constant(filter), **attrs, **TILED)
        assert_close(got, functional.conv2d(*wide(x, filter), padding=1, groups=groups).float())


def test_new_sizes_pack_nothing_and_create_no_primitive(monkeypatch, rng):
    shapes = (48, 40), (32, 32, 1, 1), (32, 1, 5, 5)
    shapes += (8, 3, 3, 3), (32, 8, 2, 2)
    weight, pointwise, depthwise, stem, spreading = (
        opreg.constant(values(rng, "f", *shape)) for shape in shapes
    )

    first, *others = (
        opreg.tensor(values(rng, "f", 1, 32, 6, size), layout="NHWC") for size in range(1, 40)
    )

    def run(images):
        ops.linear(values(rng, "f", images.shape[3], 48), weight)
        ops.conv2d(ops.conv2d(images, pointwise), depthwise, paddings=2, groups=32)
        ops.conv2d(values(rng, "f", 1, 3, 5, images.shape[3]), stem, paddings=1)
        ops.conv2d_transpose(ops.pool2d(images, 3, 2, 1), spreading, strides=2)
        rows = values(rng, "f", 2, images.shape[3], 8)
        ops.softmax(ops.matmul(rows, rows, transpose_y=True))

    with opreg.options(backends={"onednn": {"options": {"layout": "NHWC"}}}), opreg.use("onednn"):
        run(first)
        monkeypatch.delattr(type(dnnl), "create")
        with opreg.trace() as trace:
            for images in others:
                run(images)
    assert not trace.transforms


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
@pytest.mark.parametrize("transpose_y", [False, True])
def test_a_transposed_view_is_read_where_it_lies(rows, batch, transpose_y, rng):
    x = values(rng, "f", *batch, rows, 24)
    y = swapped(opreg.tensor(values(rng, "f", *batch, *((24, 17) if transpose_y else (17, 24)))))
    with opreg.trace() as trace:
        got = ops.matmul(x, y, transpose_y=transpose_y, backend="onednn")
    assert not trace.transforms
    assert_close(got, x @ (y.numpy().mT if transpose_y else y.numpy()))


@pytest.mark.parametrize("op", ["linear_with_epilogue", "conv2d_with_epilogue"])
def test_a_thorough_check_of_an_op_with_an_optional_list(op):
    assert check_kernel(op, "onednn", "tiled") > 50
