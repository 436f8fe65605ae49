"""Calls that reach every kernel, in sizes that take the vector paths which odd samples miss."""

from dataclasses import dataclass, field

import numpy as np

import opreg
from opreg import ops
from opreg.ops.sampling import channels_last, contested, values
from opreg.testing import assert_close

HALF, BFLOAT, SINGLE, DOUBLE = "float16", "bfloat16", "float32", "float64"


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
        with opreg.options(fallback="error"):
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
    yield Case("pool2d", (values(rng, HALF, *plane.shape),), average)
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
    x = values(rng, HALF, scale, 3, 3 * scale, channels)
    filter = values(rng, HALF, 8, channels, 2, 1)
    residual = values(rng, HALF, scale, 2, 3 * scale, 8)
    inputs = x, filter, values(rng, SINGLE, 8), residual
    yield Case(
        "fused_conv2d", inputs, {"activation": "relu", "data_format": "NHWC"}, "implicit_gemm"
    )
    yield Case("conv2d", (x[..., 1:], filter[:, 1:]), {"data_format": "NHWC"}, "implicit_gemm")
    x, y = values(rng, BFLOAT, 9 * scale, 40 * scale), values(rng, BFLOAT, 40 * scale, 40 * scale)
    yield Case("matmul", (x.T, y), {"transpose_x": True}, "tiled")
    x, filter = values(rng, SINGLE, 1, 4, 2 * scale, 3), values(rng, SINGLE, 4, 2, 3, 2)
    attrs = {"strides": 2, "groups": 2, "mkldnn_data_type": "bfloat16"}
    yield Case("conv2d_transpose", (x, filter, None), attrs, "implicit_gemm")
    x = values(rng, DOUBLE, 2, 3 * scale, 5 * scale)
    y = values(rng, DOUBLE, 2, 3 * scale, 9 * scale)
    yield Case("matmul", (x, y), {"transpose_x": True}, "tiled")


def pointwise(rng, scale):
    x = values(rng, SINGLE, scale, 8, 2 * scale, 4)
    for name in ops.activation.ACTIVATIONS:
        yield Case(name, (4 * x,))
    yield Case("add", (x.astype("int32"), x.astype("int32")))
    for name in ("subtract", "multiply", "divide"):
        yield Case(name, (x.astype(BFLOAT), values(rng, BFLOAT, 8, 1, 1)))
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


FAMILIES = {family.__name__: family for family in (pooling, corners, patches, products, pointwise)}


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
