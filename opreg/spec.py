"""What is known of a tensor before its values are."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg.devices import HOST, Device
from opreg.layouts import PLAIN, Layout, Shape, plain


class Spec(NamedTuple):
    """A tensor without its data. `shape` is logical: what NumPy would say, whatever the layout.

    A shape rule returns `Spec(shape, dtype)`, with None for a size that depends on the data.
    """

    shape: Shape
    dtype: np.dtype[Any]
    layout: Layout = PLAIN
    device: Device = HOST
    constant: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def physical_shape(self) -> Shape:
        """The shape of the array that a kernel gets."""
        return self.layout.physical_shape(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.physical_shape) * self.dtype.itemsize

    def in_layout(self, layout: Layout) -> Spec:
        return self._replace(layout=plain(self.ndim) if layout.is_plain else layout)

    def transposed(self, perm: Shape) -> Spec:
        """The same bytes, with their axes renamed."""
        shape = tuple(self.shape[axis] for axis in perm)
        return self._replace(shape=shape, layout=self.layout.transposed(perm))

    def __str__(self) -> str:
        return f"{outline(self)} {self.layout} on {self.device}"


def outline(value: Any) -> str:
    """A spec or an array as `float32[2, 3]`, for messages."""
    if isinstance(value, list | tuple) and not isinstance(value, Spec):
        return f"[{', '.join(map(outline, value))}]"
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "dtype") else repr(value)
