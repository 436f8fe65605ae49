"""Laying each row of a window out as the channels of one pixel, for images of a few colours."""

from functools import lru_cache
from typing import Any, NamedTuple

from opreg import Spec
from opreg.backends.cuda.language import (
    ZEROS,
    Divisor,
    Pointer,
    divisor,
    fetch,
    inline,
    inside,
    put,
    registers,
    split,
    unrolled,
)
from opreg.backends.cuda.language.matrices import LANES
from opreg.backends.cuda.launching import Run, raw
from opreg.backends.cuda.transforms import Filling


class Rows(NamedTuple):
    """In elements, along a row of an image in NHWC."""

    length: int
    window: int
    stride: int
    before: int
    windows: Divisor
    vectors: Divisor  # that a window is padded to


@inline
def _unfold_rows(item: int, image: Pointer, out: Pointer, rows: Rows) -> None:
    pixel, vector = split(item, rows.vectors)
    row, window = split(pixel, rows.windows)
    values = registers(image)
    for lane in unrolled(LANES):
        within = vector * LANES + lane
        at = window * rows.stride - rows.before + within
        is_real = (within < rows.window) & inside(at, rows.length)
        fetch(values + lane, image + (row * rows.length + at), 1, is_real, ZEROS)
    put(out + item * LANES, values, LANES)


@lru_cache(256)  # one function for a filter, so that a constant keeps one form for all images
def prepare_unfolding(
    device: Any, image: Spec, out: Spec, window: int, stride: int = 1, before: int = 0
) -> Run:
    """A function from `image` to `out`, which has a column for each window and is zero past it."""
    _, colours, _, width = image.shape
    in_elements = (colours * pixels for pixels in (width, window, stride, before))
    rows = Rows._make([*in_elements, divisor(out.shape[3]), divisor(out.shape[1] // LANES)])
    launch = device.prepare_launch(_unfold_rows, out.size // LANES, *[raw(out.dtype)] * 2, rows)
    return Filling(device, out.physical_shape, out.dtype, launch)
