"""im2col, col2im, unfold and fold. CFO goes plane by plane, and OCF pixel by pixel."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from opreg import Context, Spec, register_kernel
from opreg.backends.cpu.columns import BAND, BandRow, add_rows, gather_plane, place_tap, write_band
from opreg.backends.cpu.jit import Input, Loop, Output
from opreg.backends.cpu.precision import as_bits
from opreg.backends.cpu.simd import at, fill, lanes_of
from opreg.backends.cpu.windows import Axis, axes_of, pixel, windows_reaching
from opreg.backends.host.kernel import in_sum_dtype
from opreg.ops.patches import window_axes

Run = Callable[[Context, np.ndarray], np.ndarray]
Linear = Callable[[Context, np.ndarray, np.ndarray], Any]


@Loop
def _gather_planes(start: int, stop: int, x: Input, col: Output, rows: Axis, columns: Axis) -> None:
    windows = rows.windows * columns.windows
    for plane in range(start, stop):
        gather_plane(at(x, plane), at(col, plane), windows, rows, columns, 0, windows)


@Loop
def _scatter_planes(
    start: int,
    stop: int,
    col: Input,
    out: Output,
    rows: Axis,
    columns: Axis,
    row: BandRow,
    band: Output,
) -> None:
    """`col` is `[planes, kh, kw, OH, OW]`, and a task one band of a plane."""
    height, pitch, windows = len(band), rows.stride * row.pitch, rows.windows * columns.windows
    bands = -(-rows.size // height)
    for task in range(start, stop):
        plane, top = task // bands, task % bands * height
        bottom = min(top + height, rows.size)
        fill(at(band, 0), 0, band.size)
        for i in range(rows.kernel):
            first, last = windows_reaching(rows, i, top, bottom)
            for j in range(columns.kernel):
                z, count, place = place_tap(columns, j, row)
                source = at(col, plane, i, j, first, z)
                target = at(band, pixel(rows, first, i) - top, place)
                add_rows(source, columns.windows, target, pitch, last - first, count, windows)
        write_band(at(band, 0), row, bottom - top, at(out, plane, top), columns)


@Loop
def _gather_pixels(
    start: int, stop: int, im: Input, col: Output, rows: Axis, columns: Axis
) -> None:
    channels, taps = im.shape[2], rows.kernel * columns.kernel
    for y in range(start, stop):
        for z in range(columns.windows):
            for i in range(rows.kernel):
                for j in range(columns.kernel):
                    h, w = pixel(rows, y, i), pixel(columns, z, j)
                    is_real = 0 <= h < rows.size and 0 <= w < columns.size
                    source, target = at(im, h, w), at(col, y, z, 0, i, j)
                    for c in range(channels):
                        target[c * taps] = source[c] if is_real else np.uint8(0)


@Loop
def _scatter_pixels(
    start: int, stop: int, col: Input, im: Output, rows: Axis, columns: Axis
) -> None:
    channels, taps = im.shape[2], rows.kernel * columns.kernel
    fill(at(im, start), 0, (stop - start) * columns.size * channels)
    top, _ = windows_reaching(rows, rows.kernel - 1, start, stop)
    _, bottom = windows_reaching(rows, 0, start, stop)
    for y in range(top, bottom):
        for z in range(columns.windows):
            for i in range(rows.kernel):
                for j in range(columns.kernel):
                    h, w = pixel(rows, y, i), pixel(columns, z, j)
                    if start <= h < stop and 0 <= w < columns.size:
                        source, target = at(col, y, z, 0, i, j), at(im, h, w)
                        for c in range(channels):
                            target[c] += source[c * taps]


def _axes(image: Spec, kernel: tuple[int, ...], attrs: dict[str, Any]) -> tuple[Axis, Axis]:
    both = window_axes(image.shape[-2:], kernel, attrs)
    return axes_of(both, [along.count() for along in both])


def _by_parts(apply: Linear) -> Run:
    """`apply(ctx, x, out)` takes real arrays, so a complex one goes through it in two parts."""

    def run(ctx: Context, x: np.ndarray) -> np.ndarray:
        out = ctx.output()
        if x.dtype.kind != "c":
            apply(ctx, x, out)
            return out
        given, result = (ctx.empty(array.shape, x.real.dtype) for array in (x, out))
        for source, target in ((x.real, out.real), (x.imag, out.imag)):
            given[...] = source
            apply(ctx, given, result)
            target[...] = result
        return out

    return run


def _only(wanted: str) -> Callable[..., str | None]:
    def supports(ctx: Context, x: Spec, *, col_format: str, **attrs: Any) -> str | None:
        return None if col_format == wanted else f"takes col_format {wanted}"

    return supports


@register_kernel("im2col", "cpu", name="planes", supports=_only("CFO"), prepares=True)
@register_kernel("unfold", "cpu", name="planes", prepares=True)
def gather_planes(ctx: Context, x: Spec, **attrs: Any) -> Run:
    rows, columns = _axes(x, attrs["kernel_sizes"], attrs)
    planes = prod(x.shape[:-2])

    def apply(ctx: Context, x: np.ndarray, col: np.ndarray) -> None:
        source, target = (as_bits(array).reshape(planes, -1) for array in (x, col))
        _gather_planes(planes, col.size, source, target, rows, columns)

    return _by_parts(apply)


@register_kernel(
    "col2im", "cpu", name="planes", supports=_only("CFO"), args=in_sum_dtype, prepares=True
)
@register_kernel("fold", "cpu", name="planes", args=in_sum_dtype, prepares=True)
def scatter_planes(ctx: Context, col: Spec, **attrs: Any) -> Run:
    rows, columns = _axes(ctx.outputs[0], attrs.get("kernel_sizes", col.shape[1:3]), attrs)
    shape = (-1, rows.kernel, columns.kernel, rows.windows, columns.windows)
    row = BandRow.of(columns, lanes_of(np.finfo(col.dtype).dtype))
    height = min(max(2 * BAND // row.pitch, 1), rows.size)

    def apply(ctx: Context, col: np.ndarray, out: np.ndarray) -> None:
        planes = out.reshape(-1, rows.size, columns.size)
        tasks = len(planes) * -(-rows.size // height)
        band = partial(ctx.empty, (height, row.pitch), col.dtype)
        _scatter_planes(
            tasks, col.size, col.reshape(shape), planes, rows, columns, row, scratch=band
        )

    return _by_parts(apply)


@register_kernel("im2col", "cpu", "HWC", name="pixels", supports=_only("OCF"), prepares=True)
def gather_pixels(ctx: Context, im: Spec, **attrs: Any) -> Run:
    rows, columns = _axes(im, attrs["kernel_sizes"], attrs)
    return _by_parts(
        lambda ctx, im, col: _gather_pixels(
            rows.windows, 2 * col.size, as_bits(im), as_bits(col), rows, columns
        )
    )


@register_kernel(
    "col2im", "cpu", "HWC", name="pixels", supports=_only("OCF"), args=in_sum_dtype, prepares=True
)
def scatter_pixels(ctx: Context, col: Spec, **attrs: Any) -> Run:
    rows, columns = _axes(ctx.outputs[0], col.shape[3:], attrs)
    return _by_parts(
        lambda ctx, col, im: _scatter_pixels(rows.size, 2 * col.size, col, im, rows, columns)
    )
