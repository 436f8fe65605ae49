"""The built-in entries of the table. Their parameters have torch's names, as callers may use them.

The partition holds every result to the shape and dtype that torch would give, so a lowering checks
only what could differ in value.
"""

import operator
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from opreg.dtypes import as_dtype
from opreg.ops.interpolation import nearest_sources
from opreg.torch.steps import Source, Value
from opreg.torch.table import register_lowering

Call = Callable[..., Any]


def _spellings(*names: str) -> list[Any]:
    """Each name as a function, a functional and a method, and their in-place forms."""
    places = (torch, functional, Tensor)
    found = [getattr(at, name + end, None) for name in names for at in places for end in ("", "_")]
    return list(filter(callable, found))


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def _pair(value: Any) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    return values * 2 if len(values) == 1 else values


def _unpacked(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch takes both `x.view(2, 3)` and `x.view((2, 3))`."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple) else values


@register_lowering(torch.conv2d)
def _conv2d(
    call: Call,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if padding == "same":  # unlike ours, torch's keeps the dilation
        spans = [d * (k - 1) for d, k in zip(_pair(dilation), weight.shape[2:], strict=True)]
        padding = tuple(pad for span in spans for pad in (span // 2, span - span // 2))
    window = {
        "strides": _pair(stride),
        "paddings": _pair(0 if padding == "valid" else padding),
        "dilations": _pair(dilation),
        "groups": groups,
    }
    if bias is None:
        return call("conv2d", input, weight, **window)
    return call("fused_conv2d", input, weight, bias, **window)


@register_lowering(torch.conv_transpose2d)
def _conv_transpose2d(
    call: Call,
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    window = map(_pair, (stride, padding, output_padding))
    return call(
        "conv2d_transpose", input, weight, bias, *window, groups=groups, dilations=_pair(dilation)
    )


@register_lowering(functional.batch_norm)
def _batch_norm(
    call: Call,
    input: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    _require(not training, "opreg's batch_norm takes no statistics of the batch")
    return call("batch_norm", input, running_mean, running_var, weight, bias, eps)


@register_lowering(functional.linear)
def _linear(call: Call, input: Value, weight: Value, bias: Value | None = None) -> Any:
    if weight.source:
        transposed = Value(weight.shape[::-1], weight.dtype, Source(weight.source.nodes, torch.t))
    else:
        transposed = call("transpose", weight, (1, 0))
    return call("linear", input, transposed, bias)


@register_lowering(operator.matmul, *_spellings("matmul", "mm", "bmm"))
def _matmul(call: Call, input: Value, other: Value) -> Any:
    return call("matmul", input, other)


@register_lowering(*_spellings("softmax"))
def _softmax(
    call: Call, input: Value, dim: Any = None, _stacklevel: Any = 0, dtype: Any = None
) -> Any:
    _require(dim is not None, "it leaves torch to guess the axis")
    return call("softmax", input, dim)


def _register_activation(op: str, *targets: Any) -> None:
    @register_lowering(*targets)
    def lower(call: Call, input: Value, inplace: bool = False) -> Any:
        return call(op, input)


_register_activation("relu", *_spellings("relu"))
_register_activation("relu6", functional.relu6)
_register_activation("sigmoid", *_spellings("sigmoid"))
_register_activation("tanh", *_spellings("tanh"))
_register_activation("swish", functional.silu)
_register_activation("hard_swish", functional.hardswish)
_register_activation("hard_sigmoid", functional.hardsigmoid)


@register_lowering(*_spellings("leaky_relu"))
def _leaky_relu(call: Call, input: Value, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    return call("leaky_relu", input, negative_slope)


@register_lowering(*_spellings("hardtanh"))
def _hardtanh(
    call: Call, input: Value, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Any:
    _require((min_val, max_val) == (0, 6), "opreg clips only from 0 to 6")
    return call("relu6", input)


@register_lowering(functional.gelu)
def _gelu(call: Call, input: Value, approximate: str = "none") -> Any:
    _require(approximate == "none", "opreg has only the exact gelu")
    return call("gelu", input)


def _register_arithmetic(op: str, *targets: Any) -> None:
    @register_lowering(*targets)
    def lower(call: Call, input: Any, other: Any, *, alpha: float = 1) -> Any:
        _require(alpha == 1, f"opreg's {op} has no alpha")
        out = call(op, input, other)
        for number in (input, other):
            # We round a scalar to the tensor's dtype, where torch keeps it in float32.
            if type(number) is not Value and number and out.dtype.name.endswith("float16"):
                limits = ml_dtypes.finfo(out.dtype)
                fits = float(limits.smallest_normal) <= abs(number) <= float(limits.max)
                _require(fits, f"the scalar {number} is out of the range of {out.dtype}")
            elif type(number) is int and out.dtype.kind in "iu":
                bounds = ml_dtypes.iinfo(out.dtype)
                _require(bounds.min <= number <= bounds.max, f"{number} overflows {out.dtype}")
        return out


_register_arithmetic("add", operator.add, operator.iadd, *_spellings("add"))
_register_arithmetic("subtract", operator.sub, operator.isub, *_spellings("sub", "subtract"))
_register_arithmetic("multiply", operator.mul, operator.imul, *_spellings("mul", "multiply"))
_register_arithmetic("divide", operator.truediv, operator.itruediv, *_spellings("div", "divide"))


@register_lowering(functional.max_pool2d, functional.max_pool2d_with_indices, torch.max_pool2d)
def _max_pool2d(
    call: Call,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    _require(_pair(dilation) == (1, 1), "opreg's pools have no dilation")
    window = map(_pair, (kernel_size, stride or kernel_size, padding))
    if not return_indices and not input.requires_grad:
        return call("pool2d", input, *window, ceil_mode)
    out, saved_idx = call("max_pool2d_v2", input, *window)
    return (out, call("cast", saved_idx, "int64")) if return_indices else out


@register_lowering(functional.avg_pool2d)
def _avg_pool2d(
    call: Call,
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    _require(divisor_override is None, "opreg's pool2d has no divisor_override")
    window = map(_pair, (kernel_size, stride or kernel_size, padding))
    return call("pool2d", input, *window, ceil_mode, not count_include_pad, pooling_type="avg")


def _register_adaptive_pool(pooling_type: str, target: Any) -> None:
    @register_lowering(target)
    def lower(call: Call, input: Value, output_size: Any, return_indices: bool = False) -> Any:
        cells = [new or old for new, old in zip(_pair(output_size), input.shape[-2:], strict=True)]
        return call("pool2d", input, cells, pooling_type=pooling_type, adaptive=True)


_register_adaptive_pool("avg", functional.adaptive_avg_pool2d)
_register_adaptive_pool("max", functional.adaptive_max_pool2d)


@register_lowering(*_spellings("mean"))
def _mean(call: Call, input: Value, dim: Any = None, keepdim: bool = False) -> Any:
    axes = sorted(axis % 4 for axis in dim) if isinstance(dim, tuple) else None
    _require(input.ndim == 4 and axes == [2, 3], "opreg averages only over height and width")
    out = call("pool2d", input, 1, pooling_type="avg", global_pooling=True)
    return out if keepdim else call("reshape", out, out.shape[:2])


def _picks_alike(old: int, new: int) -> bool:
    """For float64, some of torch's kernels find a pixel's source in float64, and some as we do."""
    sources = (np.arange(new) * (old / new)).astype(np.float32).astype(np.intp)
    return np.array_equal(sources, nearest_sources(old, new))


@register_lowering(functional.interpolate)
def _interpolate(
    call: Call,
    input: Value,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    is_known = input.ndim == 4 and mode in ("nearest", "bilinear") and not antialias
    _require(is_known, "opreg resizes only images, by nearest or bilinear without antialias")
    if size is None:
        exact = list(map(operator.mul, input.shape[2:], _pair(scale_factor)))
        size = tuple(map(int, exact))
        # torch steps by the factor, and we by the ratio of the sizes.
        agrees = recompute_scale_factor or align_corners or list(size) == exact
        _require(agrees, f"the scale factor {scale_factor} gives no whole size")
    if mode == "nearest":
        if input.dtype == np.float64:
            agrees = all(map(_picks_alike, input.shape[2:], _pair(size)))
            _require(agrees, "in float64, torch's pixels for this size depend on its own kernel")
        return call("nearest_interp", input, _pair(size))
    return call("bilinear_interp", input, _pair(size), bool(align_corners))


@register_lowering(functional.unfold)
def _unfold(
    call: Call, input: Value, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    return call("unfold", input, *map(_pair, (kernel_size, stride, padding, dilation)))


@register_lowering(functional.fold)
def _fold(
    call: Call,
    input: Value,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Any:
    return call("fold", input, *map(_pair, (output_size, kernel_size, stride, padding, dilation)))


@register_lowering(*_spellings("cat", "concat", "concatenate"))
def _cat(call: Call, tensors: tuple[Value, ...], dim: int = 0, *, axis: int | None = None) -> Any:
    parts = [part for part in tensors if part.shape != (0,)]  # torch skips these, at any rank
    return call("concat", parts or tensors, dim if axis is None else axis)


@register_lowering(*_spellings("reshape", "view"))
def _reshape(call: Call, input: Value, *sizes: Any, shape: Any = None) -> Any:
    return call("reshape", input, _unpacked(sizes) if shape is None else shape)


@register_lowering(*_spellings("flatten"))
def _flatten(call: Call, input: Value, start_dim: int = 0, end_dim: int = -1) -> Any:
    shape = input.shape or (1,)
    start, stop = start_dim % len(shape), end_dim % len(shape) + 1
    return call("reshape", input, (*shape[:start], prod(shape[start:stop]), *shape[stop:]))


@register_lowering(torch.squeeze, Tensor.squeeze)
def _squeeze(call: Call, input: Value, dim: Any = None) -> Any:
    axes = range(input.ndim) if dim is None else _pair(dim)
    dropped = {axis % (input.ndim or 1) for axis in axes}
    kept = [size for axis, size in enumerate(input.shape) if size != 1 or axis not in dropped]
    return call("reshape", input, kept)


@register_lowering(torch.unsqueeze, Tensor.unsqueeze)
def _unsqueeze(call: Call, input: Value, dim: int) -> Any:
    axis = dim % (input.ndim + 1)
    return call("reshape", input, (*input.shape[:axis], 1, *input.shape[axis:]))


@register_lowering(*_spellings("permute"))
def _permute(call: Call, input: Value, *axes: Any, dims: Any = None) -> Any:
    return call("transpose", input, _unpacked(axes) if dims is None else dims)


@register_lowering(torch.transpose, Tensor.transpose)
def _transpose(call: Call, input: Value, dim0: int, dim1: int) -> Any:
    perm = list(range(input.ndim))
    _require(perm, "opreg transposes no tensor of rank 0")
    perm[dim0], perm[dim1] = perm[dim1], perm[dim0]
    return call("transpose", input, perm)


@register_lowering(Tensor.contiguous)
def _contiguous(call: Call, input: Value, memory_format: Any = None) -> Any:
    return input


@register_lowering(functional.dropout, functional.dropout2d)
def _dropout(
    call: Call, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    _require(not training or not p, "opreg has no random numbers")
    return input


@register_lowering(Tensor.to)
def _to(call: Call, input: Value, dtype: Any) -> Any:
    _require(isinstance(dtype, torch.dtype) and dtype.is_floating_point, "it is no cast to a float")
    _require(input.dtype.kind != "c", "opreg casts no complex number to a float")
    return input if input.dtype == as_dtype(dtype) else call("cast", input, as_dtype(dtype))


register_lowering(Tensor.half)(partial(_to, dtype=torch.float16))
register_lowering(Tensor.bfloat16)(partial(_to, dtype=torch.bfloat16))
register_lowering(Tensor.float)(partial(_to, dtype=torch.float32))
register_lowering(Tensor.double)(partial(_to, dtype=torch.float64))
