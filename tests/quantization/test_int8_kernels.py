"""The host's kernels for quantised layers, against torch and NumPy in wider types."""

import gc
from functools import _lru_cache_wrapper

import numpy as np
import pytest
import torch

import opreg
from opreg import ops
from opreg.backends.host.quantized import direct, packing, winograd
from opreg.codegen import Code, dots, machine, parameters_of
from opreg.op import Expr, lower
from opreg.ops.quantization import integers
from opreg.ops.sampling import pick
from opreg.ops.weight_only import packed_nibbles
from opreg.testing import assert_close, check_kernel

Method = packing.Method


def forget_code():
    for each in gc.get_objects():
        if type(each) is _lru_cache_wrapper and ".quantized." in each.__module__:
            each.cache_clear()


@pytest.fixture(
    scope="class", params=["PAIRS", "CROSSED", "HALVED", "SPLIT", "BYTES", "BYTES in 16 lanes"]
)
def dispatch(request):
    """Each way to multiply. What this CPU has no instruction for, it does in several."""
    registry, (name, *is_wide) = opreg.Registry(), request.param.split()
    with pytest.MonkeyPatch.context() as patch, registry.options(fallback="error"):
        for module in (direct, winograd):
            patch.setattr(module, "has_byte_dots", lambda: name == "BYTES")
        patch.setattr(direct, "has_saturating_dots", lambda: name in ("HALVED", "SPLIT"))
        patch.setattr(packing, "_MOST_HALVED", 1 if name == "HALVED" else -1)
        patch.setattr(
            Method, "in_int16", lambda *_: Method.CROSSED if name == "CROSSED" else Method.PAIRS
        )
        if is_wide:
            patch.setattr(machine, "has", lambda x, has=machine.has: x == "avx512f" or has(x))
            forget_code()
        yield lambda op, *inputs, **attrs: registry.dispatch(op, *inputs, **attrs, backend="cpu")
    if is_wide:
        forget_code()


def convolved(x, filter, x_zero=0, filter_zero=0, paddings=(0,) * 4, **attrs):
    x = torch.tensor(x.astype(float) - x_zero)
    filter = torch.tensor(filter.astype(float) - np.reshape(filter_zero, (-1, 1, 1, 1)))
    padded = torch.nn.functional.pad(x, (*paddings[2:], *paddings[:2]))
    steps = attrs.get("strides", 1), 0, attrs.get("dilations", 1), attrs.get("groups", 1)
    return torch.conv2d(padded, filter, None, *steps).numpy().astype(np.int32)


@pytest.mark.parametrize("op", ["conv2d_int8", "linear_int8", "avg_pool2d_int8", "pool"])
def test_onednn_has_them_too(op):
    assert check_kernel(op, "onednn", effort="quick")


