"""Taking a detour a few images at a time, so that its copies stay in the cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opreg import Context, Spec
from opreg.backends.onednn.kernel import DETOURS, Describe, Fitted, Operand, Role, Run
from opreg.backends.onednn.library import dnnl

_BYTES_PER_THREAD = 2**21


def cache_budget() -> int:
    """The bytes that one primitive can leave in the cache for the next."""
    return _BYTES_PER_THREAD * dnnl.threads


def fit_images(describe: Describe, inputs: Sequence[Operand | None], out: Spec) -> Run:
    """As `Fitted`, for a primitive that treats each image of its data by itself."""
    whole, batch = Fitted(describe, inputs, out, DETOURS), out.shape[0]
    if batch == 1 or not whole.takes_detour:
        return whole
    images = {at: each for at, each in enumerate(inputs) if each and each.role is Role.DATA}
    total = out.nbytes + sum(each.spec.nbytes for each in images.values())
    step = max(batch * cache_budget() // total, 1)
    is_cached = any(each.spec.constant for each in images.values())  # as a whole, on the constant
    if step >= batch or is_cached:
        return whole

    def fit(count: int) -> Fitted:
        operands = list(inputs)
        for at, each in images.items():
            operands[at] = replace(each, spec=_first(count, each.spec), is_part=True)
        return Fitted(describe, operands, _first(count, out), DETOURS)

    by_count = {count: fit(count) for count in {step, batch % step or step}}

    def run(ctx: Context, *arrays: Any) -> np.ndarray:
        result = ctx.output()
        for start in range(0, batch, step):
            part = slice(start, start + step)
            given = [array[part] if at in images else array for at, array in enumerate(arrays)]
            by_count[min(step, batch - start)].into(result[part], ctx, given)
        return result

    return run


def _first(count: int, images: Spec) -> Spec:
    return images._replace(shape=(count, *images.shape[1:]))
