"""Rotary position embedding."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Choice
from opreg.ops import checks
from opreg.ops.composing import Call, rounded, summed_to, widened
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike


def _specs(x: Spec, cos: Spec, sin: Spec, *, interleaved: bool) -> Spec:
    fits = x.ndim and cos.ndim and 2 * cos.shape[-1] <= x.shape[-1]
    checks.expect(fits, f"cos at most half as wide as x of shape {x.shape}", f"shape {cos.shape}")
    checks.broadcasts("cos", cos, (*x.shape[:-1], cos.shape[-1]))
    checks.shape("sin", sin, cos.shape)
    checks.dtype("cos", cos, x.dtype, np.float32)
    checks.dtype("sin", sin, cos.dtype)
    return x


def _members(pairs: int, interleaved: bool) -> tuple[slice, slice]:
    """Where the first and the second members of the pairs lie."""
    if interleaved:
        return slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    return slice(0, pairs, 1), slice(pairs, 2 * pairs, 1)


def rotated(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, *, interleaved: bool) -> np.ndarray:
    first, second = _members(cos.shape[-1], interleaved)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out


def _halves(call: Call, x: Any, pairs: int, interleaved: bool) -> list[Any]:
    x = widened(call, x)
    return [call("slice", x, at.start, at.stop, at.step, -1) for at in _members(pairs, interleaved)]


def _turned(call: Call, a: Any, b: Any, cos: Any, sin: Any) -> list[Any]:
    return [
        call("subtract", call("multiply", a, cos), call("multiply", b, sin)),
        call("add", call("multiply", a, sin), call("multiply", b, cos)),
    ]


def _parts(call: Call, x: Any, cos: Any, sin: Any, *, interleaved: bool) -> Any:
    pairs = cos.shape[-1]
    a, b = _halves(call, x, pairs, interleaved)
    pieces = _turned(call, a, b, cos, sin)
    if interleaved:
        columns = [call("reshape", piece, (*piece.shape, 1)) for piece in pieces]
        pieces = [call("reshape", call("concat", columns, -1), (*x.shape[:-1], 2 * pairs))]
    if 2 * pairs < x.shape[-1]:
        pieces.append(call("slice", x, 2 * pairs, None, axes=-1))
    return rounded(call, call("concat", pieces, -1), x)


def _gradients(
    call: Call, x: Any, cos: Any, sin: Any, out_grad: Any, interleaved: bool
) -> tuple[Any, ...]:
    a, b = _halves(call, x, cos.shape[-1], interleaved)
    grads = _halves(call, out_grad, cos.shape[-1], interleaved)
    tables = _turned(call, grads[0], grads[1], a, call("multiply", b, -1))
    return (
        call("rotary_embedding", out_grad, cos, call("multiply", sin, -1), interleaved),
        *(rounded(call, summed_to(call, grad, cos.shape), cos) for grad in tables),
    )


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    for interleaved in (False, True):
        for shape, table in (
            ((2,), (1,)),
            ((0, 4), (2,)),
            ((2, 3, 5, 34), (5, 17)),
            ((2, 3, 2, 9), (2, 1, 2, 3)),
        ):
            tables = values(rng, np.float32 if interleaved else dtype, 2, *table)
            yield Sample(values(rng, dtype, *shape), *tables, interleaved=interleaved)


@define_op(
    inputs=["x", "cos", "sin"],
    dtypes=FLOATS,
    normalize=lambda *specs, interleaved: {"interleaved": checks.flag("interleaved", interleaved)},
    infer=_specs,
    reference=in_float64(rotated),
    decompose=_parts,
    gradient=_gradients,
    samples=_samples,
)
def rotary_embedding(
    x: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    interleaved: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """Turn pairs `(a, b)` along the last axis into `(a * cos - b * sin, a * sin + b * cos)`.

    `cos` and `sin` are `[..., pairs]`, and their other axes broadcast to those of `x`. Pair `i` is
    elements `i` and `i + pairs`, or if `interleaved`, `2i` and `2i + 1`. Further ones are copied.
    """
