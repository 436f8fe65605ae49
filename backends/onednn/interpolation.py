"""Resizing, at the sizes where the library's coordinates are the op's."""

import numpy as np

from opreg import Context, Spec
from opreg.backends.onednn.kernel import (
    ARRANGED,
    FAST_LAYOUTS,
    Operand,
    PreparedPrimitive,
    Run,
    kernel,
    require_modest,
)
from opreg.backends.onednn.library import INFERENCE, Algorithm, Refused, Slot
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import Primitive
from opreg.ops.interpolation import linear_sources, nearest_sources

_LEAST_CHANNELS = 16  # fewer would leave vector lanes idle


def _resampling(algorithm: Algorithm, x: Spec, out: Spec) -> PreparedPrimitive:
    if x.shape[1] < _LEAST_CHANNELS:
        raise Refused(f"is for {_LEAST_CHANNELS} channels or more")
    require_modest([x, out], out.shape[2:])

    def describe(slots: list[int], memory: dict[int, Memory]) -> Primitive:
        return Primitive("resampling_forward", slots, INFERENCE, algorithm, None, *memory.values())

    return PreparedPrimitive(describe, [Operand(Slot.SRC, "x", x)], out, FAST_LAYOUTS)


# In bfloat16 the library would flush subnormals.
@kernel("nearest_interp", ARRANGED, ["float32"])
def nearest(ctx: Context, x: Spec, *, size: tuple[int, int]) -> Run:
    """The library goes by a pixel's centre and the op by its corner, so they agree on repeats."""
    for old, new in zip(x.shape[2:], size, strict=True):
        if new % old or (nearest_sources(old, new) != np.arange(new) // (new // old)).any():
            raise Refused("only repeats each pixel a whole number of times")
    return _resampling(Algorithm.NEAREST, x, ctx.outputs[0])


@kernel("bilinear_interp", ARRANGED)
def bilinear(ctx: Context, x: Spec, *, size: tuple[int, int], align_corners: bool) -> Run:
    """At other sizes the library rounds its weights otherwise."""
    sizes = list(zip(x.shape[2:], size, strict=True))
    if align_corners or any(new % old or (new // old).bit_count() > 1 for old, new in sizes):
        raise Refused("only enlarges by powers of two, without align_corners")
    resample = _resampling(Algorithm.LINEAR, x, ctx.outputs[0])

    def run(ctx: Context, array: np.ndarray) -> np.ndarray:
        out = resample(ctx, array)
        _blend_border(array, out)
        _blend_border(array.swapaxes(-3, -2), out.swapaxes(-3, -2))
        return out

    return run


def _blend_border(x: np.ndarray, out: np.ndarray) -> None:
    """The op's top rows blend in the second with a weight of zero, and the library's do not.

    That shows only where it is not finite. Each array ends in rows, columns and channels.
    """
    is_finite = np.isfinite(x[..., min(1, x.shape[-3] - 1), None, :, :])
    if not is_finite.all():
        left, right, _ = linear_sources(x.shape[-2], out.shape[-2], False, x.dtype)
        top = out[..., : out.shape[-3] // x.shape[-3] // 2, :, :]
        np.copyto(top, np.nan, "unsafe", ~(is_finite[..., left, :] & is_finite[..., right, :]))