class TestEachMethod:
    @pytest.mark.parametrize("dtype", [np.int8, np.uint8])
    def test_convolutions_of_any_geometry(self, dispatch, rng, dtype):
        for _ in range(25):
            (groups,), (channels, filters), kernel = (
                pick(rng, 1, 3, 1),
                pick(rng, 1, 9),
                pick(rng, 1, 3),
            )
            x = integers(rng, dtype, *pick(rng, 1, 3, 1), groups * channels, *pick(rng, 5, 14))
            filter = integers(rng, np.int8, groups * (32 + filters % 7 + 1), channels, *kernel)
            attrs = {name: pick(rng, 1, 2) for name in ("strides", "dilations")}
            attrs |= {"paddings": pick(rng, 0, 3, 4), "groups": groups}
            inputs = x, filter, integers(rng, dtype)
            got = dispatch("conv2d_integer", x, opreg.constant(filter), inputs[2], **attrs)
            np.testing.assert_array_equal(got, convolved(*inputs, **attrs))

    @pytest.mark.parametrize("stored", [np.int8, np.uint8])
    def test_weights_with_zero_points(self, dispatch, rng, stored):
        for channels, groups in ((3, 1), (4, 1), (1, 19)):
            x = integers(rng, np.uint8, 2, channels * groups, 7, 21)
            filter = integers(rng, stored, 19, channels, 3, 3)
            inputs = x, filter, np.uint8(201), integers(rng, stored, 19)
            attrs = {"paddings": (1, 0, 2, 1), "groups": groups}
            got = dispatch("conv2d_integer", *inputs, **attrs)
            np.testing.assert_array_equal(got, convolved(*inputs, **attrs))

    @pytest.mark.parametrize("dtype", [np.int8, np.uint8])
    def test_depthwise_patches_meet(self, dispatch, rng, dtype):
        for channels, kernel, stride, dilation in (
            *((8, 3, 1, 1), (70, 3, 2, 1), (35, 5, 1, 2), (130, 3, 3, 1)),
            *((33, 3, 1, 17), (17, 7, 2, 1), (16, 2, 1, 200)),
        ):
            x = integers(rng, dtype, 2, channels, *pick(rng, 20, 45))
            filter = integers(rng, np.int8, channels, 1, kernel, kernel)
            attrs = {"strides": stride, "dilations": dilation, "groups": channels}
            attrs["paddings"] = tuple(dilation * (kernel // 2) + n for n in pick(rng, 0, 3, 4))
            inputs = x, filter, integers(rng, dtype)
            got = dispatch("conv2d_integer", *inputs, **attrs)
            np.testing.assert_array_equal(got, convolved(*inputs, **attrs))

    @pytest.mark.parametrize("dtype", [np.int8, np.uint8])
    def test_matrices_of_any_depth_and_width(self, dispatch, rng, dtype):
        for shape in ((200, 7, 24), (97, 130, 136), (191, 512, 8), (5, 513, 24), (1, 511, 88)):
            x, weight = integers(rng, dtype, *shape[:2]), integers(rng, np.int8, *shape[1:])
            got = dispatch(
                "matmul_integer", x, opreg.constant(weight), zero := integers(rng, dtype)
            )
            np.testing.assert_array_equal(got, (x.astype(int) - zero) @ weight.astype(int))

    def test_strided_pointwise_convolutions(self, dispatch, rng):
        for dtype, channels, strides in ((np.uint8, 7, (2, 1)), (np.int8, 130, (2, 3))):
            x, filter = (
                integers(rng, dtype, 2, channels, 19, 22),
                integers(rng, np.int8, 136, channels, 1, 1),
            )
            zero = integers(rng, dtype)
            got = dispatch("conv2d_integer", x, opreg.constant(filter), zero, strides=strides)
            np.testing.assert_array_equal(got, convolved(x, filter, zero, strides=strides))

    @pytest.mark.parametrize("share", [0.002, 1])
    def test_inputs_with_no_zero_point(self, dispatch, rng, share):
        """As after a ReLU, but for a share of large ones, on which extreme weights saturate."""
        for channels, kernel, stride, groups in (
            *((2, 1, 1, 1), (70, 1, 1, 1), (66, 1, 2, 1), (514, 1, 1, 1)),
            *((6, 3, 1, 1), (38, 3, 2, 1), (10, 2, 1, 3), (7, 3, 1, 1)),
        ):
            shape = 2, channels * groups, *pick(rng, 5, 12)
            x = integers(rng, np.uint8, *shape) >> 1
            x[np.repeat(rng.random(shape) < share, 2, 1)[:, : shape[1]]] = 255
            x[:, ::5] = integers(rng, np.uint8, *x[:, ::5].shape) >> (share < 1)
            filter = rng.choice(np.int8([-128, 127, 3]), (groups * 24, channels, kernel, kernel))
            attrs = {"strides": stride, "groups": groups, "paddings": (kernel // 2,) * 4}
            got = dispatch("conv2d_integer", x, opreg.constant(filter), **attrs)
            np.testing.assert_array_equal(got, convolved(x, filter, **attrs))

    def test_no_sum_saturates(self, dispatch):
        """Any number of rows, with the largest products, and sums that only just fit."""
        depth = 2**31 // (255 * 128)
        weight = opreg.constant(np.tile(np.int8([-128, 127, 1]), (depth, 11)))
        for rows in (*range(1, 8), 97):
            for value, zero_point in ((255, 0), (0, 255)):
                x = np.full((rows, depth), value, np.uint8)
                got = dispatch("matmul_integer", x, weight, np.uint8(zero_point)).numpy()
                assert (got == depth * (value - zero_point) * weight.numpy()[0].astype(int)).all()

    def test_winograd_is_exact(self, dispatch, rng, monkeypatch):
        monkeypatch.setattr(winograd, "_PART_BYTES", 1)
        most = winograd._CHANNELS[-1] // 32 * 32
        stripes = np.resize(np.uint8([255, 0]), (1, most, 13, 13))
        for x, filter in (
            (integers(rng, np.uint8, 3, 32, 19, 14), integers(rng, np.int8, 64, 32, 3, 3)),
            (integers(rng, np.uint8, 2, 32, 40, 37), integers(rng, np.int8, 32, 32, 3, 3)),
            (np.full_like(stripes, 255), np.full((32, most, 3, 3), -128, np.int8)),
            (stripes, rng.choice(np.int8([-128, 127]), (32, most, 3, 3))),
        ):
            for paddings in ((1, 1, 1, 1), (0, 2, 1, 0)):
                got = dispatch(
                    "conv2d_integer", x, opreg.constant(filter), np.uint8(0), paddings=paddings
                )
                np.testing.assert_array_equal(got, convolved(x, filter, paddings=paddings))


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -3), ("uint8", 133)])
def test_a_round_trip_inside_an_epilogue_rounds_and_saturates(dtype, zero_point):
    bias = np.float32([*np.arange(-300, 300) / 4, 3e38, -3e38, np.inf, -np.inf, np.nan])
    zeros, form = np.zeros((1, len(bias)), np.int8), {"scale": 0.5, "zero_point": zero_point}

    def trip(apply, x):
        back = apply(
            ops.dequantize_per_tensor,
            apply(ops.quantize_per_tensor, x, dtype=dtype, **form),
            **form,
        )
        return apply(ops.quantize_per_tensor, back, scale=0.75, zero_point=120, dtype="uint8")

    epilogue = trip(Expr.apply, Expr.input(0))
    got = ops.linear_int8(zeros[0, :1], zeros, np.float32(1), bias=bias, epilogue=epilogue)
    want = trip(lambda op, x, **attrs: op(x, backend="reference", **attrs), bias)
    np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -3), ("uint8", 7)])
