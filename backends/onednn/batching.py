"""Reordering a few images at a time, so that the copies stay in the cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.onednn.kernel import FAST_LAYOUTS, Describe, Operand, PreparedPrimitive, Role
from opreg.backends.onednn.library import dnnl

_BYTES_PER_THREAD = 2**21  # that one primitive can leave in the cache for the next


class BatchedPrimitive(PreparedPrimitive):
    """For a primitive that treats each image of its data by itself."""

    def __init__(self, describe: Describe, inputs: Sequence[Operand | None], out: Spec) -> None:
        super().__init__(describe, inputs, out, FAST_LAYOUTS)
        batch, self._by_count = out.shape[0], dict[int, PreparedPrimitive]()
        if batch == 1 or not self.reorders_data:
            return
        images = {at: each for at, each in enumerate(inputs) if each and each.role is Role.DATA}
        total = out.nbytes + sum(each.spec.nbytes for each in images.values())
        self._images, self._step = images, max(batch * _BYTES_PER_THREAD * dnnl.threads // total, 1)
        is_cached = any(each.spec.constant for each in images.values())  # whole, on the constant
        if self._step >= batch or is_cached:
            return
        for count in {self._step, batch % self._step or self._step}:
            operands = list(inputs)
            for at, each in images.items():
                operands[at] = replace(each, spec=_first(count, each.spec), is_part=True)
            self._by_count[count] = PreparedPrimitive(
                describe, operands, _first(count, out), FAST_LAYOUTS
            )

    def into(self, out: np.ndarray, ctx: Context, arrays: Sequence[Any]) -> np.ndarray:
        if not self._by_count:
            return super().into(out, ctx, arrays)
        for start in range(0, len(out), self._step):
            part = slice(start, start + self._step)
            given = [
                array[part] if at in self._images else array for at, array in enumerate(arrays)
            ]
            self._by_count[len(out[part])].into(out[part], ctx, given)
        return out


def _first(count: int, images: Spec) -> Spec:
    return images._replace(shape=(count, *images.shape[1:]))
