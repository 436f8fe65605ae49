"""Convolutions, pools and resizing, over one to three axes."""

import operator
from functools import partial
from typing import Any

import numpy as np
from torch.nn import functional

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Value, fixed
from opreg.ops.interpolation import nearest_sources
from opreg.tensors.core import outputs_of
from opreg.torch.lowerings.common import aten, cast, each_axis, lowers, require
from opreg.torch.symbols import Example


@lowers("conv1d", "conv2d", "conv3d")
def _convolution(
    call: Builder, input: Value, weight: Value, bias: Value | None = None, stride: Any = 1,
    padding: Any = 0, dilation: Any = 1, groups: int = 1, *, result: Example,
) -> Any:  # fmt: skip
    x, weight, bias = (cast(call, each, result.dtype) for each in (input, weight, bias))
    rank = weight.ndim - 2
    if padding == "same":  # unlike ours, torch's keeps the dilation
        spans = [
            d * (k - 1) for d, k in zip(each_axis(dilation, rank), weight.sizes[2:], strict=True)
        ]
        padding = tuple(pad for span in spans for pad in (span // 2, span - span // 2))
    window = {
        "strides": each_axis(stride, rank),
        "paddings": each_axis(0 if padding == "valid" else padding, rank),
        "dilations": each_axis(dilation, rank),
        "groups": groups,
    }
    if rank == 2 and bias is None:
        return _batched(call, rank, "conv2d", x, weight, **window)
    op = "fused_conv2d" if rank == 2 else f"conv{rank}d"
    return _batched(call, rank, op, x, weight, bias, **window)


def _batched(call: Builder, rank: int, op: str, x: Value, *args: Any, **attrs: Any) -> Any:
    """torch also takes one image without a batch axis."""
    if x.ndim != rank + 1:
        return call(op, x, *args, **attrs)
    out = call(op, call("reshape", x, (1, *x.sizes)), *args, **attrs)
    return [call("reshape", each, each.sizes[1:]) for each in outputs_of(out)]


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _transposed_convolution(
    call: Builder, input: Value, weight: Value, bias: Value | None = None, stride: Any = 1,
    padding: Any = 0, output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
    *, result: Example,
) -> Any:  # fmt: skip
    inputs, rank = (cast(call, x, result.dtype) for x in (input, weight, bias)), weight.ndim - 2
    *window, dilations = (each_axis(x, rank) for x in (stride, padding, output_padding, dilation))
    op = "conv2d_transpose" if rank == 2 else "conv_transpose"
    return _batched(call, rank, op, *inputs, *window, groups=groups, dilations=dilations)


@lowers(aten.convolution)
def _any_convolution(
    call: Builder, input: Value, weight: Value, bias: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int, *, result: Example,
) -> Any:  # fmt: skip
    shared = call, input, weight, bias, stride, padding
    if transposed:
        return _transposed_convolution(*shared, output_padding, groups, dilation, result=result)
    return _convolution(*shared, dilation, groups, result=result)


def _window(rank: int, kernel_size: Any, stride: Any, padding: Any) -> list[tuple[Any, ...]]:
    return [each_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding)]


def _has_empty_window(sizes: Any, kernel: Any, strides: Any, paddings: Any) -> bool:
    """Whether rounding up adds a window past the image, which torch drops and `pool2d` does not."""
    axes = zip(sizes, kernel, strides, paddings, strict=True)
    return any(-((k - n - 2 * pad) // step) * step >= n + pad for n, k, step, pad in axes)


def _is_for_pool2d(call: Builder, x: Value, window: Any, ceil_mode: bool) -> bool:
    is_image = len(window[0]) == 2 and is_inexact(x.dtype)
    return is_image and not (ceil_mode and call.decide(_has_empty_window, x.sizes[-2:], *window))


def _register_pools(rank: int) -> None:
    @lowers(f"max_pool{rank}d", getattr(functional, f"max_pool{rank}d_with_indices"))
    def maximum(
        call: Builder, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0,
        dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
        *, result: Example,
    ) -> Any:  # fmt: skip
        window, dilations = _window(rank, kernel_size, stride, padding), each_axis(dilation, rank)
        is_plain = dilations == (1, 1) and _is_for_pool2d(call, input, window, ceil_mode)
        if is_plain and not (return_indices or result.requires_grad):
            return _batched(call, rank, "pool2d", input, *window, ceil_mode)
        if is_plain and not ceil_mode:
            out, places = _batched(call, rank, "max_pool2d_v2", input, *window)
            return (out, call("cast", places, "int64")) if return_indices else out
        op = "max_pool_with_indices" if return_indices else "pool"
        return _batched(call, rank, op, input, *window, dilations, ceil_mode)

    @lowers(getattr(aten, f"max_pool{rank}d_with_indices"))
    def with_indices(call: Builder, *args: Any, result: Example) -> Any:
        return partial(maximum, return_indices=True)(call, *args, result=result)

    @lowers(f"avg_pool{rank}d")
    def average(
        call: Builder, input: Value, kernel_size: Any, stride: Any = None, padding: Any = 0,
        ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: Any = None,
    ) -> Any:  # fmt: skip
        require(divisor_override is None, "opreg's pools have no divisor_override")
        window = _window(rank, kernel_size, stride, padding)
        op = "pool2d" if _is_for_pool2d(call, input, window, ceil_mode) else "pool"
        attrs = {"ceil_mode": ceil_mode, "exclusive": not count_include_pad, "pooling_type": "avg"}
        return _batched(call, rank, op, input, *window, **attrs)

    def adaptive(call: Builder, x: Value, output_size: Any, kind: str) -> Any:
        pairs = zip(each_axis(output_size, rank), x.sizes[-rank:], strict=True)
        cells = [old if new is None else new for new, old in pairs]
        if rank == 2:
            return _batched(call, rank, "pool2d", x, cells, pooling_type=kind, adaptive=True)
        if all(count == 1 for count in cells):
            op = "reduce_mean" if kind == "avg" else "reduce_max"
            return call(op, x, tuple(range(-rank, 0)), True)
        require(kind == "avg", "opreg has an adaptive maximum only for images")
        return call("resize", x, cells, mode="area")

    @lowers(f"adaptive_avg_pool{rank}d", getattr(aten, f"_adaptive_avg_pool{rank}d", None))
    def adaptive_average(call: Builder, input: Value, output_size: Any) -> Any:
        return adaptive(call, input, output_size, "avg")

    @lowers(getattr(functional, f"adaptive_max_pool{rank}d"))
    def adaptive_maximum(
        call: Builder, input: Value, output_size: Any, return_indices: bool = False
    ) -> Any:
        return adaptive(call, input, output_size, "max")


for _rank in (1, 2, 3):
    _register_pools(_rank)


def _picks_alike(old: int, new: int) -> bool:
    """For float64, some of torch's kernels find a pixel's source in float64, and some as we do."""
    sources = (np.arange(new) * (old / new)).astype(np.float32).astype(np.intp)
    return np.array_equal(sources, nearest_sources(old, new))


def _resizing(mode: str, align_corners: bool, antialias: bool) -> dict[str, Any]:
    """The attributes of `resize` for one of torch's modes."""
    if mode == "area":
        return {"mode": "area"}
    if mode == "nearest":
        return {"coordinates": "asymmetric", "rounding": "floor", "float32_coordinates": True}
    if mode == "nearest-exact":
        return {"rounding": "round_prefer_ceil", "float32_coordinates": True}
    require(not (antialias and align_corners), "opreg aligns no corners under antialias")
    filtering = {"antialias": True, "exclude_outside": True, "cubic_coefficient": -0.5}
    return {
        "mode": "cubic" if mode == "bicubic" else "linear",
        "coordinates": "align_corners" if align_corners else "half_pixel",
        **(filtering if antialias else {}),
    }


@lowers(functional.interpolate)
def _interpolate(
    call: Builder, input: Value, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: bool | None = None, recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:  # fmt: skip
    require(is_inexact(input.dtype), "torch resizes integers in fixed point")
    old, scales = input.sizes[2:], None
    if size is None:
        factors = each_axis(scale_factor, len(old))
        exact = list(map(operator.mul, old, factors))
        size = tuple(call.on_host(int, each) for each in exact)
        # torch steps by the factor, and not by the ratio of the sizes.
        if not (recompute_scale_factor or align_corners or mode == "area" or list(size) == exact):
            require(not any(map(operator.eq, size, old)), f"{factors} gives no whole size")
            require(mode != "nearest", f"the scale factor {factors} gives no whole size")
            scales = fixed(factors)
    size = each_axis(size, len(old))
    if mode == "nearest" and input.dtype == np.float64:
        agrees = all(call.decide(_picks_alike, *pair) for pair in zip(old, size, strict=True))
        require(agrees, "in float64, torch's pixels for this size depend on its own kernel")
    if input.ndim == 4 and mode == "nearest":
        return call("nearest_interp", input, size)
    if mode == "bilinear" and not antialias and scales is None:
        return call("bilinear_interp", input, size, bool(align_corners))
    return call("resize", input, size, scales, **_resizing(mode, bool(align_corners), antialias))


@lowers(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
def _upsample_nearest(call: Builder, input: Value, size: Any, factors: Any = None) -> Any:
    require(size is None or factors is None, "it has both sizes and scale factors")
    return _interpolate(call, input, size, factors)


def _register_upsampling(mode: str, rank: int) -> None:
    @lowers(getattr(aten, f"upsample_{mode}{rank}d"))
    def lower(call: Builder, input: Value, size: Any, aligns: bool, factors: Any = None) -> Any:
        require(size is None or factors is None, "it has both sizes and scale factors")
        return _interpolate(call, input, size, factors, mode, aligns)


_register_upsampling("linear", 1)
_register_upsampling("bilinear", 2)
_register_upsampling("bicubic", 2)
_register_upsampling("trilinear", 3)


@lowers(functional.unfold, aten.im2col)
def _unfold(
    call: Builder, input: Value, kernel_size: Any, dilation: Any = 1, padding: Any = 0,
    stride: Any = 1,
) -> Any:  # fmt: skip
    window = map(each_axis, (kernel_size, stride, padding, dilation))
    return _batched(call, 2, "unfold", input, *window)


@lowers(functional.fold, aten.col2im)
def _fold(
    call: Builder, input: Value, output_size: Any, kernel_size: Any, dilation: Any = 1,
    padding: Any = 0, stride: Any = 1,
) -> Any:  # fmt: skip
    window = map(each_axis, (output_size, kernel_size, stride, padding, dilation))
    return _batched(call, 1, "fold", input, *window)
