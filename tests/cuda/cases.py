"""Calls that reach every kernel, in sizes that take the vector paths which odd samples miss."""

from dataclasses import dataclass, field
from functools import partial, reduce

import ml_dtypes
import numpy as np

import opreg
from opreg import ops
from opreg.dtypes import is_inexact
from opreg.layouts import PLAIN
from opreg.op import Expr
from opreg.ops.quantization import integers
from opreg.ops.sampling import channels_last, contested, values
from opreg.testing import assert_close

HALF, BFLOAT, SINGLE, DOUBLE = "float16", "bfloat16", "float32", "float64"
EXACT = {"cuda": {"options": {"round_attention": False}}}
ON_THE_HOST = {"nonzero", "non_max_suppression", "conv2d_xpu"}  # data decides the first two's sizes
DECOMPOSED = {"conv1d", "trilu", "squeeze_excite", "avg_pool2d_int8"}
X, Y, Z = map(Expr.input, range(3))
ELEMENTWISE = [op for n in ops.__all__ if (op := getattr(ops, n).op).formula and n != "cast"]


@dataclass
class Case:
    op: str
    inputs: tuple
    attrs: dict = field(default_factory=dict)
    kernel: str | None = None

    def __str__(self):
        return f"{self.op} {self.kernel or ''} {opreg.Sample(*self.inputs, **self.attrs)}"

    def run(self, backend="cuda"):
        choice = {"backend": backend, "kernel": self.kernel if backend == "cuda" else None}
        with opreg.options(fallback="error", backends=EXACT):
            result = opreg.dispatch(self.op, *self.inputs, **self.attrs, **choice)
        return result if isinstance(result, tuple) else (result,)

    def check(self):
        for got, want in zip(self.run(), self.run("reference"), strict=True):
            try:
                assert_close(got, want)
            except AssertionError as error:
                raise AssertionError(f"{self}: {error}") from None
            if self.op in ("max_pool2d_v2", "im2col", "unfold"):
                assert got.numpy().tobytes() == want.numpy().tobytes(), f"{self}: other bits"


def lying(x, *order):
    """A tensor whose axes lie in memory in this order, as after a `transpose` in a graph."""
    return opreg.tensor(x, layout=PLAIN.transposed(tuple(np.argsort(order).tolist())))


def pooling(rng, scale):
    window = {"kernel_size": 3, "strides": 2, "paddings": 1}
    last = {**window, "data_format": "NHWC"}
    x = contested(rng, HALF, scale, 2, 5 * scale, 16 * scale)
    x[0, 0, :2] = np.nan
    yield Case("max_pool2d_v2", (x,), window)
    yield Case("max_pool2d_v2", (contested(rng, SINGLE, scale, 5, 4 * scale, 8),), last)
    yield Case("pool2d", (values(rng, BFLOAT, scale, 3, 4 * scale, 8),), last)
    plane = contested(rng, SINGLE, 1, 2 * scale, 17, 16 * scale)
    yield Case("max_pool2d_v2", (plane,), {"kernel_size": 1, "global_pooling": True})
    yield Case("max_pool2d_v2", (x,), window, "general")
    average = {"kernel_size": (1, 1), "pooling_type": "avg", "adaptive": True}
    yield Case("pool2d", (values(rng, HALF, *plane.shape),), average, "general")
    yield Case("pool2d", (values(rng, HALF, *x.shape),), window | {"pooling_type": "avg"})
    x = values(rng, SINGLE, scale, 4, 5 * scale, 8 * scale)
    out, index = (each.numpy() for each in ops.max_pool2d_v2(x, **window, backend="reference"))
    inputs = x, out, index, values(rng, SINGLE, *out.shape)
    yield Case("max_pool2d_v2_grad", inputs, window)
    yield Case("max_pool2d_v2_grad", tuple(map(channels_last, inputs)), last)
    yield Case("max_pool2d_v2_grad", inputs, window, "general")


def corners(rng, scale):
    for name, dtype in (("top_pool", DOUBLE), ("left_pool", SINGLE)):
        x = contested(rng, dtype, 1, scale, 6 * scale, 20 * scale)
        yield Case(name, (x,))
        x = values(rng, dtype, *x.shape)
        max_map = opreg.dispatch(name, x, backend="reference")[1].numpy().copy()
        max_map[0, 0, 0, 0] = 3  # which no pool would give
        yield Case(f"{name}_grad", (x, max_map, values(rng, dtype, *x.shape)))


