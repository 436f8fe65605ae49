"""Arithmetic by NumPy's ufuncs, on several threads where the arrays are large."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg import Arg, Context, Key, Spec, register_kernel
from opreg.backends.cpu.threads import SILENT, for_slices

Run = Callable[[Context, np.ndarray, np.ndarray], np.ndarray]

_SMALL = 1 << 14  # up to here, NumPy's allocation is the cheapest


def _single_values_as_they_are(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """One value broadcasts against any layout."""
    return Arg(layout="PLAIN") if spec.size == 1 else None


def _gives_images(ctx: Context, x: Spec, y: Spec) -> str | None:
    return None if ctx.outputs[0].ndim == 4 else "needs a result of rank 4"


def _channels_last(array: np.ndarray) -> np.ndarray:
    """An operand of lower rank arrives plain."""
    if array.ndim == 4:
        return array
    return array.reshape((1,) * (4 - array.ndim) + array.shape).transpose(0, 2, 3, 1)


def _register(ufunc: np.ufunc) -> None:
    def prepare(ctx: Context, x: Spec, y: Spec) -> Run:
        if ctx.outputs[0].size > _SMALL:
            return lambda ctx, x, y: for_slices(ufunc, ctx.output(), x, y)
        silent = SILENT.copy
        return lambda ctx, x, y: silent().run(ufunc, x, y)

    def channels_last(ctx: Context, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return for_slices(ufunc, ctx.output(), _channels_last(x), _channels_last(y))

    op = ufunc.__name__
    register_kernel(
        op, "cpu", "ELEMENTWISE", name="elementwise", args=_single_values_as_they_are, prepares=True
    )(prepare)
    register_kernel(op, "cpu", name="broadcast", prepares=True)(prepare)
    register_kernel(op, "cpu", "NHWC", name="broadcast", supports=_gives_images)(channels_last)


for _ufunc in (np.add, np.subtract, np.multiply, np.divide):
    _register(_ufunc)
