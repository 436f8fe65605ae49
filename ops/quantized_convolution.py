"""Fused, quantised convolution: integers multiplied exactly, then scaled back to real numbers."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any, Unpack

import numpy as np

from opreg import InvalidArgumentError, KernelNotFoundError, Sample, Spec, Tensor, define_op
from opreg.dtypes import as_dtype
from opreg.op import Attrs, Choice, Expr
from opreg.ops import checks, convolution
from opreg.ops.activation import ACTIVATIONS
from opreg.ops.checks import Ints
from opreg.ops.sampling import DType, Rng, geometries, pick, values
from opreg.tensors import TensorLike

# For the dtypes of x and of the filter, those that the output may have.
OUT_DTYPES = {
    ("float32", "int16"): ("float32", "float16"),
    ("float32", "int8"): ("float32", "int8"),
    ("float32", "float32"): ("float32",),
    ("float16", "int16"): ("float32", "float16"),
    ("float16", "int8"): ("float16", "int8"),
    ("int8", "int8"): ("float32", "float16", "int8"),
}
ACT_TYPES = {
    0: None,
    1: "relu",
    2: "sigmoid",
    3: "tanh",
    4: "gelu",
    5: "leaky_relu",
    14: "hard_swish",
    15: "hard_sigmoid",
    16: "swish",
    17: "relu6",
}
MAX_TENSOR_LENGTH = 6


def levels(dtype: Any) -> int:
    """The integer that stands for the largest magnitude: 127 or 32767."""
    return int(np.iinfo(dtype).max)


def max_tensor(largest: Any) -> np.ndarray:
    """A max tensor that stands for the magnitude `largest`."""
    return np.full(MAX_TENSOR_LENGTH, largest, np.float32)


@np.errstate(all="ignore")
def multiplier(largest: Any, dtype: Any) -> np.ndarray:
    """The float32 factor from real values to integers; 0 where `largest` is too small for one."""
    factor = np.float32(levels(dtype)) / np.asarray(largest, np.float32)
    return np.where(np.isfinite(factor), factor, np.float32(0))


@np.errstate(over="ignore")
def quantize(real: np.ndarray, largest: Any, dtype: Any) -> np.ndarray:
    """Finite values as integers, rounded to nearest even and saturating beyond `largest`."""
    scaled = real.astype(np.float32, copy=False) * multiplier(largest, dtype)
    return np.clip(np.rint(scaled), -levels(dtype), levels(dtype)).astype(dtype)


def quantize_filter(
    op: str, filter: np.ndarray, dtype: Any, per_channel: bool
) -> tuple[np.ndarray, np.ndarray]:
    """A filter as integers, and its largest magnitude: one in all, or one per output channel."""
    real = filter.astype(np.float32, order="C", copy=False)
    maxima = np.abs(real).max(axis=(1, 2, 3) if per_channel else None, initial=0)
    require_finite(op, "the weights", maxima)
    return quantize(real, maxima.reshape(-1, 1, 1, 1), dtype), maxima


def require_finite(op: str, name: str, real: Any) -> None:
    if not np.isfinite(real).all():
        raise InvalidArgumentError(
            f"[{op}] expected finite values to quantise, got NaN or infinity in {name}"
        )


def require_magnitudes(op: str, name: str, entries: np.ndarray) -> None:
    valid = np.isfinite(entries) & (entries >= 0)
    if not valid.all():
        raise InvalidArgumentError(
            f"[{op}] expected finite entries of 0 or more in {name}, got {entries[~valid][0]}"
        )


def _normalize(x: Spec, x_max: Spec | None, filter: Spec, *_: Spec | None, **attrs: Any) -> Attrs:
    """As for conv2d, with `out_dtype` a dtype."""
    out_dtype = attrs["out_dtype"]
    return convolution.normalize(x, filter, **attrs) | {
        "act_type": checks.integer("act_type", attrs["act_type"], -checks.MAX_EXTENT),
        "act_param": checks.number("act_param", attrs["act_param"]),
        "out_dtype": x.dtype if out_dtype is None else as_dtype(out_dtype),
    }


def _require_implemented(x: DType, filter: DType, out: DType, act_type: int) -> None:
    if out.name not in OUT_DTYPES.get((x.name, filter.name), ()):
        rows = (f"{a}, {b} -> {' or '.join(outs)}" for (a, b), outs in OUT_DTYPES.items())
        raise KernelNotFoundError(
            f"x in {x}, filter in {filter} and out in {out} is not implemented; "
            f"these are: {'; '.join(rows)}"
        )
    if act_type not in ACT_TYPES:
        known = ", ".join(f"{number} ({name or 'linear'})" for number, name in ACT_TYPES.items())
        raise KernelNotFoundError(f"act_type {act_type} is not implemented; these are: {known}")


def activation_of(act_type: int, act_param: float) -> Expr:
    """`act_param` is the slope of an activation that has one."""
    if not (name := ACT_TYPES[act_type]):
        return Expr.input(0)
    op = ACTIVATIONS[name].op
    return Expr.apply(op, Expr.input(0), **dict.fromkeys(op.attrs[:1], act_param))


def _specs(
    x: Spec,
    x_max: Spec | None,
    filter: Spec,
    filter_max: Spec | None,
    bias: Spec | None,
    branch: Spec | None,
    branch_max: Spec | None,
    scale_max: Spec | None,
    out_max_in: Spec | None,
    **attrs: Any,
) -> tuple[Spec, Spec]:
    out = checks.output(convolution.output_shape(x, filter, attrs), attrs["out_dtype"])
    _require_implemented(x.dtype, filter.dtype, out.dtype, attrs["act_type"])
    for name, maxima, scaled in (
        ("x_max", x_max, x),
        ("filter_max", filter_max, filter),
        ("branch_max", branch_max, branch),
        ("out_max_in", out_max_in, None),
    ):
        if maxima is not None:
            is_list = maxima.ndim == 1 and maxima.size
            checks.expect(is_list, f"{name} of rank 1 and not empty", f"shape {maxima.shape}")
            checks.dtype(name, maxima, np.float32)
        elif scaled is not None:
            checks.expect(scaled.dtype.kind != "i", f"{name} beside {scaled.dtype} values", None)
    for name, per_channel in (("bias", bias), ("scale_max", scale_max)):
        checks.shape(name, per_channel, out.shape[1:2])
        checks.dtype(name, per_channel, np.float32)
    if filter.dtype == np.float32:
        checks.expect(scale_max is None, "no scale_max with a float32 filter", "one")
    checks.shape("branch", branch, out.shape)
    checks.dtype("branch", branch, out.dtype, x.dtype)
    return out, Spec((MAX_TENSOR_LENGTH,), np.dtype(np.float32))


@np.errstate(all="ignore")
def _reference(
    x: np.ndarray,
    x_max: np.ndarray | None,
    filter: np.ndarray,
    filter_max: Any,
    bias: np.ndarray | None,
    branch: np.ndarray | None,
    branch_max: Any,
    scale_max: np.ndarray | None,
    out_max_in: np.ndarray | None,
    *,
    act_type: int,
    act_param: float,
    out_dtype: DType,
    **attrs: Any,
) -> tuple[np.ndarray, np.ndarray]:
    for name, entries in (
        ("x_max", x_max),
        ("filter_max", filter_max),
        ("branch_max", branch_max),
        ("scale_max", scale_max),
        ("out_max_in", out_max_in),
    ):
        if entries is not None:
            require_magnitudes("conv2d_xpu", name, entries)
    if filter.dtype == np.float32:
        y = convolution.correlate(x.astype(np.float64), filter.astype(np.float64), attrs)
    else:
        mx = _largest(x, x_max)
        mw = float(filter_max.max()) * _per_channel(scale_max, absent=1)
        if x.dtype != np.int8:
            require_finite("conv2d_xpu", "x", x)
            x = quantize(x, mx, filter.dtype)
        sums = convolution.correlate(x.astype(np.int64), filter.astype(np.int64), attrs)
        y = sums * (mx * mw / levels(filter.dtype) ** 2)
    y += _per_channel(bias, absent=0)
    if branch is not None and branch.dtype == np.int8:
        y += branch * float(branch_max.max()) / levels(np.int8)
    elif branch is not None:
        y += branch
    y = activation_of(act_type, act_param).evaluate(lambda op, x, **a: op.reference(x, **a), [y])
    y = y.astype(np.float32)
    if out_dtype != np.int8:
        out = y.astype(out_dtype)
        return out, max_tensor(_largest(out, out_max_in))
    require_finite("conv2d_xpu", "the result", y)
    out_max = _largest(y, out_max_in)
    return quantize(y, out_max, out_dtype), max_tensor(out_max)


def _largest(real: np.ndarray, given: np.ndarray | None) -> float:
    return float(np.abs(real if given is None else given).max(initial=0))


def _per_channel(given: np.ndarray | None, absent: float) -> np.ndarray:
    return np.asarray(absent if given is None else given, np.float64).reshape(-1, 1, 1)


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    def filled(dtype: Any, *shape: int) -> np.ndarray:
        if np.dtype(dtype).kind == "f":
            return values(rng, dtype, *shape)
        return rng.integers(-levels(dtype), levels(dtype), shape, dtype, endpoint=True)

    def maxima(length: int, needed: bool = False) -> np.ndarray | None:
        return rng.uniform(1, 3, length).astype(np.float32) if needed or rng.integers(2) else None

    act_types = cycle(ACT_TYPES)
    kinds = [(w, out) for (x, w), outs in OUT_DTYPES.items() if x == dtype for out in outs]
    for filter_dtype, out_dtype in kinds:
        for index, (channels, size, kernel, window) in enumerate(geometries(rng)):
            groups, outputs = pick(rng, 1, 3)
            x = filled(dtype, index % 3, groups * channels, *size)
            filter = filled(filter_dtype, groups * outputs, channels, *kernel)
            attrs = window | {"groups": groups, "padding_algorithm": "EXPLICIT"}
            shape = convolution.output_shape(Spec(x.shape, dtype), Spec(filter.shape, dtype), attrs)
            branch = filled(out_dtype if index % 2 else dtype, *shape) if index > 1 else None
            yield Sample(
                x,
                maxima(1, needed=dtype == np.int8),
                filter,
                maxima(MAX_TENSOR_LENGTH, needed=True),
                values(rng, np.float32, len(filter)) if index % 4 else None,
                branch,
                maxima(4, needed=branch is not None),
                None if filter_dtype == "float32" else maxima(len(filter)),
                maxima(MAX_TENSOR_LENGTH),
                act_type=next(act_types),
                act_param=0.25,
                out_dtype=out_dtype,
                **attrs,
            )


@define_op(
    inputs=[
        *("x", "x_max?", "filter", "filter_max?", "bias"),
        *("branch", "branch_max", "scale_max", "out_max_in"),
    ],
    outputs=["out", "out_max"],
    dtypes=("float32", "float16", "int8"),
    normalize=_normalize,
    infer=_specs,
    reference=_reference,
    samples=_samples,
)
def conv2d_xpu(
    x: TensorLike,
    x_max: TensorLike | None,
    filter: TensorLike,
    filter_max: TensorLike | None,
    bias: TensorLike | None = None,
    branch: TensorLike | None = None,
    branch_max: TensorLike | None = None,
    scale_max: TensorLike | None = None,
    out_max_in: TensorLike | None = None,
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    strides: Ints = (1, 1),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    act_type: int = 0,
    act_param: float = 0.0,
    out_dtype: Any = None,
    **choice: Unpack[Choice],
) -> tuple[Tensor, Tensor]:
    """`act(conv2d(x, filter) + bias + branch)` on NCHW images, in the filter's integer type.

    Each `*_max` is 1-D float32, and its largest entry is the magnitude that 127 (int8) or 32767
    (int16) stands for. A float `x` is quantised to `x_max`, or to its own range if that is None.
    `scale_max` multiplies `filter_max` per output channel. Returns the output and its range,
    `out_max`, which is the next layer's `x_max` or `branch_max`; `out_max_in` fixes that range.

    `act_type` is 0 linear, 1 relu, 2 sigmoid, 3 tanh, 4 gelu, 5 leaky_relu, 14 hard_swish,
    15 hard_sigmoid, 16 swish or 17 relu6. `act_param` is the slope of 5 and 15.
    """
