"""Whether two results agree."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opreg.devices.core import Device, outline
from opreg.dtypes import FLOATS, as_dtype, is_inexact, narrowed

Tolerances = Mapping[Any, tuple[float, float]]

# (rtol, atol), where atol is a share of the largest expected magnitude. The 16-bit types get one
# unit in the last place, which is what summing in float32 and rounding once can differ by.
TOLERANCES: Tolerances = {
    "float16": (2**-10, 1e-5),
    "bfloat16": (2**-7, 1e-5),
    "float32": (1e-5, 1e-5),
    "float64": (1e-12, 1e-12),
    "complex64": (1e-5, 1e-5),
    "complex128": (1e-12, 1e-12),
}
# As `TOLERANCES`: what rounding a few times more, or summing in another order, can come to.
ROUNDING: Tolerances = {
    "float16": (0, 2**-8),
    "bfloat16": (0, 2**-5),
    "float32": (0, 1e-4),
    "float64": (0, 1e-10),
    "complex64": (0, 1e-4),
    "complex128": (0, 1e-10),
}
_FLOAT16_STEP = float(np.finfo(np.float16).smallest_subnormal)


def narrowing(device: Device) -> dict[str, tuple[float, float]]:
    """For each float that the device holds in a narrower one, the rounding of that."""
    held = {name: device.held_as(np.dtype(name)) for name in FLOATS}
    narrower = {name: x for name, x in held.items() if x is not None and not np.can_cast(name, x)}
    return {name: ROUNDING[x.name] for name, x in narrower.items()}


def saturated(array: np.ndarray, device: Device) -> np.ndarray:
    """Floats as they come back from a device that holds them in a narrower dtype."""
    held = device.held_as(array.dtype)
    if held is None or array.dtype.name not in narrowing(device):
        return array
    return narrowed(array, held).astype(array.dtype)


def mismatch(
    got: Any, want: Any, tolerances: Tolerances | None = None, slack: Any = 0
) -> str | None:
    """None if shape and dtype are equal and the values are close; otherwise how they differ.

    `slack` is a further error that each element may have. Where it is infinite, anything passes.
    """
    got, want = np.asarray(got), np.asarray(want)
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"expected {outline(want)}, got {outline(got)}"
    given = {as_dtype(dtype).name: bounds for dtype, bounds in (tolerances or {}).items()}
    rtol, atol = {**TOLERANCES, **given}.get(want.dtype.name, (0, 0))
    if rtol or atol or is_inexact(want.dtype):
        floor = _FLOAT16_STEP if want.dtype == np.float16 else 0
        got, want = _precise(got), _precise(want)
        bound = max(atol * _scale(want), floor) + np.where(np.isinf(slack), 0, slack)
        wrong = ~np.isclose(got, want, rtol, bound, equal_nan=True)
    else:
        wrong = got != want
        if np.any(slack):
            wrong &= np.abs(_precise(got) - _precise(want)) >= np.where(slack, slack + 0.5, 0)
    wrong &= ~np.isinf(slack)
    if not wrong.any():
        return None
    first = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum()} of {wrong.size} values differ (rtol {rtol:g}, atol {atol:g} of the "
        f"largest); the first at {first}: expected {want[first]}, got {got[first]}"
    )


@np.errstate(invalid="ignore")
def relative_error(got: Any, want: Any) -> float:
    """The largest difference, as a share of the largest expected magnitude."""
    got, want = _precise(np.asarray(got)), _precise(np.asarray(want))
    if got.shape != want.shape:
        return np.inf
    differ = (got != want) & ~(np.isnan(got) & np.isnan(want))
    largest = np.nan_to_num(np.abs(got - want)[differ], nan=np.inf, posinf=np.inf).max(initial=0)
    return float(largest / (_scale(want) or 1))


def _precise(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _scale(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))
