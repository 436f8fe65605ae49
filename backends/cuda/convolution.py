"""Convolution as a matrix product whose left factor is gathered on the fly, channels last."""

from typing import Any, NamedTuple

from opreg import Context, Spec
from opreg.backends.cuda.language import Divisor, divisor, inline, inside, split
from opreg.backends.cuda.launching import Run, kernel
from opreg.backends.cuda.products import Product, prepare_product
from opreg.backends.cuda.striding import Dimension
from opreg.backends.cuda.tiles import Axis, axis_of
from opreg.ops import convolution


class Patches(NamedTuple):
    """A row of the left factor is an output pixel, and its columns are `(i, j, channel)`."""

    rows: Axis
    columns: Axis
    channels: int
    across: Divisor
    down: Divisor
    group_channels: Divisor
    taps_across: Divisor
    row_stride: Divisor
    column_stride: Divisor


@inline
def patch_coordinates(patches, row, k):
    rest, z = split(row, patches.across)
    image, y = split(rest, patches.down)
    tap, channel = split(k, patches.group_channels)
    i, j = split(tap, patches.taps_across)
    return image, y, z, i, j, channel


@inline
def pixel_at(patches, image, h, w, channel):
    rows, columns = patches.rows, patches.columns
    at = ((image * rows.size + h) * columns.size + w) * patches.channels + channel
    return at, inside(h, rows.size) & inside(w, columns.size)


@inline
def _patch_element(patches, row, k):
    rows, columns = patches.rows, patches.columns
    image, y, z, i, j, channel = patch_coordinates(patches, row, k)
    h = y * rows.stride + i * rows.dilation - rows.before
    w = z * columns.stride + j * columns.dilation - columns.before
    return pixel_at(patches, image, h, w, channel)


def prepare_convolution(
    ctx: Context, operands: tuple[Spec, Spec, Spec | None, Spec | None], element: Any, attrs: Any
) -> Run:
    """A launch for a filter that lies as `[OC, kh, kw, C/groups]`."""
    (x, filter, *_), (out,), groups = operands, ctx.outputs, attrs["groups"]
    rows, columns = map(axis_of, convolution.sweeps(x.shape[2:], filter, attrs), out.shape[2:])
    group_channels, outputs = x.shape[1] // groups, out.shape[1] // groups
    sizes = columns.count, rows.count, group_channels, columns.kernel, rows.stride, columns.stride
    patches = Patches(rows, columns, x.shape[1], *map(divisor, sizes))
    depth = rows.kernel * columns.kernel * group_channels
    product = Product(out.size // out.shape[1], outputs, depth, 1, depth, out.shape[1], outputs)
    batches = [Dimension(groups, group_channels, outputs * depth)]
    left = element, patches
    return prepare_product(ctx, operands, left, product, batches, attrs.get("activation"))


@kernel("conv2d", "fused_conv2d", layout="NHWC")
def implicit_gemm(
    ctx: Context,
    input: Spec,
    filter: Spec,
    bias: Spec | None = None,
    residual: Spec | None = None,
    **attrs: Any,
) -> Run:
    launch = prepare_convolution(ctx, (input, filter, bias, residual), _patch_element, attrs)

    def run(ctx: Context, input: Any, filter: Any, bias: Any = None, residual: Any = None) -> Any:
        out = ctx.output()
        launch(input, filter, bias, residual, out)
        return out

    return run