def test_requantising_rounds_to_even_and_saturates(dtype, zero_point):
    bias = np.float32([*np.arange(-300, 300) / 4, 1e7, -1e7, 3e38, -3e38, np.inf, -np.inf, np.nan])
    zeros, limits = np.zeros((1, len(bias)), np.int8), np.iinfo(dtype)
    epilogue = Expr.apply(
        ops.quantize_per_tensor, Expr.input(0), scale=0.5, zero_point=zero_point, dtype=dtype
    )
    got = ops.linear_int8(zeros[0, :1], zeros, np.float32(1), bias=bias, epilogue=epilogue)
    steps = np.rint(np.nan_to_num(bias.astype(float) * 2, nan=-1e9)) + zero_point
    want = steps.clip(limits.min, limits.max).astype(dtype)
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(ops.quantize_per_tensor(bias, 0.5, zero_point, dtype), want)


@pytest.mark.parametrize(
    "host", [("alderlake", "+avx,+avx2,+avxvnni"), ("cascadelake", "+avx512f,+avx512vnni")]
)
def test_vnni_compiles_to_its_instruction(monkeypatch, host):
    if not machine.has("sse2"):
        pytest.skip("LLVM knows only this CPU's family")
    texts, llvm = [], machine._llvm()
    monkeypatch.setattr(machine, "host", lambda: host)
    monkeypatch.setattr(
        "opreg.codegen.function.load", lambda text, _: texts.append(text) or (lambda *_: None)
    )
    forget_code()
    try:
        assert dots.has_byte_dots()
        opreg.Registry().dispatch("matmul_integer", np.uint8([[1] * 4]), np.int8([[1]] * 4))
    finally:
        forget_code()
    target = llvm.Target.from_default_triple().create_target_machine(*host)
    assert "vpdpbusd" in target.emit_assembly(llvm.parse_assembly(texts[-1]))


@pytest.mark.parametrize(("bits", "block_size"), [(8, 0), (4, 32), (4, 0), (8, 5)])
def test_weight_only_for_any_number_of_rows(rng, bits, block_size):
    codes = integers(rng, np.int8, 601, 40) >> 8 - bits
    scale = rng.uniform(0.5, 1, (-(-601 // block_size), 40) if block_size else 40) / 2**bits
    real = codes * (scale.repeat(block_size, 0)[:601] if block_size else scale)
    weight = opreg.constant(packed_nibbles(codes) if bits == 4 else codes)
    for rows in (*range(1, 8), 100):
        x, attrs = rng.standard_normal((rows, 601), np.float32), {"block_size": block_size}
        got = ops.linear_weight_only(x, weight, np.float32(scale), bits=bits, **attrs)
        assert_close(got, np.float32(x @ real))


@pytest.mark.parametrize("large", [0, 5, 500])
def test_weights_with_a_few_large_neighbours(rng, large):
    """Without VNNI, their number decides how the product is computed."""
    weight = rng.integers(-64, 65, (100, 2, 40), np.int8)
    weight[rng.integers(0, 100, large), :, rng.integers(0, 40, large)] = rng.choice(
        np.int8([[-128, -1], [127, 2], [127, 127], [-128, -128]]), large
    )
    x, weight = rng.choice(np.uint8([255, 255, 254, 0]), (9, 200)), weight.reshape(200, 40)
    got = ops.matmul_integer(x, opreg.constant(weight))
    np.testing.assert_array_equal(got, x.astype(int) @ weight)


def test_weights_are_packed_once_for_all_sizes(rng):
    weight = opreg.constant(integers(rng, np.int8, 64, 64))
    with opreg.trace() as trace:
        for rows in (1, 5, 200):
            ops.matmul_integer(integers(rng, np.uint8, rows, 64), weight)
    assert len(trace.transforms) == 1


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_costly_function_of_a_byte_is_looked_up(rng, dtype):
    x, other = np.arange(300).astype(dtype), rng.standard_normal(300, np.float32)
    real = Expr.apply(ops.dequantize_per_tensor, Expr.input(0), scale=0.03, zero_point=9)
    activated, want = Expr.apply(ops.tanh, real), np.tanh((x - 9.0) * 0.03)
    product = Expr.apply(ops.multiply, activated, Expr.input(1))
    steps = lower(product, (x.dtype, other.dtype)).steps
    assert len(parameters_of(Code(), steps).tables) == 1
    assert_close(ops.fused_elementwise([x, other], expression=product), np.float32(want * other))
    assert_close(
        ops.fused_elementwise([x[:1], other], expression=product), np.float32(want[0] * other)
    )
    both = Expr.apply(ops.add, Expr.apply(ops.multiply, real, Expr.input(1)), activated)
    want += (x - 9.0) * 0.03 * other
    assert_close(ops.fused_elementwise([x, other], expression=both), np.float32(want))
