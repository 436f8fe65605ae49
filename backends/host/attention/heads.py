"""The arguments that both ways of computing attention take, and the arithmetic that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.host.vectors import decay, lanes_of
from opreg.codegen import Code, Number, Pointer
from opreg.dtypes import sum_dtype

DType = np.dtype[Any]


class Matrix(NamedTuple):
    start: Pointer
    pitch: Number

    def row(self, at: Number) -> Pointer:
        return self.start + at * self.pitch


class Head(NamedTuple):
    query: Matrix
    key: Matrix
    value: Matrix
    out: Matrix
    mask: Any
    keys: Number  # that are valid
    diagonal: Number  # the last key that the first query sees, if that is valid

    def seen_before(self, query: Number) -> Number:
        """How many keys the queries before this one see."""
        return np.minimum(self.keys, self.diagonal + query)


class Arguments:
    def __init__(self, code: Code, dtype: DType, mask_dtype: DType | None) -> None:
        self._code, self.real, code.lanes = code, sum_dtype(dtype), lanes_of(dtype)
        inputs = [code.array(dtype) for _ in range(3)]
        mask = None if mask_dtype is None else code.array(mask_dtype)
        self._lengths, out, self._fault = code.array(np.int64), code.array(dtype), code.array(bool)
        self._arrays = [(array, code.numbers(3)) for array in (*inputs, out, mask)]
        self._heads, self._sharing, self.queries, self._capacity = code.numbers(4)
        self.depth, self.value_depth = code.numbers(2)
        self._length_step, self._is_causal, self._ends_together = code.numbers(3)
        self.scale, self._softcap = code.number(self.real), code.number(self.real)

    def head(self, number: Number) -> Head:
        """They are numbered through the batch."""
        sequence, head = number.unravel(self._heads)
        group = head.unravel(self._sharing)[0]
        matrices: list[Any] = [
            array and Matrix(array + (sequence * strides[0] + at * strides[1]), strides[2])
            for (array, strides), at in zip(
                self._arrays, (head, group, group, head, head), strict=True
            )
        ]
        length = self._lengths[sequence * self._length_step]
        is_valid = length.is_index_of(self._capacity + 1)
        with self._code.when(~is_valid, likely=False):
            self._fault[0] = True
        keys = np.where(is_valid, length, 0)
        diagonal = np.where(self._ends_together != 0, keys - self.queries, 0)
        return Head(*matrices, keys, np.where(self._is_causal != 0, diagonal, keys))  # type: ignore[call-arg]

    def capped(self, scores: Number) -> Number:
        return self._softcap * np.tanh(scores / self._softcap)


def masked(scores: Number, mask: Number, dtype: DType) -> Number:
    """`dtype` is the mask's own."""
    return np.where(mask, scores, -np.inf) if dtype.kind == "b" else scores + mask


def rebased(old_top: Number, top: Number) -> tuple[Callable[[Number], Number], Number]:
    """From a score to its weight under a new maximum, and the factor for the earlier weights."""
    shift = np.where(top == -np.inf, 0, top)
    return lambda scores: decay(scores - shift), decay(old_top - shift)


def share_of(total: Number) -> Number:
    """A query that sees no key gives 0."""
    return np.where(total == 0, 0, 1 / total)
