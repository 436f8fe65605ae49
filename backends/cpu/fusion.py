"""What surrounds each way to convolve, so that it serves conv2d and fused_conv2d alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opreg import Arg, Context, Key, Spec, register_kernel
from opreg.backends.cpu.activation import BOUNDS, activate
from opreg.backends.cpu.gemm import Epilogue
from opreg.backends.cpu.jit import Input, inline
from opreg.backends.cpu.simd import (
    Pointer,
    at,
)
from opreg.backends.cpu.windows import Axis, axes_of
from opreg.dtypes import sum_dtype
from opreg.ops.convolution import sweeps

# Takes the context, then input, filter, out, bias, residual and the bounds of the activation.
Convolve = Callable[..., Any]


class Geometry(NamedTuple):
    rows: Axis
    columns: Axis
    groups: int
    channels: int  # of the input, per group
    filters: int  # per group

    @property
    def depth(self) -> int:
        return self.channels * self.rows.kernel * self.columns.kernel

    @property
    def windows(self) -> int:
        return self.rows.windows * self.columns.windows

    @property
    def is_pointwise(self) -> bool:
        return all(
            (axis.kernel, axis.stride, axis.windows) == (1, 1, axis.size)
            for axis in (self.rows, self.columns)
        )


@inline
def epilogue_of(
    bias: Pointer, is_per_row: bool, residual: Input, offset: int, bounds: tuple[float, float]
) -> Epilogue:
    return Epilogue(bias, is_per_row, at(residual, offset), residual.size > 0, bounds[0], bounds[1])


Method = Callable[[Context, Spec, Geometry], Convolve]


def _args(name: str, spec: Spec, attrs: Any, key: Key) -> Arg:
    return Arg(dtype=sum_dtype(key.dtype), layout="PLAIN" if name == "filter" else None)


def _fused(
    method: Method, ctx: Context, input: Spec, filter: Spec, activation: str | None, attrs: Any
) -> Callable[..., np.ndarray]:
    axes = axes_of(sweeps(input.shape[2:], filter, attrs), ctx.outputs[0].shape[2:])
    (filters, channels, *_), groups = filter.shape, attrs["groups"]
    convolve = method(ctx, input, Geometry(*axes, groups, channels, filters // groups))
    no_bias, no_residual = np.zeros(filters, input.dtype), np.empty(0, input.dtype)
    bounds = BOUNDS.get(activation, BOUNDS[None])
    afterwards = None if activation in BOUNDS else activation

    def run(
        ctx: Context,
        input: np.ndarray,
        filter: np.ndarray,
        bias: np.ndarray | None = None,
        residual: np.ndarray | None = None,
    ) -> np.ndarray:
        out = ctx.output()
        bias = no_bias if bias is None else bias
        residual = no_residual if residual is None else residual.reshape(-1)
        convolve(ctx, input, filter, out.reshape(-1), bias, residual, bounds)
        return activate(afterwards, out, out) if afterwards else out

    return run


def register_convolution(
    name: str, layout: str, supports: Callable[..., str | None] | None = None
) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        def prepare(
            ctx: Context, input: Spec, filter: Spec, *_: Spec | None, **attrs: Any
        ) -> Callable[..., np.ndarray]:
            return _fused(method, ctx, input, filter, attrs.get("activation"), attrs)

        # Functions of one name would be taken for redefinitions, and replace each other.
        prepare.__qualname__ = method.__qualname__
        for op in ("conv2d", "fused_conv2d"):
            register_kernel(
                op, "cpu", layout, name=name, supports=supports, args=_args, prepares=True
            )(prepare)
        return method

    return register
