"""Right kernels that round otherwise than the reference, or take few calls."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.checking.entries import Entries, dense, exact, untransposed, whole_tiles

KERNELS = Entries()
kernel = KERNELS.add


def winograd_matrices(points):
    """Of F(m, 3), which evaluates polynomials at `points` and at infinity."""
    size = len(points) + 1

    def evaluation(terms):
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    matrices = evaluation(size - 2).T, evaluation(3), np.linalg.inv(evaluation(size)).T
    return [matrix.astype("f") for matrix in matrices]


def winograd(input, filter, points):
    a, g, b = winograd_matrices(points)
    (tile, size), (height, width) = a.shape, np.subtract(input.shape[2:], 2)
    padded = np.pad(input, [(0, 0), (0, 0), (0, -height % tile), (0, -width % tile)])
    tiles = sliding_window_view(padded, (size, size), (2, 3))[:, :, ::tile, ::tile]
    products = np.einsum("nchwij,ocij->nohwij", b @ tiles @ b.T, g @ filter @ g.T)
    out = (a @ products @ a.T).transpose(0, 1, 2, 4, 3, 5)
    return out.reshape(*out.shape[:2], out.shape[2] * tile, -1)[..., :height, :width].copy()


@kernel("conv2d", supports=dense(3))
def winograd_4x4(ctx, input, filter, **attrs):
    return winograd(input, filter, [0, 1, -1, 2, -2])


@kernel("conv2d", supports=dense(5, 16))
def narrow_in_float32(ctx, input, filter, **attrs):
    return np.einsum("nchwij,ocij->nohw", sliding_window_view(input, (5, 5), (2, 3)), filter).copy()


@kernel("matmul", supports=untransposed)
def sums_one_by_one(ctx, x, y, **attrs):
    out = np.zeros(ctx.outputs[0].shape, x.dtype)
    for column, row in zip(x.T[::-1], y[::-1], strict=True):
        out += column[:, None] * row
    return out


@kernel("matmul", supports=whole_tiles)
def whole_tiles_only(ctx, x, y, **attrs):
    return x @ y


@kernel("linear", dtypes=["float16"])
def halves_summed_in_float32(ctx, x, weight, bias):
    return (x.astype("f") @ weight.astype("f") + (0 if bias is None else bias)).astype(x.dtype)


@kernel("linear", supports=lambda ctx, x, w, b: None if w.constant else "packs a constant")
def constants_only(ctx, x, weight, bias):
    return x @ ctx.derived("weight", np.asfortranarray) + (0 if bias is None else bias)


@kernel("softmax")
def a_running_sum(ctx, x, *, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers * (1 / powers.cumsum(axis).take([-1], axis))


@kernel("batch_norm")
def folded_statistics(ctx, x, mean, variance, scale, bias, *, epsilon):
    factor = (1 if scale is None else scale) / np.sqrt(variance + epsilon)
    shift = (0 if bias is None else bias) - mean * factor
    return np.moveaxis(np.moveaxis(x, 1, -1) * factor + shift, -1, 1).copy()


@kernel("sigmoid", layout="ELEMENTWISE")
def sigmoid_by_tanh(ctx, x):
    return 0.5 + 0.5 * np.tanh(x / 2)


@kernel("multiply", dtypes=["int32", "float16"])
def numpys_own(ctx, x, y):
    return np.multiply(x, y, out=ctx.output())


@kernel("max_pool2d_v2")
def the_reference_itself(ctx, x, **attrs):
    return exact("max_pool2d_v2", x, **attrs)


@kernel("my::standardize")
def two_pass_variance(ctx, x, *, epsilon):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + epsilon)


@kernel("my::total")
def a_long_float32_sum(ctx, x, *, axis, mode):
    return np.asarray(x.cumsum(axis).take(-1, axis) / (x.shape[axis] if mode == "mean" else 1))


@kernel("my::bucket")
def relies_on_sorted_edges(ctx, edges, x):
    return np.searchsorted(edges, x)


@kernel("my::lookup")
def relies_on_valid_indices(ctx, table, ids):
    return table.take(ids, 0, mode="clip")
