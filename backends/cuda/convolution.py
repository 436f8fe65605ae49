"""Convolution as a matrix product whose left factor is gathered on the fly, channels last."""

from typing import Any, NamedTuple

from opreg import Arg, Context, Key, Spec
from opreg.backends.cuda.epilogues import CONVOLUTIONS, Epilogue
from opreg.backends.cuda.language import Divisor, Fixed, divisor, inline, inside, split
from opreg.backends.cuda.language.matrices import LANES
from opreg.backends.cuda.launching import Run, kernel
from opreg.backends.cuda.product_form import matrix_element
from opreg.backends.cuda.products import Product, prepare_product, product_runner
from opreg.backends.cuda.striding import Dimension
from opreg.backends.cuda.tiles import Axis, axis_of
from opreg.layouts import NHWC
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


@inline
def patch_coordinates(patches: Patches, row: int, k: int) -> tuple[int, ...]:
    rest, z = split(row, patches.across)
    image, y = split(rest, patches.down)
    tap, channel = split(k, patches.group_channels)
    i, j = split(tap, patches.taps_across)
    return image, y, z, i, j, channel


@inline
def _patch_element(patches: Patches, row: int, k: int) -> tuple[int, bool]:
    """The offset is a part for the row plus a part for `k`, so loops work out each only once."""
    rows, columns = patches.rows, patches.columns
    image, y, z, i, j, channel = patch_coordinates(patches, row, k)
    top, left = y * rows.stride - rows.before, z * columns.stride - columns.before
    down, across = i * rows.dilation, j * columns.dilation
    corner = ((image * rows.size + top) * columns.size + left) * patches.channels
    at = corner + ((down * columns.size + across) * patches.channels + channel)
    return at, inside(top + down, rows.size) & inside(left + across, columns.size)


def _whole_vectors(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """Tensor cores read eight channels at a time, so a photograph's three are padded with zeros."""
    is_factor = name in ("input", "filter") and attrs["groups"] == 1
    is_narrow = is_factor and spec.shape[1] < LANES and key.dtype.itemsize == 2
    return Arg(layout=f"nChw{LANES}c") if is_narrow else None


def _widened(spec: Spec) -> Spec:
    """One block of channels is channels last, with the spare lanes counted in."""
    if not spec.layout.blocks:
        return spec
    return spec._replace(shape=(spec.shape[0], LANES, *spec.shape[2:]), layout=NHWC)


def prepare_convolution(ctx: Context, x: Spec, filter: Spec, element: Any, attrs: Any) -> Run:
    """A launch for a filter that lies as `[OC, kh, kw, C/groups]`."""
    (out,), groups = ctx.outputs, attrs["groups"]
    rows, columns = map(axis_of, convolution.sweeps(x.shape[2:], filter, attrs), out.shape[2:])
    group_channels, outputs = x.shape[1] // groups, out.shape[1] // groups
    sizes = columns.windows, rows.windows, group_channels, columns.kernel
    patches = Patches(rows, columns, x.shape[1], *map(divisor, sizes))
    depth = rows.kernel * columns.kernel * group_channels
    product = Product(
        out.size // out.shape[1], outputs, depth, 1, depth, out.shape[1], outputs, group_channels
    )
    batches = [Dimension(groups, group_channels, outputs * depth)]
    epilogue = Epilogue.of(ctx, attrs, pixel_axes=2)
    left: tuple[Any, Any] = element, patches
    if (
        all((each.kernel, each.stride, each.before) == (1, 1, 0) for each in (rows, columns))
        and x.shape[2:] == out.shape[2:]
    ):
        left = matrix_element, (x.shape[1], Fixed(1))
    return prepare_product(ctx, x, left, product, batches, epilogue)


@kernel(*CONVOLUTIONS, layout="NHWC", args=_whole_vectors)
def implicit_gemm(ctx: Context, input: Spec, filter: Spec, *others: Any, **attrs: Any) -> Run:
    launch = prepare_convolution(ctx, _widened(input), _widened(filter), _patch_element, attrs)
    return product_runner(launch)
