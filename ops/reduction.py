"""Sums, products and extremes over axes. Results keep the dtype, so integers wrap around."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS, INTEGERS, as_dtype, is_inexact, sum_dtype
from opreg.op import Attrs, Choice, F
from opreg.ops import checks
from opreg.ops.checks import Ints
from opreg.ops.composing import Call, rounded, widened, zeros
from opreg.ops.precision import in_float64
from opreg.ops.sampling import DType, Rng, contested, values
from opreg.tensors import TensorLike

Axes = tuple[int, ...]

_NUMBERS = (*INTEGERS, *FLOATS)


def _normalize(x: Spec, *, axes: Any, keepdims: Any) -> Attrs:
    """The axes are listed, in order."""
    listed = range(x.ndim) if axes is None else sorted(checks.axes(axes, x.ndim))
    return {"axes": tuple(listed), "keepdims": checks.flag("keepdims", keepdims)}


def reduced_shape(shape: Axes, axes: Axes, keepdims: bool) -> Axes:
    return tuple(1 if at in axes else n for at, n in enumerate(shape) if keepdims or at not in axes)


def lowest_and_highest(dtype: DType) -> tuple[Any, Any]:
    if is_inexact(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def total(x: np.ndarray, *, axes: Axes, keepdims: bool) -> np.ndarray:
    # NumPy sums pairwise along the last axes alone; along others, errors would pile up.
    piles_up = is_inexact(x.dtype) and axes != tuple(range(x.ndim - len(axes), x.ndim))
    sums = x.sum(axes, np.float64 if piles_up else x.dtype, keepdims=keepdims)
    return sums.astype(x.dtype, copy=False)


def mean(x: np.ndarray, *, axes: Axes, keepdims: bool) -> np.ndarray:
    count = prod(x.shape[axis] for axis in axes)
    if is_inexact(x.dtype):
        return total(x, axes=axes, keepdims=keepdims) / count
    sums = x.sum(axes, keepdims=keepdims)
    return (np.sign(sums) * (np.abs(sums) // max(count, 1))).astype(x.dtype)


def product(x: np.ndarray, *, axes: Axes, keepdims: bool) -> np.ndarray:
    return x.prod(axes, x.dtype, keepdims=keepdims)


def largest(x: np.ndarray, *, axes: Axes, keepdims: bool) -> np.ndarray:
    return x.max(axes, keepdims=keepdims, initial=lowest_and_highest(x.dtype)[0])


def smallest(x: np.ndarray, *, axes: Axes, keepdims: bool) -> np.ndarray:
    return x.min(axes, keepdims=keepdims, initial=lowest_and_highest(x.dtype)[1])


def _spread(call: Call, x: Any, reduced: Any, axes: Any) -> Any:
    """Each value of a reduction, in the places of the elements that it came from."""
    kept = reduced_shape(x.shape, **_normalize(x, axes=axes, keepdims=True))
    return call("expand", call("reshape", reduced, kept), x.shape)


def _sum_gradient(call: Call, x: Any, out_grad: Any, axes: Any) -> Any:
    return _spread(call, x, out_grad, axes)


def _mean_gradient(call: Call, x: Any, out_grad: Any, axes: Any) -> Any:
    share = prod(out_grad.shape) / max(prod(x.shape), 1)
    return _spread(
        call, x, rounded(call, call("multiply", widened(call, out_grad), share), x), axes
    )


def _extreme_gradient(call: Call, x: Any, out: Any, out_grad: Any, axes: Any) -> Any:
    """Elements that tie get equal shares."""
    wide = sum_dtype(as_dtype(x.dtype))
    won = call("cast", call("equal", x, _spread(call, x, out, axes)), wide)
    shares = call("divide", won, call("reduce_sum", won, axes, True))
    return rounded(call, call("multiply", shares, _spread(call, x, out_grad, axes)), x)


def _product_gradient(call: Call, x: Any, out_grad: Any, axes: Any) -> Any:
    """The product of the others, which is 0 if any of them is."""
    is_zero = call("cast", call("equal", x, 0), x.dtype)
    factors = call("add", x, is_zero)
    others = call("divide", call("reduce_prod", factors, axes, True), factors)
    counts = call("equal", call("reduce_sum", is_zero, axes, True), is_zero)
    others = call("where", counts, others, zeros(call, (), x.dtype))
    return call("multiply", others, _spread(call, x, out_grad, axes))


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype))
    yield Sample(values(rng, dtype, 2, 0, 3), axes=1)
    yield Sample(values(rng, dtype, 2, 3), axes=())
    yield Sample(values(rng, dtype, 3, 17), axes=-1, keepdims=True)
    yield Sample(values(rng, dtype, 2, 17, 3, 2), axes=(2, 0))
    if is_inexact(dtype):
        yield Sample(contested(rng, dtype, 9, 2), axes=1)


def _reduction(
    function: Callable[..., Any], gradient: Callable[..., Any], dtypes: Sequence[str] = _NUMBERS
) -> Callable[[F], F]:
    return define_op(
        inputs=["x"],
        dtypes=dtypes,
        normalize=_normalize,
        infer=lambda x, **attrs: Spec(reduced_shape(x.shape, **attrs), x.dtype),
        reference=in_float64(function),
        gradient=gradient,
        samples=_samples,
    )


@_reduction(total, _sum_gradient)
def reduce_sum(
    x: TensorLike, axes: Ints | None = None, keepdims: bool = False, **choice: Unpack[Choice]
) -> Tensor:
    """The sum over `axes`. None stands for all of them, and `()` for none."""


@_reduction(mean, _mean_gradient)
def reduce_mean(
    x: TensorLike, axes: Ints | None = None, keepdims: bool = False, **choice: Unpack[Choice]
) -> Tensor:
    """The mean over `axes`, which for integers is rounded toward 0. That of no floats is NaN."""


@_reduction(product, _product_gradient)
def reduce_prod(
    x: TensorLike, axes: Ints | None = None, keepdims: bool = False, **choice: Unpack[Choice]
) -> Tensor:
    """The product over `axes`."""


@_reduction(largest, _extreme_gradient, ("bool", *_NUMBERS))
def reduce_max(
    x: TensorLike, axes: Ints | None = None, keepdims: bool = False, **choice: Unpack[Choice]
) -> Tensor:
    """The maximum over `axes`, or `any` for bool. NaN wins; no elements give the lowest value."""


@_reduction(smallest, _extreme_gradient, ("bool", *_NUMBERS))
def reduce_min(
    x: TensorLike, axes: Ints | None = None, keepdims: bool = False, **choice: Unpack[Choice]
) -> Tensor:
    """The minimum over `axes`, or `all` for bool. NaN wins; no elements give the highest value."""


def axis_and_flags(x: Spec, *, axis: Any, **flags: Any) -> Attrs:
    checked = {name: checks.flag(name, value) for name, value in flags.items()}
    return {"axis": checks.axis("axis", axis, x.ndim), **checked}


def running_total(x: np.ndarray, *, axis: int, exclusive: bool, reverse: bool) -> np.ndarray:
    out = np.zeros_like(x)
    terms, sums = (np.moveaxis(each, axis, 0)[:: -1 if reverse else 1] for each in (x, out))
    if exclusive:
        terms, sums = terms[:-1], sums[1:]
    sums[...] = terms.cumsum(0, np.float64 if is_inexact(x.dtype) else x.dtype)
    return out


def _cumsum_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 2, 0))
    yield Sample(values(rng, dtype, 1), exclusive=True)
    yield Sample(values(rng, dtype, 3, 67))
    yield Sample(values(rng, dtype, 2, 5, 3), axis=1, exclusive=True, reverse=True)


@define_op(
    inputs=["x"],
    dtypes=_NUMBERS,
    normalize=axis_and_flags,
    infer=lambda x, **attrs: x,
    reference=in_float64(running_total),
    gradient=lambda call, out_grad, reverse, **attrs: call(
        "cumsum", out_grad, reverse=not reverse, **attrs
    ),
    samples=_cumsum_samples,
)
def cumsum(
    x: TensorLike,
    axis: int = -1,
    exclusive: bool = False,
    reverse: bool = False,
    **choice: Unpack[Choice],
) -> Tensor:
    """Running sums, from the end if `reverse`. If `exclusive`, each leaves out its own element."""
