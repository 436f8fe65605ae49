"""The methods of a tensor that are other spellings of ops, named as in the array API standard."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.errors import InvalidTypeError
from opreg.tensors import hooks


def _call(op: str, /, *inputs: Any, **attrs: Any) -> Any:
    return hooks.dispatch(f"opreg::{op}", *inputs, **attrs)


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(self: Any, axis: Any = None, *, keepdims: bool = False, **numpys: Any) -> Any:
        if numpys:  # `np.sum(tensor)` calls this with `out=`, and gives a NumPy array
            return getattr(self.numpy(), name)(axis, keepdims=keepdims, **numpys)
        return _call(f"reduce_{name}", self, axis, keepdims)

    return reduce


class Methods:
    """Each gives a new tensor, and never a view."""

    __slots__ = ()

    sum, mean, prod = _reduction("sum"), _reduction("mean"), _reduction("prod")
    max, min = _reduction("max"), _reduction("min")

    def __neg__(self) -> Any:
        return _call("negative", self)

    def __abs__(self) -> Any:
        return _call("abs", self)

    def __pow__(self, exponent: Any) -> Any:
        return _call("pow", self, exponent)

    def __rpow__(self, base: Any) -> Any:
        return _call("pow", base, self)

    def reshape(self, shape: int | Sequence[int], /, *sizes: int) -> Any:
        return _call("reshape", self, shape if isinstance(shape, Sequence) else (shape, *sizes))

    def astype(self, dtype: Any) -> Any:
        return _call("cast", self, dtype)

    @property
    def T(self: Any) -> Any:
        return _call("transpose", self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self: Any) -> Any:
        return _call("transpose", self, (*range(self.ndim - 2), -1, -2))

    def __getitem__(self: Any, index: Any) -> Any:
        """By integers, slices, None and `...`, or along the first axis by an array of integers."""
        if isinstance(index, list | np.ndarray | Methods):
            return _call("gather", self, index)
        sizes, parts, shape = iter(self.shape), [], []
        for item in _spelled_out(index if isinstance(index, tuple) else (index,), self.ndim):
            if item is None:
                shape.append(1)
            elif isinstance(item, slice):
                parts.append(item)
                shape.append(len(range(next(sizes))[item]))
            else:
                at = _position(item, next(sizes))
                parts.append(slice(at, at + 1))
        bounds = [(part.start, part.stop, part.step or 1) for part in parts]
        sliced = _call("slice", self, *zip(*bounds, strict=True)) if parts else self
        return sliced if parts and sliced.shape == tuple(shape) else sliced.reshape(shape)


def _spelled_out(index: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    """With an item for every axis."""
    ellipses = [at for at, item in enumerate(index) if item is ...]
    unnamed = rank - sum(item is not None and item is not ... for item in index)
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for a tensor of rank {rank}")
    at = ellipses[0] if ellipses else len(index)
    return (*index[:at], *[slice(None)] * unnamed, *index[at + 1 :])


def _position(item: Any, size: int) -> int:
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise InvalidTypeError(
            f"expected integers, slices, None or ... as an index, got {type(item).__name__}; "
            "ops.gather reads along any axis"
        )
    if not -size <= (at := operator.index(item)) < size:
        raise IndexError(f"index {at} is out of range for an axis of size {size}")
    return at % size