def patches(rng, scale):
    size, window = (3 * scale, 8 * scale), {"paddings": 1}
    yield Case("unfold", (values(rng, HALF, 2, scale, *size),), {"kernel_sizes": 3, **window})
    col = values(rng, SINGLE, 2, 9 * scale, size[0] * size[1])
    yield Case("fold", (col,), {"output_sizes": size, "kernel_sizes": 3, **window})
    ocf = {"col_format": "OCF", **window}
    image = values(rng, SINGLE, 4 * scale, *size)
    yield Case("im2col", (image,), {"kernel_sizes": 3, **ocf})
    yield Case("im2col", (image,), {"kernel_sizes": 3, **ocf}, "general")
    for kernel in ("tiled", "general"):
        col = values(rng, "complex64", *size, 2 * scale, 3, 3)
        yield Case("col2im", (col,), {"output_sizes": size, **ocf}, kernel)


def products(rng, scale):
    channels = 8 * scale
    x = values(rng, HALF, scale, 12, 8 * scale, channels)
    filter = values(rng, HALF, 56, channels, 2, 1)
    residual = values(rng, HALF, scale, 11, 8 * scale, 56)
    inputs = x, filter, values(rng, SINGLE, 56), residual
    yield Case(
        "fused_conv2d", inputs, {"activation": "relu", "data_format": "NHWC"}, "implicit_gemm"
    )
    yield Case("conv2d", (x[..., 1:], filter[:, 1:]), {"data_format": "NHWC"}, "implicit_gemm")
    photograph, filter = values(rng, HALF, scale, 3, 9, 11 * scale), values(rng, HALF, 10, 3, 3, 3)
    yield Case("conv2d", (photograph, filter), {"strides": 2, "paddings": 1}, "implicit_gemm")
    x, filter = values(rng, HALF, 1, 24, 5, 2 * scale), values(rng, HALF, 24, 24, 3, 3)
    yield Case("fused_conv2d", (x, filter, filter[0, :, 0, 0], x), {"paddings": 1}, "implicit_gemm")
    x, y = values(rng, BFLOAT, 19 * scale, 400), values(rng, BFLOAT, 400, 40 * scale)
    yield Case("matmul", (x.T, y), {"transpose_x": True}, "tiled")
    yield Case("matmul", (x[:3, :200].copy(), y[:200, :21].copy()), {}, "tiled")
    yield Case("matmul", (x[:1], y[:, :5]), {}, "tiled")
    x, filter = values(rng, SINGLE, 1, 4, 2 * scale, 3), values(rng, SINGLE, 4, 2, 3, 2)
    attrs = {"strides": 2, "groups": 2, "mkldnn_data_type": "bfloat16"}
    yield Case("conv2d_transpose", (x, filter, None), attrs, "implicit_gemm")
    x = values(rng, DOUBLE, 2, 3 * scale, 5 * scale)
    y = values(rng, DOUBLE, 2, 3 * scale, 9 * scale)
    yield Case("matmul", (x, y), {"transpose_x": True}, "tiled")


def pointwise(rng, scale):
    x = values(rng, SINGLE, scale, 8, 2 * scale, 4)
    statistics = rng.uniform(0.5, 2, (4, 8)).astype(SINGLE)
    yield Case("batch_norm", (x.astype(HALF), *statistics))
    yield Case("batch_norm", (channels_last(x).astype(HALF), *statistics), {"data_format": "NHWC"})
    yield Case("softmax", (values(rng, HALF, 2 * scale, 40 * scale),))
    yield Case("nearest_interp", (x,), {"size": (3 * scale, 5)})
    yield Case("bilinear_interp", (x.astype(HALF),), {"size": (3 * scale, 5)})
    yield Case("cast", (x.astype(DOUBLE),), {"dtype": HALF})
    yield Case("concat", ([x, x[:, :3]],), {"axis": 1})
    yield Case("reshape", (opreg.tensor(x[:, :5], layout="nChw8c"),), {"shape": (5, -1)})
    yield Case("transpose", (x,), {"perm": (0, 2, 3, 1)})


