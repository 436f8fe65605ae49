"""Rounding weights and biases. A block runs along the rows of a matrix `[in, out]`."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from opreg.errors import InvalidArgumentError

Array = np.ndarray

_SMALLEST_SCALE = 2.0**-60  # so that the product of two is still a normal float32
_LARGEST_BIAS = 2**30  # which leaves half of an int32 to the sum


def floored(scales: Array, dtype: np.dtype) -> Array:
    smallest = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), _SMALLEST_SCALE)
    return np.where(np.abs(scales) < smallest, smallest, scales).astype(dtype)


def channel_scales(weight: Array, axis: int, bits: int) -> Array:
    others = tuple(each for each in range(weight.ndim) if each != axis)
    largest = _finite(np.abs(weight).max(others))
    return floored(largest / (2 ** (bits - 1) - 1), weight.dtype)


def block_scales(weight: Array, block_size: int, bits: int) -> Array:
    """The largest magnitude of a block takes the lowest integer, which has no positive twin.

    So a scale may be negative. It is then fitted to the integers by least squares.
    """
    blocks = _blocks(weight, block_size)
    low, high, top = _finite(blocks.min(1)), _finite(blocks.max(1)), 2 ** (bits - 1)
    scales = floored(np.where(high > -low, high, low) / -top, blocks.dtype)
    steps = np.rint(blocks / scales[:, None]).clip(-top, top - 1)
    fitted = (steps * blocks).sum(1) / np.maximum(np.square(steps).sum(1), 1)
    return floored(fitted, weight.dtype)


def attenuated(weight: Array, gains: Array) -> Array:
    """The matrix for an input whose channels are multiplied by gains."""
    if len(gains) != len(weight):
        raise InvalidArgumentError("its gains are not those of its channels")
    return weight / gains[:, None]


def equalized(filter: Array, input_gains: Array | None, output_gains: Array | None) -> Array:
    """The filter for inputs and outputs whose channels are multiplied by gains."""
    if output_gains is not None:
        if len(output_gains) != len(filter):
            raise InvalidArgumentError("its gains are not those of its channels")
        filter = filter * output_gains[:, None, None, None]
    if input_gains is not None:
        gains = input_gains.reshape(-1, 1, filter.shape[1], 1, 1)
        filter = (filter.reshape(len(gains), -1, *filter.shape[1:]) / gains).reshape(filter.shape)
    return filter


def with_room_for_bias(scales: Array, bias: Array, input_scale: Array) -> Array:
    """The bias is an int32 in units of both scales, which tiny weights would make overflow."""
    needed = _finite(np.abs(bias)) / (_LARGEST_BIAS * float(input_scale))
    return np.maximum(scales, needed).astype(scales.dtype)


def integers(weight: Array, scales: Array, axis: int, block_size: int, bits: int) -> Array:
    if block_size:
        steps = _blocks(weight, block_size) / scales.astype(np.float32)[:, None]
        steps = steps.reshape(-1, weight.shape[1])[: len(weight)]
    else:
        steps = weight.astype(np.float32, copy=False) / _along(scales, axis, weight.ndim)
    top = 2 ** (bits - 1)
    return np.rint(steps, steps).clip(-top, top - 1, steps).astype(np.int8, "C")


def corrected_bias(
    bias: Array | None,
    weight: Array,
    rounded: Array,
    scales: Array,
    axis: int,
    means: Array,
    gains: Array | None,
) -> Array:
    """Rounded weights shift each output's mean by their errors times the inputs' means."""
    errors = weight - rounded * _along(scales, axis, weight.ndim)
    by_input = errors.T if axis else errors.reshape(*errors.shape[:2], -1).sum(2)
    groups, rest = divmod(len(means), by_input.shape[1])
    if rest or len(scales) % groups or (gains is not None and len(gains) != len(means)):
        raise InvalidArgumentError("its means are not those of its input's channels")
    means = means if gains is None else means * gains
    grouped = by_input.reshape(groups, -1, by_input.shape[1])
    shift = np.einsum("goc,gc->go", grouped, means.reshape(groups, -1)).ravel()
    return shift if bias is None else bias + shift


def bias_integers(bias: Array, scales: Array) -> Array:
    limit = np.iinfo(np.int32).max
    return np.rint(bias.astype(np.float64) / scales).clip(-limit, limit).astype(np.int32)


def _along(scales: Array, axis: int, rank: int) -> Array:
    return scales.astype(np.float32).reshape(-1, *[1] * (rank - 1 - axis))


def _blocks(weight: Array, size: int) -> Array:
    size = min(size, len(weight))
    padded = np.pad(weight.astype(np.float32, copy=False), ((0, -len(weight) % size), (0, 0)))
    return padded.reshape(-1, size, weight.shape[1])


def _finite(values: Array) -> Array:
    if not np.isfinite(values := values.astype(np.float32)).all():
        raise InvalidArgumentError("its weights hold NaN or infinity")
    return values
