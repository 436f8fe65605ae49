"""Convolution as a matrix product whose left factor is gathered on the fly, channels last."""

from typing import Any, NamedTuple

from opreg import Arg, Context, Key, Layout, Spec
from opreg.backends.cuda.epilogues import CONVOLUTIONS, Epilogue
from opreg.backends.cuda.language import Divisor, Fixed, divisor, inline, inside, split
from opreg.backends.cuda.language.matrices import LANES
from opreg.backends.cuda.launching import Run, kernel
from opreg.backends.cuda.product_form import matrix_element
from opreg.backends.cuda.products import Limits, Product, libraries_lead, prepare_product
from opreg.backends.cuda.striding import Dimension
from opreg.backends.cuda.tiles import Axis, axis_of
from opreg.backends.cuda.vendor import PRIORITY
from opreg.layouts import NHWC
from opreg.ops import convolution

_LIMITS = Limits(usual=256, narrow=512, few_columns=256, awkward=2048, split_loads=16 << 20)
_BLOCKED = Layout("aBcd4b", (0, 1, 2, 3), ((1, 4),)), "nChw8c"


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
def patch_element(patches: Patches, row: int, k: int) -> tuple[int, bool]:
    """The offset is a part for the row plus a part for `k`, so loops work out each only once."""
    rows, columns = patches.rows, patches.columns
    image, y, z, i, j, channel = patch_coordinates(patches, row, k)
    top, left = y * rows.stride - rows.before, z * columns.stride - columns.before
    down, across = i * rows.dilation, j * columns.dilation
    corner = ((image * rows.size + top) * columns.size + left) * patches.channels
    at = corner + ((down * columns.size + across) * patches.channels + channel)
    return at, inside(top + down, rows.size) & inside(left + across, columns.size)


def _whole_words(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """Tensor cores read channels in pairs, so a photograph's three are padded with a zero."""
    is_factor = name in ("input", "filter") and attrs["groups"] == 1 and key.dtype.itemsize == 2
    if not is_factor or spec.shape[1] > LANES or spec.shape[1] % 2 == 0:
        return None
    return Arg(layout=_BLOCKED[spec.shape[1] > 4])


def _widened(spec: Spec) -> Spec:
    """One block of channels is channels last, with the padding counted in."""
    if not spec.layout.blocks:
        return spec
    return spec._replace(
        shape=(spec.shape[0], spec.physical_shape[-1], *spec.shape[2:]), layout=NHWC
    )


def form_of(
    ctx: Context, element: Any, attrs: Any
) -> tuple[tuple[Any, Any], Product, list[Dimension]]:
    """The left factor, the product and its batches, for a filter `[OC, kh, kw, C/groups]`."""
    (x, filter), (out,), groups = map(_widened, ctx.inputs[:2]), ctx.outputs, attrs["groups"]
    rows, columns = map(axis_of, convolution.window_axes(x.shape[2:], filter, attrs), out.shape[2:])
    group_channels, outputs = x.shape[1] // groups, out.shape[1] // groups
    sizes = columns.windows, rows.windows, group_channels, columns.kernel
    left: tuple[Any, Any] = element, Patches(rows, columns, x.shape[1], *map(divisor, sizes))
    is_pointwise = all((a.kernel, a.stride, a.before) == (1, 1, 0) for a in (rows, columns))
    if is_pointwise and x.shape[2:] == out.shape[2:]:
        left = matrix_element, (x.shape[1], Fixed(1))
    depth = rows.kernel * columns.kernel * group_channels
    product = Product(
        out.size // out.shape[1], outputs, depth, 1, depth, out.shape[1], outputs, group_channels
    )
    return left, product, [Dimension(groups, group_channels, outputs * depth)]


def _leads(ctx: Context, input: Spec, *others: Any, **attrs: Any) -> str | None:
    _, product, _ = form_of(ctx, patch_element, attrs)
    epilogue = Epilogue.of(ctx, attrs, pixel_axes=2)
    return libraries_lead(ctx, input, product, attrs["groups"], epilogue, _LIMITS)


_OPTIONS = {"layout": "NHWC", "args": _whole_words}


@kernel(*CONVOLUTIONS, name="light", priority=PRIORITY, supports=_leads, **_OPTIONS)
@kernel(*CONVOLUTIONS, **_OPTIONS)
def implicit_gemm(ctx: Context, input: Spec, *others: Any, **attrs: Any) -> Run:
    form = form_of(ctx, patch_element, attrs)
    return prepare_product(ctx, input, *form, Epilogue.of(ctx, attrs, pixel_axes=2))
