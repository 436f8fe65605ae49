"""Winograd's method against torch in float64, and when it is chosen."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from processes import run_python

import opreg
from opreg import ops
from opreg.ops.activation import activated
from opreg.ops.sampling import pick, values
from opreg.testing import assert_close, check_kernel

KERNEL = {"backend": "onednn", "kernel": "minimal_filtering"}


def winograd(when):
    return opreg.options(backends={"onednn": {"options": {"winograd": when}}})


def precise(*arrays):
    return [torch.tensor(np.asarray(array)).double() for array in arrays]


def layer(rng, batch=1, channels=64, size=56):
    x = values(rng, "f", batch, channels, size, size)
    return x, opreg.constant(values(rng, "f", channels, channels, 3, 3))


@pytest.mark.parametrize("op", ["conv2d", "fused_conv2d", "conv2d_transpose"])
def test_the_checker_reaches_it(op):
    assert check_kernel(op, effort="quick", **KERNEL) > 0


@pytest.mark.parametrize("seed", range(12))
def test_random_convolutions(layout, seed):
    rng = np.random.default_rng(seed)
    (inputs, outputs), pads = rng.choice([16, 32, 80], 2).tolist(), pick(rng, 0, 5, 4)
    x = values(rng, "f", *pick(rng, 1, 3, 1), inputs, *pick(rng, 3, 8 if seed % 2 else 30))
    filter, bias = values(rng, "f", outputs, inputs, 3, 3) / 8, values(rng, "f", outputs)
    image, *weights = precise(x, filter, bias)
    want = torch.conv2d(torch.nn.functional.pad(image, (*pads[2:], *pads[:2])), *weights).numpy()
    residual = values(rng, "f", *want.shape) if seed % 3 else None
    want = want if residual is None else want + residual
    activation = [None, "relu", "relu6", "swish"][seed % 4]
    with winograd("always"):
        got = ops.fused_conv2d(x, filter, bias, residual, 1, pads, activation=activation, **KERNEL)
    assert_close(got, activated(activation, want).astype("f"))


@pytest.mark.parametrize("seed", range(12))
def test_random_transposed_convolutions(layout, seed):
    rng = np.random.default_rng(seed)
    (inputs, outputs), strides = rng.choice([16, 48], 2).tolist(), pick(rng, 1, 3)
    x = values(rng, "f", *pick(rng, 1, 3, 1), inputs, *pick(rng, 10, 20))
    filter = values(rng, "f", inputs, outputs, *np.multiply(strides, 2 + seed % 2))
    bias, pads = values(rng, "f", outputs), pick(rng, 0, 5)
    extra = rng.integers(strides).tolist()
    with winograd("always"):
        got = ops.conv2d_transpose(x, filter, bias, strides, pads, output_padding=extra, **KERNEL)
    want = torch.conv_transpose2d(*precise(x, filter, bias), strides, pads, extra)
    assert_close(got, want.float())


@pytest.mark.parametrize(("batch", "channels", "size"), [(7, 64, 45), (1, 512, 7), (3, 256, 14)])
def test_many_tiles_and_many_channels(layout, batch, channels, size, rng):
    x, filter = layer(rng, batch, channels, size)
    x = np.abs(x) + 3  # as after a relu, so that the transforms cancel large terms
    with winograd("always"):
        got = ops.conv2d(x, filter, paddings=1, **KERNEL)
    assert_close(got, torch.conv2d(*precise(x, filter), padding=1).float())


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_what_is_not_finite_stays_in_its_windows(layout, value, rng):
    x, filter = layer(rng)
    x[0, 5, 13, 14] = value
    got = ops.conv2d(x, filter, paddings=1, **KERNEL).numpy()
    want = torch.conv2d(*precise(x, filter), padding=1).float().numpy()
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))
    got[..., 12:15, 13:16] = want[..., 12:15, 13:16] = 0
    assert_close(got, want)


def test_a_nan_stays_in_its_windows_of_a_transposed_convolution(rng):
    x, filter = values(rng, "f", 1, 16, 9, 9), values(rng, "f", 16, 16, 4, 4)
    x[0, 0, 4, 4] = np.nan
    with winograd("always"):
        got = ops.conv2d_transpose(x, filter, None, 2, 1, **KERNEL)
    assert_close(got, torch.conv_transpose2d(*precise(x, filter), None, 2, 1).float())


def test_it_is_chosen_where_it_pays_and_says_why_not_elsewhere(rng):
    def verdict(x, filter, **attrs):
        explanation = opreg.explain("conv2d", x, filter, paddings=1, backend="onednn", **attrs)
        if explanation.kernel.name == "minimal_filtering":
            return "chosen"
        return next(why for k, why in explanation.rejected if k.name == "minimal_filtering")

    x, filter = layer(rng)
    assert verdict(x, filter) == "chosen"
    assert "constant" in verdict(x, np.array(filter))
    assert "stride 1" in verdict(x, filter, strides=2)
    assert "dilations" in verdict(x, filter, dilations=2)
    assert "too little" in verdict(*layer(rng, size=6))
    assert "multiples" in verdict(*layer(rng, channels=60))
    assert "too large" in verdict(*layer(rng, 4, 640, 14))
    with winograd("never"):
        assert "never" in verdict(x, filter)


@pytest.mark.parametrize(
    "key", [{"layout": "NHWC", "priority": 1}, {"layout": "NHWC", "name": "convolution"}, {}]
)
def test_a_users_kernel_that_beats_the_direct_one_beats_it_too(key, registry, rng):
    @registry.register_kernel("conv2d", "onednn", dtypes=["float32"], **key)
    def winograd(ctx, input, filter, **attrs):
        raise NotImplementedError

    assert registry.explain("conv2d", *layer(rng), backend="onednn").kernel.function is winograd


def test_the_filter_is_transformed_once_for_all_batch_sizes(rng):
    x, filter = layer(rng, 3)
    with opreg.trace() as trace:
        for batch in (1, 1, 3):
            ops.conv2d(x[:batch], filter, paddings=1, **KERNEL)
    assert sum(step.argument == "filter" for step in trace.transforms) == 1


def test_threads_get_the_same_bits(rng):
    x, filter = layer(rng)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: ops.conv2d(x, filter, **KERNEL).numpy(), range(24)))
    assert all(np.array_equal(each, results[0]) for each in results)


@pytest.mark.parametrize("threads", ["1", "5"])
def test_any_number_of_threads_and_a_forked_child(threads):
    code = """
        import os, numpy as np, opreg
        x, filter = np.ones((1, 64, 40, 40), "f"), opreg.constant(np.ones((64, 64, 3, 3), "f"))
        def is_right():
            out = opreg.dispatch("conv2d", x, filter, backend="onednn", kernel="minimal_filtering")
            return np.allclose(out, 576, rtol=1e-5)
        first = is_right()
        if not os.fork():
            os._exit(is_right())
        print(first, os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(code, OMP_NUM_THREADS=threads).split() == ["True", "1"]