def _all_ops_of(dtype):
    """An expression that holds every op which takes `dtype`, and with them every primitive."""
    terms = [
        Expr.apply(op, *(Y, X, Y)[: len(op.inputs)]) for op in ELEMENTWISE if dtype in op.dtypes
    ]
    terms += [Expr.apply(ops.cast, Expr.apply(ops.cast, X, dtype=HALF), dtype=dtype)]
    return reduce(partial(Expr.apply, ops.add), terms, X)


def expressions(rng, scale):
    for dtype, low, high in ((SINGLE, 0.5, 1.25), ("int16", -5, 6)):
        inputs = list(rng.uniform(low, high, (2, 9 * scale)).astype(dtype))
        yield Case("fused_elementwise", (inputs,), {"expression": _all_ops_of(dtype)})
    x = values(rng, BFLOAT, scale, 8, 3, 3 * scale)
    yield Case("divide", (x, values(rng, BFLOAT, 8, 1, 1)))
    x, mask = values(rng, HALF, 2 * scale, 3, 16), rng.random((3, 1)) < 0.5
    scaled = Expr.apply(ops.multiply, Expr.apply(ops.swish, X), Y)
    expression = Expr.apply(ops.where, Z, scaled, -2.5)
    inputs = [x, values(rng, SINGLE, 16), mask]
    yield Case("fused_elementwise", (inputs,), {"expression": expression})


def epilogues(rng, scale):
    gated = Expr.apply(ops.add, Expr.apply(ops.multiply, Expr.apply(ops.gelu, X), Y), Z)
    x, weight = values(rng, HALF, 5 * scale, 8 * scale), values(rng, HALF, 8 * scale, 16)
    operands = [values(rng, HALF, 16), values(rng, HALF, 5 * scale, 16)]
    yield Case("linear_with_epilogue", (x, weight, None, operands), {"epilogue": gated}, "tiled")
    x = values(rng, HALF, scale, 8, 3 * scale, 5 * scale)
    inputs = x, values(rng, HALF, 8, 1, 3, 3), values(rng, SINGLE, 8), [x]
    attrs = {"paddings": 1, "groups": 8, "epilogue": Expr.apply(ops.multiply, X, Y)}
    yield Case("conv2d_with_epilogue", inputs, attrs, "grouped")
    attrs = {"strides": (1, 2), "dilations": (2, 1), "groups": 2}
    yield Case("conv2d", (x.astype(SINGLE), values(rng, SINGLE, 4, 4, 2, 3)), attrs, "grouped")


