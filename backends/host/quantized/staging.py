"""Copying NHWC bytes into the form that a product reads, with their padding in place."""

import numpy as np

from opreg import Declined
from opreg.backends.host.quantized.excess import store_split
from opreg.backends.host.quantized.layer import DType, Images, Reader, Term
from opreg.codegen import Code, Number, Threads, generated
from opreg.ops.int8 import Layer

_MOST_PADDING = 2**28  # elements
_SLACK = 4  # elements past the end, which the last word of a window may cover


def offset_of(dtype: DType, staged: DType, zero_point: Number) -> Number:
    """What staging adds: int16 loses the zero point, and uint8 the sign."""
    return -zero_point if staged == np.int16 else -int(np.iinfo(dtype).min)


def check_padding(images: Images) -> None:
    batch, down, across, channels, groups = images
    height, width = (axis.before + axis.size + axis.after for axis in (down, across))
    if (height * width - down.size * across.size) * batch * channels * groups > _MOST_PADDING:
        raise Declined(f"stores its padding, of up to {_MOST_PADDING} elements")


class Staging:
    """Its `launch` takes the images, their zero point, and `nbytes` of memory."""

    def __init__(
        self, threads: Threads, layer: Layer, images: Images, staged: DType, splits: bool = False
    ) -> None:
        batch, down, across, channels, groups = images
        height, width = (axis.before + axis.size + axis.after for axis in (down, across))
        self.pixel_step = groups * channels
        self.row_step = width * self.pixel_step
        self.image_step = height * self.row_step
        size = batch * self.image_step
        self.plane = size + _SLACK  # if it `splits`, where the excess lies
        self.nbytes = self.plane * staged.itemsize * (2 if splits else 1)
        self.changes_nothing = layer.x.dtype == staged and size == layer.x.size and not splits
        lengths = (
            pixels * self.pixel_step for pixels in (across.before, across.size, across.after)
        )
        self.launch = _stage(layer.x.dtype, Term.of(layer.x_zero), staged, splits).prepare(
            threads, batch * height, size // 4, size, height, down.before, down.size, *lengths
        )


@generated
def _stage(code: Code, dtype: DType, x_zero: Term, staged: DType, splits: bool) -> None:
    """A task is a row of a padded image."""
    code.lanes *= 4 if splits else 2
    x, zero_point, out = code.array(dtype), Reader(code, x_zero)(np.int16), code.array(staged)
    size, height, top, rows, before, length, after = code.numbers(7)
    offset, whole = offset_of(dtype, staged, zero_point), before + length + after
    with code.when(code.start == 0):
        for at in range(_SLACK):
            out[size + at] = 0
    for task in code.tasks():
        image, row = task.unravel(height)
        source, target = x + (image * rows + row - top) * length, out + task * whole
        filled = np.where((row - top).is_index_of(rows), length, 0)
        for at, mask in code.vectors(filled):
            if splits:
                store_split(target, size + _SLACK, before + at, source.load(at, mask), mask)
            else:
                target.store(before + at, source.load(at, mask).astype(np.int16) + offset, mask)
        for start, stop in ((0, before), (before + filled, whole)):
            for at, mask in code.vectors(stop - start):
                for plane in (target, target + (size + _SLACK))[: 1 + splits]:
                    plane.store(start + at, zero_point + offset, mask)
