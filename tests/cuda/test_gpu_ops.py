"""The kernels on a real GPU."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from golden_cases import check_golden, each_golden_case

import opreg
from opreg import ops
from opreg.dtypes import FLOATS
from opreg.ops.sampling import contested, pick, values
from opreg.testing import assert_close, check_kernel
from tests.cuda.cases import (
    DECOMPOSED,
    ELEMENTWISE,
    FAMILIES,
    ON_THE_HOST,
    Case,
    cases,
    check_layouts,
)

pytestmark = pytest.mark.usefixtures("device")

OPS = sorted(set(ops.__all__) - ON_THE_HOST - DECOMPOSED)
KEYS = [
    (op.name, dtype)
    for op in (getattr(ops, name).op for name in OPS)
    if op not in ELEMENTWISE or op.name in ("add", "where", "leaky_relu")
    for dtype in op.dtypes
]  # the other elementwise ops differ from these in their formulas alone


@pytest.mark.parametrize(("op", "dtype"), KEYS)
def test_samples_match_the_reference(op, dtype):
    assert check_kernel(op, "cuda", dtypes=[dtype], effort="quick")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_checker_passes_kernels_that_small_samples_seldom_reach(dtype, either_library, rng):
    x, photograph = values(rng, dtype, 3, 40, 19, 23), values(rng, dtype, 2, 3, 37, 41)
    calls = [("group_norm", "slabs", opreg.Sample(opreg.tensor(x, layout="NHWC"), groups=5))]
    wide = opreg.tensor(values(rng, dtype, 2, 64, 29, 31), layout="NHWC")
    calls.append(("group_norm", "slabs", opreg.Sample(wide, groups=16)))
    if dtype != "float32":
        strided = opreg.Sample(x, values(rng, dtype, 40, 8, 3, 3), strides=2, groups=5)
        calls.append(("conv2d", "banded", strided))
        depthwise = opreg.Sample(x, values(rng, dtype, 40, 1, 7, 7), paddings=3, groups=40)
        first = opreg.Sample(photograph, values(rng, dtype, 24, 3, 5, 5), strides=2)
        calls += [("conv2d", "banded", depthwise), ("conv2d", "first_layer", first)]
    for op, kernel, sample in calls:
        assert check_kernel(op, "cuda", kernel, samples=[sample])


@each_golden_case
def test_golden(case, either_library):
    check_golden(case, "cuda")


@pytest.mark.parametrize("scale", [1, 7, 16])
@pytest.mark.parametrize("family", FAMILIES)
def test_vector_paths_match_the_reference(family, scale):
    for case in cases(family, scale, seed=scale):
        case.check()


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "complex128"])
@pytest.mark.parametrize("shape", [(2, 17, 5, 7), (3, 64, 16, 24), (0, 16, 8, 8)])
def test_layouts(dtype, shape):
    check_layouts(dtype, shape)


@pytest.mark.parametrize("dtype", FLOATS)
def test_layers_of_a_real_size(dtype, either_library):
    rng = np.random.default_rng(0)
    x, residual = values(rng, dtype, 3, 64, 15, 14), values(rng, dtype, 3, 136, 15, 14)
    filter, bias = values(rng, dtype, 136, 64, 3, 3), values(rng, "float32", 136)
    for case in (
        Case("fused_conv2d", (x, filter, bias, residual), {"paddings": 1, "activation": "relu"}),
        Case("fused_conv2d", (x, filter, bias), {"strides": 2, "activation": "gelu"}),
        Case("conv2d_transpose", (residual, filter, x[0, :, 0, 0]), {"strides": 2}),
        Case("linear", (values(rng, dtype, 150, 520), values(rng, dtype, 520, 136), bias)),
        Case(
            "matmul",
            (values(rng, dtype, 2, 150, 72), values(rng, dtype, 2, 90, 72)),
            {"transpose_y": True},
        ),
    ):
        chosen = opreg.explain(case.op, *case.inputs, **case.attrs).kernel.name
        assert either_library or chosen not in ("cudnn", "cublas"), case
        case.check()
        if either_library:
            replace(case, kernel="cudnn" if "conv" in case.op else "cublas").check()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("seed", range(8))
def test_first_layers(seed, dtype):
    pytest.importorskip("cudnn")
    rng = np.random.default_rng(seed)
    (colours,), window = pick(rng, 1, 7, 1), pick(rng, 1, 7)
    x = values(rng, dtype, 2, colours, *pick(rng, 14, 40))
    x[0, 0, 5, 6] = np.inf  # it must not meet the zeros that pad a window
    inputs = [x, opreg.constant(values(rng, dtype, 64, colours, *window)), values(rng, "f", 64)]
    attrs = {"strides": pick(rng, 1, 3), "paddings": pick(rng, 0, 3, 4)}
    attrs |= {"dilations": (1 + seed % 2, 1), "activation": "relu" if seed % 3 else None}
    if seed % 4 == 0:
        out = opreg.dispatch("fused_conv2d", *inputs, **attrs, backend="reference")
        inputs.append(values(rng, dtype, *out.shape))
    if attrs["activation"]:
        x[0, 0, 5, 6] = 1
    for kernel in ("cudnn_first_layer", "implicit_gemm"):
        Case("fused_conv2d", tuple(inputs), attrs, kernel).check()


@pytest.mark.parametrize("seed", range(16))
def test_first_layers_of_our_own(seed):
    rng, dtype = np.random.default_rng(seed), ("float16", "bfloat16")[seed % 2]
    colours, outputs = (3, 1, 4, 3, 2)[seed % 5], 8 * int(rng.integers(1, 17))
    x = values(rng, dtype, 2, colours, *pick(rng, 14, 90))
    x[0, 0, 5, 6] = np.inf  # it must not meet the zeros that pad a window
    x = opreg.tensor(x, layout="NHWC" if seed % 3 else "NCHW")
    window = 2 + seed % 6, *pick(rng, 1, 7, 1)
    inputs = x, values(rng, dtype, outputs, colours, *window), values(rng, "f", outputs)
    attrs = {"strides": (1 + seed % 6 // 2, *pick(rng, 1, 4, 1)), "paddings": pick(rng, 0, 3, 4)}
    Case("fused_conv2d", inputs, attrs | {"dilations": pick(rng, 1, 2)}, "first_layer").check()


@pytest.mark.parametrize(
    "window",
    [
        *({"strides": strides, "paddings": 1} for strides in (8, 9, (1, 12), 16)),
        *({"paddings": (1, 1, size, size)} for size in (127, 130, 300)),
        *({"dilations": (1, size), "paddings": 1} for size in (63, 70, 130, 260)),
        *({"dilations": (1, size), "paddings": (1, size)} for size in (126, 130, 260)),
    ],
    ids=str,
)
@pytest.mark.parametrize("channels", [3, 64])
def test_windows_past_what_the_copy_engine_can_address(window, channels, rng):
    x, filter = values(rng, "e", 2, channels, 20, 600), values(rng, "e", 64, channels, 3, 3)
    bias = values(rng, "f", 64)
    Case("fused_conv2d", (x, filter, bias), {**window, "activation": "relu"}).check()
    Case("conv2d", (x, filter), window).check()


@pytest.mark.parametrize("option", ["deterministic", "exhaustive_search", "allow_tf32"])
def test_the_libraries_honour_options(option):
    pytest.importorskip("cudnn")
    rng = np.random.default_rng(0)
    x, filter = values(rng, "float32", 8, 28, 28, 64), values(rng, "float32", 64, 64, 3, 3)
    matrix = values(rng, "float32", 512, 512)
    for case in (
        Case("conv2d", (x, filter), {"data_format": "NHWC"}, "cudnn"),
        Case("matmul", (matrix, matrix), {}, "cublas"),
    ):
        with opreg.options(**{option: True}):
            (got,), (again,), (want,) = case.run(), case.run(), case.run("reference")
        error = np.abs(got.numpy() - want.numpy()).max() / np.abs(want.numpy()).max()
        assert 2e-5 < error < 2e-3 if option == "allow_tf32" else error < 1e-5
        assert option != "deterministic" or np.array_equal(got, again)


def test_an_old_gpu_is_declined_with_a_reason(device, monkeypatch):
    pytest.importorskip("cudnn")
    monkeypatch.setattr(device, "capability", (7, 5))
    x = np.ones((2, 2), opreg.bfloat16)
    reasons = {each.kernel.name: each.reason for each in opreg.explain("matmul", x, x).rejected}
    assert "needs compute capability 8.0" in reasons["cublas"]


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("size", "stride"), [(13, 1), (13, 4), (17, 2)])
def test_large_windows(size, stride, data_format):
    rng = np.random.default_rng(0)
    attrs = {
        "kernel_size": size,
        "strides": stride,
        "paddings": size // 2,
        "data_format": data_format,
    }
    x = contested(rng, "float16", 2, 24, 32, 32)
    Case("max_pool2d_v2", (x,), attrs).check()
    out, saved_idx = (each.numpy() for each in ops.max_pool2d_v2(x, **attrs))
    Case(
        "max_pool2d_v2_grad", (x, out, saved_idx, values(rng, "float16", *out.shape)), attrs
    ).check()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_softmax_is_summed_in_float32(axis):
    x = np.random.default_rng(0).standard_normal((100_000, 2)) - 300
    for dtype in ("float16", "float32"):
        Case("softmax", (np.moveaxis(x, 0, axis).astype(dtype, order="C"),), {"axis": axis}).check()


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("size", [(1024, 1024), (1, 2**21), (2**21, 1)])
def test_a_long_average_does_not_drift(size, data_format):
    x = np.full((1, 2, *size), 0.1, np.float32)
    x[0, 1, 0, 0] = np.inf
    x = x if data_format == "NCHW" else np.moveaxis(x, 1, -1).copy()
    got = ops.pool2d(x, 1, pooling_type="avg", global_pooling=True, data_format=data_format)
    np.testing.assert_allclose(got.numpy().ravel(), [0.1, np.inf], rtol=1e-6)


def test_a_bfloat16_softmax_is_rounded_once(torch):
    x = (3 * torch.randn(64, 1000, generator=torch.manual_seed(0))).bfloat16().cuda()
    got, want = torch.from_dlpack(ops.softmax(x)), x.double().softmax(-1).bfloat16()
    assert (got != want).float().mean() < 1e-3


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(6, 6), (6, 11), (3, 6), (11, 11), (2, 2)])
def test_resizing_spreads_nan_no_further_than_torch(torch, size, align_corners):
    x = torch.randn(1, 2, 6, 6, generator=torch.manual_seed(0))
    x[0, 0, 2, 3] = x[0, 1, 5, 5] = np.nan
    want = torch.nn.functional.interpolate(x, size, mode="bilinear", align_corners=align_corners)
    assert_close(ops.bilinear_interp(x.numpy(), size, align_corners), want)


@pytest.mark.parametrize("index", [-1, -(2**31), 10**6, 2**31 - 1])
def test_an_index_out_of_range_is_dropped(index):
    x, indices = np.ones((1, 2, 8, 8), np.float32), np.full((1, 2, 8, 8), index, np.int32)
    grads = [op(x, indices, x) for op in (ops.top_pool_grad, ops.right_pool_grad)]
    grads += [
        ops.max_pool2d_v2_grad(x, x, indices, x, 3, 1, 1, kernel=k) for k in ("tiled", "general")
    ]
    assert not any(grad.numpy().any() for grad in grads)


def test_more_than_2_to_the_31_elements(torch):
    x = torch.randn(33, 64, 1024, 1024, dtype=torch.float16, device="cuda")
    assert x.numel() > 2**31
    functional = torch.nn.functional
    assert torch.equal(torch.from_dlpack(ops.relu(x)), x.relu())
    out, saved_idx = map(torch.from_dlpack, ops.max_pool2d_v2(x, 3, 2, 1))
    want, indices = functional.max_pool2d(x[-1:], 3, 2, 1, return_indices=True)
    assert torch.equal(out[-1:], want) and torch.equal(saved_idx[-1:], indices.int())
    col = torch.from_dlpack(ops.unfold(x[:4], 3, paddings=1))
    assert col.numel() > 2**31 and torch.equal(col[3:], functional.unfold(x[3:4], 3, padding=1))
    del col
    filter = torch.randn(8, 64, 3, 3, dtype=torch.float16, device="cuda")
    got = torch.from_dlpack(ops.conv2d(x, filter, strides=4))[-1:]
    assert_close(
        got.cpu(), functional.conv2d(x[-1:].double(), filter.double(), stride=4).half().cpu()
    )


def test_many_image_sizes_cost_a_handful_of_compiles(device, monkeypatch):
    from opreg.backends.cuda.runtime import compiler

    variants, prepare = set(), device.prepare_launch

    def counting(kernel, count, *arguments, **options):
        variants.add(compiler.variant((kernel, *arguments)))
        return prepare(kernel, count, *arguments, **options)

    monkeypatch.setattr(device, "prepare_launch", counting)
    for side in range(20, 220):
        ops.max_pool2d_v2(np.zeros((1, 3, side + 1, side), np.float32), 3, 2, 1)
    assert 1 <= len(variants) <= 4


@pytest.mark.parametrize("family", FAMILIES)
def test_memcheck_finds_nothing(family):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the PATH")
    script = f"""
from tests.cuda.cases import cases, check_layouts
for scale in (1, 7):
    for case in cases({family!r}, scale):
        case.check()
check_layouts("float16", (2, 17, 5, 7))
"""
    command = [sanitizer, "--error-exitcode=9", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[:4000]
    assert "ERROR SUMMARY: 0 errors" in done.stdout
