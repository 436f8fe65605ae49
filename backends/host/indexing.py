"""Ops that pick rows or elements."""

from math import prod
from typing import Any

import numpy as np

from opreg import Context, Spec, ops
from opreg.backends.host.kernel import CheckedRun, kernel
from opreg.codegen import Code, generated, vector_bytes
from opreg.ops.indexing import checked

_SIZES = (8, 4, 2, 1)


class _Take(CheckedRun):
    def __init__(self, ctx: Context, op: str, x: Spec, indices: Spec, axis: int) -> None:
        self._op, self._length, self._wraps = op, x.shape[axis], op == "gather"
        row_bytes, out = prod(x.shape[axis + 1 :]) * x.dtype.itemsize, ctx.outputs[0]
        size = next(size for size in _SIZES if row_bytes % size == 0)
        numbers = indices.size, self._length, row_bytes // size, self._length * self._wraps
        function = _take(size, indices.dtype)
        super().__init__(ctx, function, out.nbytes // row_bytes, out.nbytes // 4, *numbers)

    def arrays(self, *inputs: Any) -> Any:
        return inputs if self._wraps else inputs[::-1]

    def refuse(self, *inputs: Any) -> None:
        checked(self._op, self.arrays(*inputs)[1], self._length, self._wraps)


@kernel(ops.gather, "take", "PLAIN", args=None)
def gather(ctx: Context, x: Spec, indices: Spec, *, axis: int) -> _Take:
    return _Take(ctx, "gather", x, indices, axis)


@kernel(ops.embedding, "take", "PLAIN", args=None)
def embedding(ctx: Context, indices: Spec, weight: Spec) -> _Take:
    return _Take(ctx, "embedding", weight, indices, 0)


@generated
def _take(code: Code, size: int, index_dtype: np.dtype[Any]) -> None:
    """A task is a row of the result, which has `width` words of `size` bytes."""
    x, indices, out, fault = map(code.array, (f"u{size}", index_dtype, f"u{size}", bool))
    (count, length, width, wrap), code.lanes = code.numbers(4), vector_bytes() // size
    for outer in code.range(code.start // count, (code.stop + count - 1) // count):
        first = outer * count
        for at in code.range(
            np.maximum(code.start - first, 0), np.minimum(code.stop - first, count)
        ):
            index = indices[at].astype(np.int64)
            index = np.where(index < 0, index + wrap, index)
            source, target = x + (outer * length + index) * width, out + (first + at) * width
            with code.when(~index.is_index_of(length), likely=False):
                fault[0] = True
            with code.when(index.is_index_of(length)):
                for word in code.range(0, whole := width & -code.lanes, code.lanes):
                    target.store(word, source.load(word))
                for word in code.range(whole, width):
                    target[word] = source[word]
