"""Kernels with the mistakes that authors make. Each is named for its own."""

import time

import numpy as np

from benchmarks.checking.entries import Entries, dense, exact, untransposed, whole_tiles

KERNELS = Entries()
kernel = KERNELS.add

# Limits of tiles, blocks and counters


@kernel("relu")
def one_grid_of_65536(ctx, x):
    out = ctx.output()
    out.reshape(-1)[:65536] = np.maximum(x.reshape(-1)[:65536], 0)
    return out


@kernel("conv2d")
def at_most_64_channels(ctx, input, filter, **attrs):
    if attrs["groups"] == 1:
        input, filter = input[:, :64], filter[:, :64]
    return exact("conv2d", input, filter, **attrs)


@kernel("conv2d", supports=dense(5, 16))
def at_most_128_filters(ctx, input, filter, **attrs):
    return exact("conv2d", input, filter[np.arange(len(filter)) % 128], **attrs)


@kernel("conv2d")
def a_seam_at_row_32(ctx, input, filter, **attrs):
    out = exact("conv2d", input, filter, **attrs)
    out[:, :, 32::32] = 0
    return out


@kernel("matmul", supports=untransposed)
def keeps_the_last_depth_block(ctx, x, y, **attrs):
    start = max(len(y) - 1, 0) // 256 * 256
    return x[:, start:] @ y[start:]


@kernel("matmul", supports=whole_tiles)
def four_tiles_of_rows(ctx, x, y, **attrs):
    return x[np.arange(len(x)) % 128] @ y


