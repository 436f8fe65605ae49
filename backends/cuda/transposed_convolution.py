"""Transposed convolution: each output pixel gathers from the pixels that reach it."""

from typing import Any

from opreg import Arg, Context, Key, Layout, Spec
from opreg.backends.cuda.convolution import Patches, form_of, patch_coordinates
from opreg.backends.cuda.epilogues import Epilogue
from opreg.backends.cuda.language import inline, inside, split
from opreg.backends.cuda.launching import Run, kernel
from opreg.backends.cuda.products import prepare_product


@inline
def _source_element(patches: Patches, row: int, k: int) -> tuple[int, bool]:
    rows, columns = patches.rows, patches.columns
    image, y, z, i, j, channel = patch_coordinates(patches, row, k)
    down, across = y + rows.before - i * rows.dilation, z + columns.before - j * columns.dilation
    h, missed_row = split(max(down, 0), rows.by_stride)
    w, missed_column = split(max(across, 0), columns.by_stride)
    at = ((image * rows.size + h) * columns.size + w) * patches.channels + channel
    is_real = inside(h, rows.size) & inside(w, columns.size)
    return at, is_real & ((down | across) >= 0) & ((missed_row | missed_column) == 0)


def rounded_inputs(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """In bfloat16 mode the inputs are rounded first."""
    is_rounded = attrs["mkldnn_data_type"] == "bfloat16" and name != "out"
    return Arg(dtype="bfloat16") if is_rounded else None


@kernel("conv2d_transpose", layout="NHWC", args=rounded_inputs)
def implicit_gemm(ctx: Context, x: Spec, filter: Spec, bias: Spec | None, **attrs: Any) -> Run:
    form = form_of(ctx, _source_element, attrs)
    convolve = prepare_product(ctx, x, *form, Epilogue.of(ctx, attrs, pixel_axes=2))
    groups, (channels, outputs, height, width) = attrs["groups"], filter.shape
    given = Spec((groups, channels // groups, height * width, outputs), filter.dtype)
    turn = ctx.device.prepare_reorder(given, Layout("adcb", (0, 3, 2, 1)))
    return lambda ctx, x, filter, bias: convolve(ctx, x, turn(filter), bias)
