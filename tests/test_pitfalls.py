"""The ways in which kernel libraries are known to fail their users, on every host backend."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from processes import run_python

import opreg
from opreg import ops
from opreg.ops.sampling import values
from opreg.testing import assert_close


@pytest.fixture(params=["cpu", "onednn", "onednn nChw16c"])
def backend(request):
    name, _, layout = request.param.partition(" ")
    if name not in {kernel.backend for kernel in opreg.kernels("relu")}:
        pytest.skip(f"{name} is unavailable")
    blocked = {"onednn": {"options": {"layout": layout or "auto"}}}
    with opreg.use(name), opreg.options(fallback="allow", backends=blocked):
        yield name


def test_padding_wider_than_the_kernel(backend, rng):
    x, filter = values(rng, "f", 5, 2, 11, 14), values(rng, "f", 3, 2, 3, 3)
    y = ops.conv2d(x, filter, paddings=4)
    back = ops.conv2d_transpose(y, filter, paddings=4)
    assert (y.shape, back.shape) == ((5, 3, 17, 20), (5, 2, 11, 14))
    weight = torch.tensor(filter)
    want = torch.conv2d(torch.tensor(x), weight, padding=4)
    assert_close(y, want)
    assert_close(back, torch.conv_transpose2d(want, weight, padding=4))


def test_transposed_with_stride_padding_and_dilation(backend):
    x, want = np.zeros((1, 1, 3, 3), "f"), np.zeros((1, 1, 5, 5), "f")
    x[0, 0, 1, 1] = 1
    want[..., ::2, ::2] = filter = np.arange(1, 10, dtype="f").reshape(1, 1, 3, 3)
    assert_close(ops.conv2d_transpose(x, filter, strides=2, paddings=2, dilations=2), want)


@pytest.mark.parametrize(
    "attrs",
    [{"strides": 0}, {"dilations": 9, "paddings": 0}, {"paddings": 2**63 - 1}, {"paddings": 2**30}],
)
def test_attributes_that_would_kill_the_process(backend, attrs):
    x = np.ones((1, 2, 4, 4), "f")
    for op, second in (("conv2d", np.ones((2, 2, 3, 3), "f")), ("unfold", 3)):
        with pytest.raises(ValueError, match=rf"\[{op}\] expected"):
            opreg.dispatch(op, x, second, **attrs)


def test_huge_but_valid_attributes(backend):
    far = {"strides": 2**31 - 1, "paddings": 2**31 - 1}
    out = ops.conv2d(np.ones((1, 1, 2, 2), "f"), np.ones((1, 1, 1, 1), "f"), **far)
    assert out.numpy()[0, 0].tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("layout", ["PLAIN", "NHWC", "nChw16c"])
def test_an_empty_batch(backend, layout):
    x, filter = (
        opreg.tensor(np.ones((0, 16, 8, 8), "f"), layout=layout),
        np.ones((16, 16, 3, 3), "f"),
    )
    results = {
        (0, 16, 6, 6): [ops.conv2d(x, filter), ops.pool2d(x, 3), *ops.max_pool2d_v2(x, 3)],
        (0, 16, 10, 10): [ops.conv2d_transpose(x, filter), ops.bilinear_interp(x, 10)],
        (0, 16, 8, 8): [x + x, ops.gelu(x), ops.softmax(x), ops.concat([x, x]), *ops.top_pool(x)],
        (0, 144, 36): [ops.unfold(x, 3)],
    }
    for shape, outputs in results.items():
        assert {output.numpy().shape for output in outputs} == {shape}


def test_a_column_buffer_past_32_bits(backend):
    size, taps = 780, 64
    count = size - taps + 1
    assert count**2 * taps**2 * 2 > 2**31
    ramp = np.arange(size, dtype="f") % 7
    out = ops.conv2d(np.broadcast_to(ramp, (1, 2, size, size)), np.ones((1, 2, taps, taps), "f"))
    row = 2 * taps * np.convolve(ramp, np.ones(taps, "f"), "valid")
    np.testing.assert_array_equal(out.numpy()[0, 0], np.broadcast_to(row, (count, count)))


def test_a_window_of_only_minus_infinity(backend):
    out, index = ops.max_pool2d_v2(np.full((1, 1, 2, 2), -np.inf, "f"), 2, paddings=1)
    assert (out.numpy() == -np.inf).all()
    assert index.numpy().ravel().tolist() == [0, 0, 1, 0, 0, 1, 2, 2, 3]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_long_sums_run_in_float32(backend, dtype, rng):
    chances = ops.softmax((rng.standard_normal(100_000) - 300).astype(dtype)).numpy()
    assert chances.astype("d").sum() == pytest.approx(1, 1e-2)
    ones = np.ones((1, 1, 64, 128), dtype)
    assert float(ops.conv2d(ones, ones)) == float(ops.matmul(ones.ravel(), ones.ravel())) == 8192
    assert float(ops.pool2d(ones, 1, pooling_type="avg", global_pooling=True)) == 1


@pytest.mark.parametrize("op", ["fused_conv2d", "conv2d_transpose", "linear"])
def test_weights_that_change_in_place(backend, op):
    x, bias = np.ones((1, 8, 1, 1) if op != "linear" else 8, "f"), np.zeros(8, "f")
    weights = np.ones((8, 8, 1, 1) if op != "linear" else (8, 8), "f")
    for value in (1, 2, 3):
        weights[:], bias[:] = value, value
        assert (opreg.dispatch(op, x, weights, bias).numpy() == 9 * value).all()


def odd_arrays(x):
    unaligned = np.frombuffer(bytes(1) + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    read_only = x.copy()
    read_only.setflags(write=False)
    yield from (unaligned, read_only, x.astype(">f4"), np.asfortranarray(x))
    yield np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    yield x[:, ::-1, :, ::-1]
    yield np.broadcast_to(x[:1, :, :1], x.shape)
    yield torch.tensor(x).permute(0, 1, 3, 2)


def test_odd_arrays(backend, rng):
    for odd in odd_arrays(values(rng, "f", 3, 3, 3, 3)):
        usual = np.array(np.asarray(odd), "f", order="C")
        for call in (ops.conv2d, ops.add, ops.matmul, lambda x, _: ops.max_pool2d_v2(x, 2)[0]):
            assert_close(call(odd, odd), call(usual, usual))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_a_forked_child(backend, rng):
    x, filter = values(rng, "f", 2, 16, 48, 48), opreg.constant(values(rng, "f", 16, 16, 3, 3))

    def work(_=None):
        y = ops.conv2d(x, filter, backend=backend).to(layout="PLAIN")
        return ops.top_pool(ops.pool2d(y, 2, backend=backend), backend="cpu")[0].numpy()

    want = work()
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(work, range(24)):
            assert_close(got, want)
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_close(work(), want))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("name", ["cpu", "auto"])
def test_memory_levels_off_over_5000_image_sizes(name):
    code = f"""
        import resource, numpy as np, opreg
        filter = opreg.constant(np.ones((8, 8, 3, 3), "f"))
        for done, size in enumerate(np.random.default_rng(0).permutation(5000), 1):
            x = np.ones((1, 8, 3 + size // 70, 3 + size % 70), "f")
            opreg.dispatch("conv2d", x, filter, backend={name!r})
            if done in (2500, 5000):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    halfway, at_last = map(int, run_python(code).split())
    assert at_last < 1.05 * halfway


def test_a_missing_gpu_is_an_error_that_says_what_is_missing():
    code = """
        import opreg
        try:
            opreg.dispatch("relu", [1.0], backend="cuda")
        except opreg.BackendUnavailableError as error:
            print(error)
    """
    message = run_python(code, CUDA_VISIBLE_DEVICES="", NUMBA_ENABLE_CUDASIM="0")
    assert any(cause in message for cause in ("driver", "install", "GPU"))