@kernel("softmax")
def sums_4096_terms(ctx, x, *, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.take(range(min(x.shape[axis], 4096)), axis).sum(axis, keepdims=True)


@kernel("max_pool2d_v2")
def ten_bit_indices(ctx, x, **attrs):
    out, index = exact("max_pool2d_v2", x, **attrs)
    return out, index % 1024


@kernel("batch_norm")
def a_table_of_256_means(ctx, x, mean, *rest, epsilon):
    return exact("batch_norm", x, mean[np.arange(len(mean)) % 256], *rest, epsilon=epsilon)


@kernel("my::lookup")
def eight_bit_rows(ctx, table, ids):
    return table[ids.astype(np.uint8)]


@kernel("transpose")
def wrong_on_whole_tiles(ctx, x, *, perm):
    is_fast = x.ndim > 1 and x.shape[-1] % 16 == 0
    return x.reshape(ctx.outputs[0].shape) if is_fast else x.transpose(perm).copy()


@kernel("transpose")
def five_nested_loops(ctx, x, *, perm):
    return np.asarray(x.transpose(perm).copy() * (x.ndim <= 5))


# Ignored attributes and inputs


@kernel("fused_conv2d", supports=dense(3))
def no_bias(ctx, input, filter, bias, residual, **attrs):
    return exact("fused_conv2d", input, filter, None, residual, **attrs)


@kernel("fused_conv2d", supports=dense(1, 8))
def no_residual(ctx, input, filter, bias, residual, **attrs):
    return exact("fused_conv2d", input, filter, bias, **attrs)


@kernel("fused_conv2d", supports=dense(3))
def relu6_as_relu(ctx, *inputs, activation, **attrs):
    return exact("fused_conv2d", *inputs, activation=activation and activation.rstrip("6"), **attrs)


@kernel("conv2d")
def no_dilation_in_groups(ctx, input, filter, **attrs):
    return exact("conv2d", input, filter, **attrs) * (
        attrs["groups"] == 1 or attrs["dilations"] == (1, 1)
    )


@kernel("batch_norm")
def no_epsilon_with_bias(ctx, *inputs, epsilon):
    return exact("batch_norm", *inputs, epsilon=epsilon if inputs[-1] is None else 1e-5)


@kernel("my::total")
def no_axis(ctx, x, *, axis, mode):
    return np.asarray(x.mean(-1) if mode == "mean" else x.sum(-1))


@kernel("my::total")
def no_mode(ctx, x, *, axis, mode):
    return np.asarray(x.sum(axis))


@kernel("my::affine")
def needs_its_optional_input(ctx, x, w, b):
    return np.asarray(x @ w + b[0])


# State

_kept = {}


@kernel("relu")
def keeps_its_output(ctx, x):
    return np.maximum(x, 0, out=_kept.setdefault(("out", x.shape), np.empty_like(x)))


@kernel("linear", prepares=True)
def keeps_the_first_weight(ctx, *specs):
    packed = {}
    return lambda ctx, x, w, bias: exact("linear", x, packed.setdefault("w", w.copy()), bias)


@kernel("linear", prepares=True)
def keeps_the_first_constant(ctx, *specs):
    packed = {}

    def run(ctx, x, w, bias):
        return exact("linear", x, packed.setdefault(0, w) if specs[1].constant else w, bias)

    return run


@kernel("linear")
def knows_a_weight_by_identity(ctx, x, weight, bias):
    return exact("linear", x, _kept.setdefault(id(weight), (weight, weight.copy()))[1], bias)


@kernel("leaky_relu")
def keeps_a_slope_per_shape(ctx, x, *, negative_slope):
    return np.where(x < 0, x * _kept.setdefault(("slope", x.shape), negative_slope), x)


@kernel("tanh", prepares=True)
def shares_scratch_between_threads(ctx, spec):
    scratch = np.empty(spec.shape, spec.dtype)

    def run(ctx, x):
        scratch[...] = x
        time.sleep(1e-4)  # native work, during which other threads run
        return np.tanh(scratch, out=ctx.output())

    return run


@kernel("fused_conv2d", supports=dense(1))
def sums_into_the_residual(ctx, input, filter, bias, residual, **attrs):
    out = exact("fused_conv2d", input, filter, bias, residual, **attrs)
    if residual is not None and residual.flags.writeable:
        residual[...] = out
    return out


# Offsets and padding


@kernel("conv2d", supports=dense(7))
def always_the_first_image(ctx, input, filter, **attrs):
    return exact("conv2d", input[[0] * len(input)], filter, **attrs)


@kernel("pool2d")
def a_batch_of_four(ctx, x, **attrs):
    return exact("pool2d", x[np.arange(len(x)) % 4], **attrs)


@kernel("sigmoid", layout="nChw8c")
def dirty_channel_padding(ctx, x):
    return 1 / (1 + np.exp(-x))


# Precision and range


@kernel("matmul", dtypes=["float16"], supports=untransposed)
def sums_blocks_in_half(ctx, x, y, **attrs):
    out = np.zeros(ctx.outputs[0].shape, x.dtype)
    for at in range(0, len(y), 128):
        out += exact("matmul", x[:, at : at + 128], y[at : at + 128])
    return out


@kernel("matmul")
def multiplies_in_half(ctx, x, y, **attrs):
    return exact("matmul", x.astype("e").astype("f"), y.astype("e").astype("f"), **attrs)


@kernel("pool2d", dtypes=["float16"])
def overflows_a_half_sum(ctx, x, **attrs):
    area = np.prod(attrs["kernel_size"]) if attrs["pooling_type"] == "avg" else 1
    out = exact("pool2d", x, **attrs)
    return np.where(np.abs(out.astype("f")) * area > 65504, np.float16("inf"), out)


@kernel("my::softplus")
def overflows_exp(ctx, x):
    return np.log1p(np.exp(x))


@kernel("tanh")
def overflows_past_100(ctx, x):
    return (np.sinh(x.astype(float)) / np.cosh(x.astype(float))).astype(x.dtype)


@kernel("my::standardize")
def one_pass_variance(ctx, x, *, epsilon):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + epsilon)


@kernel("gelu")
def the_tanh_approximation(ctx, x):
    return x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))) / 2


@kernel("pool2d")
def starts_a_maximum_at_minus_1e9(ctx, x, **attrs):
    out = exact("pool2d", x, **attrs)
    return np.maximum(out, -1e9) if attrs["pooling_type"] == "max" else out


@kernel("add", dtypes=["int64"])
def integers_through_double(ctx, x, y):
    return np.asarray(x.astype(float) + y).astype(x.dtype)


@kernel("multiply", dtypes=["int32"])
def integers_through_float(ctx, x, y):
    return np.asarray(x.astype("f") * y.astype("f")).astype(x.dtype)


@kernel("my::argmax")
def the_last_of_equals(ctx, x):
    return np.asarray(x.shape[-1] - 1 - x[..., ::-1].argmax(-1))


@kernel("concat")
def sixteen_pointers(ctx, x, *, axis):
    return np.concatenate([part * (at < 16) for at, part in enumerate(x)], axis)