def thin_layers(rng, scale):
    for dtype, group, side, stride in ((HALF, 1, 7, 1), (BFLOAT, 8, 3, 2)):
        x = values(rng, dtype, 2 * scale, 8 * scale, 3 * scale, 13 * scale)
        x[0, 1, 0, 0], x[1, 6, -1, -1] = np.inf, np.nan  # which must stay within their windows
        inputs = x, values(rng, dtype, 8 * scale, group, side, side), values(rng, SINGLE, 8 * scale)
        attrs = {"strides": stride, "paddings": side // 2, "groups": 8 * scale // group}
        yield Case("fused_conv2d", inputs, attrs, "banded")
    x, filter = values(rng, HALF, scale, 3, 5 * scale, 35), values(rng, HALF, 40, 3, 3, 3)
    x[0, 0, 1, 1] = np.inf
    yield Case("conv2d", (x, filter), {"strides": 2, "paddings": 1}, "first_layer")


def norms(rng, scale):
    for length in (8 * scale, 33 * scale, 136 * scale**2):
        x = values(rng, HALF, 3, length)
        yield Case("layer_norm", (x, *values(rng, SINGLE, 2, length)))
        yield Case("log_softmax", (x,))
    yield Case("rms_norm", (x.astype(BFLOAT), values(rng, BFLOAT, length)))
    yield Case("softmax", (lying(values(rng, SINGLE, 2, 5 * scale, 3), 2, 0, 1),), {"axis": 1})
    x, affine = values(rng, SINGLE, 2, 12, 7 * scale, 20) + 30, values(rng, SINGLE, 2, 12)
    yield Case("group_norm", (x, *affine), {"groups": 2})
    yield Case("group_norm", (lying(x, 0, 2, 3, 1), *affine), {"groups": 3}, "by_groups")
    x = lying(x[..., :3].copy(), 0, 2, 3, 1)
    yield Case("group_norm", (x, *affine), {"groups": 6}, "slabs")


def reductions(rng, scale):
    x = values(rng, HALF, 2, 16, 9 * scale, 10 * scale)
    average = {"kernel_size": 1, "pooling_type": "avg", "global_pooling": True}
    yield Case("pool2d", (lying(x, 0, 2, 3, 1),), average, "reduction")
    yield Case("reduce_sum", (x,), {"axes": (0, 2, 3)})
    yield Case("reduce_mean", (values(rng, "int8", 5 * scale, 300),), {"axes": 1})
    yield Case("argmax", (contested(rng, SINGLE, 2, 600 * scale**2),), {"last": True})
    yield Case("argmin", (contested(rng, HALF, 70 * scale, 6),), {"axis": 0})
    yield Case("cumsum", (values(rng, HALF, 2, 41 * scale),), {"reverse": True})
    yield Case("topk", (contested(rng, SINGLE, 2, 21 * scale, 2),), {"k": 5, "axis": 1})


def movements(rng, scale):
    x = values(rng, HALF, 3, 5 * scale, 16 * scale)
    yield Case("embedding", (rng.integers(0, 5, (2, 3 * scale)), x[0]))
    yield Case("gather", (lying(x, 1, 0, 2), rng.integers(-3, 3, 4, np.int32)))
    yield Case("update_slice", (x, lying(x[:, 2:], 1, 0, 2), np.array(1)), {"axis": 1})
    yield Case("scatter_nd", (x, np.array([[1], [-2], [0]]), x), {"reduction": "add"})
    yield Case("slice", (lying(x, 2, 0, 1),), {"starts": (2, 1), "stops": (0, 5), "steps": (-1, 1)})
    yield Case("pad", (x,), {"paddings": (-1, 2, 8, 0), "value": 3})
    yield Case("split", (x,), {"sections": (2, 0, 4, 2, -1), "axis": 2})
    yield Case("concat", ([x[:, : 1 + at % 3] for at in range(19)],), {"axis": 1})
    yield Case("arange", (np.float16(0.5), np.float16(3)), {"count": 9 * scale})
    yield Case("resize", (x,), {"sizes": (2, 7), "axes": (0, 1), "mode": "cubic"})
    tables = values(rng, HALF, 2, 5 * scale, 8 * scale)
    yield Case("rotary_embedding", (lying(x, 1, 0, 2), *tables))


def attention_inputs(rng, dtype, heads, groups, queries, keys, depth, batch=1):
    """They lie as the projections of a transformer leave them."""
    sizes = (heads, queries), (groups, keys), (groups, keys)
    return [lying(values(rng, dtype, batch, *size, depth), 0, 2, 1, 3) for size in sizes]


def attention(rng, scale):
    inputs = attention_inputs(rng, HALF, scale, 1, 9 * scale, 70 * scale, 8 * scale)
    mask, length = rng.random((9 * scale, 70 * scale)) < 0.8, np.int32([67 * scale])
    causal = {"causal": True, "alignment": "bottom_right"}
    yield Case("attention", (*inputs, mask, length), causal, "tiled")
    packed = lying(values(rng, HALF, 2, 4, 9 * scale, 8 * scale), 0, 2, 1, 3)
    yield Case("packed_attention", (packed,), {"heads": 2, "causal": True}, "tiled")
    inputs = attention_inputs(rng, BFLOAT, 2, 1, 1, 70 * scale**2, 16 * scale)
    yield Case("attention", (*inputs, None, np.array(65 * scale)), {}, "by_query")
    inputs = attention_inputs(rng, SINGLE, 2, 2, 3, 5 * scale, 6, batch=2)
    yield Case("attention", (*inputs, values(rng, SINGLE, 5 * scale)), {"softcap": 2.0})


def sequences(rng, scale):
    def layer(gates, dtype):
        size = 5 * scale
        shapes = (3, 2, 8 * scale), (2, gates * size, 8 * scale), (2, gates * size, size)
        shapes += ((2, 2 * gates * size),)
        return *((values(rng, dtype, *shape) / size).astype(dtype) for shape in shapes), [3, 1]

    both = {"direction": "bidirectional"}
    yield Case("lstm", layer(4, SINGLE), both)
    yield Case("gru", layer(3, HALF), both)


def volumes(rng, scale):
    x = values(rng, HALF, 1, 8, 3, 2 * scale, 4)
    yield Case("conv3d", (x, values(rng, HALF, 8, 8, 2, 2, 3)), {"paddings": (0, 0, 1)})
    yield Case("max_pool_with_indices", (x,), {"kernel_size": 2, "dilations": (2, 1, 1)})
    steps, zeros = np.full(8, 0.125, HALF), np.arange(8, dtype=np.int8)
    yield Case("quantize_linear", (x, steps, zeros))
    yield Case("dequantize_linear", (values(rng, "int8", *x.shape), steps, zeros))


def quantized(rng, scale):
    def ints(dtype, *shape):
        return integers(rng, dtype, *shape)

    residual = Expr.apply(ops.add, X, Expr.apply(ops.dequantize_per_tensor, Y, scale=0.5))
    block = {"epilogue": Expr.apply(ops.quantize_per_tensor, residual, scale=2.0, zero_point=99)}
    x, steps = ints("uint8", 2, 8 * scale, 3, 3), np.full(6, 2**-10, SINGLE)
    terms = steps, np.uint8(7), None, np.arange(6, dtype=SINGLE), [ints("int8", 2, 6, 3, 3)]
    yield Case(
        "conv2d_int8", (x, ints("int8", 6, 8 * scale, 3, 3), *terms), block | {"paddings": 1}
    )
    depthwise = x, ints("uint8", 8 * scale, 1, 2, 2), np.uint8(200), ints("uint8", 8 * scale)
    yield Case("conv2d_integer", depthwise, {"groups": 8 * scale, "paddings": (1, 0, 0, 1)})
    yield Case("linear_int8", (ints("int8", 5, 7 * scale), ints("int8", 7 * scale, 6), steps[0]))
    yield Case("matmul_integer", (ints("uint8", 2, 1, 3, 4), ints("int8", 2, 4, 5), np.uint8(9)))
    for dtype, rows, bits, stored in ((HALF, 1, 4, "int8"), (SINGLE, 5, 8, "uint8")):
        x, weight = values(rng, dtype, rows, 64 * scale), ints(stored, 8 * bits * scale, 3)
        terms = rng.random((2 * scale, 3), SINGLE) / 2**bits, ints(stored, 2 * scale, 3) >> 8 - bits
        inputs = x, weight, *terms, values(rng, dtype, 3)
        yield Case("linear_weight_only", inputs, {"bits": bits, "block_size": 32})
    yield Case("linear_weight_only", (x, ints("uint8", 32 * scale, 6), steps), {"bits": 4})


FAMILIES = {
    family.__name__: family
    for family in (
        *(pooling, corners, patches, products, pointwise, expressions, epilogues),
        *(thin_layers, norms, reductions, movements, attention, sequences, volumes, quantized),
    )
}


def check_extremes(op, dtype):
    """Every pair of NaN, the infinities, the ends of the range and some ordinary values."""
    dtype = np.dtype(dtype)
    if is_inexact(dtype):
        largest = float(ml_dtypes.finfo(dtype).max)
        points = [np.nan, np.inf, -np.inf, largest, -largest, -100, -1, 0, 0.5, 2, 100]
    elif dtype.kind == "b":
        points = [False, True]
    else:
        points = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        points = np.concatenate([points, np.array([-7, -1, 0, 1, 2, 5]).astype(dtype)])
    points = np.array(points, dtype)
    x, y = np.repeat(points, len(points)), np.tile(points, len(points))
    inputs = {1: (points,), 2: (x, y), 3: (x > y if op.name == "where" else y[::-1], x, y)}
    case = Case(op.name, inputs[len(op.inputs)])
    (got,), (want,) = (map(np.asarray, case.run(backend)) for backend in ("cuda", "reference"))
    is_large = ~(np.abs(want.astype(DOUBLE)) < 1000)  # which would set the scale of the others
    for part in (is_large, ~is_large):
        assert_close(got[part], want[part])


def cases(family, scale=1, seed=0):
    return FAMILIES[family](np.random.default_rng(seed), scale)


def check_layouts(dtype, shape):
    """Every change of layout on the device leaves the bytes that the host's does."""
    x = values(np.random.default_rng(0), dtype, *shape)
    moved = opreg.tensor(x, device="cuda")
    for layout in ("nChw8c", "nChw16c", "NHWC", "nChw8c", "NCHW"):
        moved = moved.to(layout=layout)
        got, want = moved.to(device="cpu")._array, opreg.tensor(x, layout=layout)._array
        np.testing.assert_array_equal(got, want, strict=True)
