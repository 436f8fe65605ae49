"""Seeing an array in any unblocked layout as lines along one of its axes."""

from math import prod

import numpy as np

from opreg import Spec


def physical_axis(spec: Spec, axis: int) -> int:
    return spec.layout.order.index(axis) if spec.layout.order else axis


def around(array: np.ndarray, first: int, last: int | None = None) -> np.ndarray:
    """View as three axes: those before `first`, those from it to `last`, and those after."""
    stop = (first if last is None else last) + 1
    shape = array.shape
    return array.reshape(prod(shape[:first]), prod(shape[first:stop]), prod(shape[stop:]))
