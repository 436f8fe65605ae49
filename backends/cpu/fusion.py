"""What surrounds each way to convolve, so that it serves conv2d with any epilogue or none."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from opreg import Arg, Context, Key, Spec, register_kernel
from opreg.backends.cpu.jit import inline
from opreg.backends.cpu.simd import call_generated
from opreg.backends.cpu.windows import Axis, axes_of
from opreg.codegen import Elementwise
from opreg.dtypes import sum_dtype
from opreg.ops.convolution import window_axes
from opreg.ops.fused import SUMS, epilogue_of, operands_of

# Takes the context, then input, filter, out, bias and the epilogue.
Convolve = Callable[..., Any]
Epilogue = tuple[int, int, int]  # the addresses of a generated loop, or zeros

CONVOLUTIONS = "conv2d", "fused_conv2d", "conv2d_with_epilogue"
_NO_EPILOGUE = nullcontext((0, 0, 0))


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
def finish(epilogue: Epilogue, offset: int, count: int) -> None:
    """Apply the epilogue to a run of the result, while that is in the cache."""
    if epilogue[0]:
        call_generated(epilogue, offset, offset + count)


Method = Callable[[Context, Spec, Geometry], Convolve]


def _args(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    if name == "operands":  # in any dtype
        return None
    return Arg(dtype=sum_dtype(key.dtype), layout="PLAIN" if name == "filter" else None)


def _fused(
    method: Method, ctx: Context, input: Spec, filter: Spec, more: Any, attrs: Any
) -> Callable[..., np.ndarray]:
    sums, epilogue = ctx.outputs[0], epilogue_of(attrs, bool(more))
    axes = axes_of(window_axes(input.shape[2:], filter, attrs), sums.shape[2:])
    (filters, channels, *_), groups = filter.shape, attrs["groups"]
    convolve = method(ctx, input, Geometry(*axes, groups, channels, filters // groups))
    no_bias = np.zeros(filters, input.dtype)
    loop = epilogue is not SUMS and Elementwise(epilogue, [sums, *operands_of(more)], sums)

    def run(
        ctx: Context, input: Any, filter: Any, bias: Any = None, more: Any = None
    ) -> np.ndarray:
        out, bias = ctx.output(), no_bias if bias is None else bias
        with loop.by_address(out, out, *operands_of(more)) if loop else _NO_EPILOGUE as addresses:
            convolve(ctx, input, filter, out.reshape(-1), bias, addresses)
        return out

    return run


def register_convolution(
    name: str, layout: str, supports: Callable[..., str | None] | None = None
) -> Callable[[Method], Method]:
    def register(method: Method) -> Method:
        def prepare(
            ctx: Context,
            input: Spec,
            filter: Spec,
            bias: Any = None,
            more: Any = None,
            **attrs: Any,
        ) -> Callable[..., np.ndarray]:
            return _fused(method, ctx, input, filter, more, attrs)

        # Functions of one name would be taken for redefinitions, and replace each other.
        prepare.__qualname__ = method.__qualname__
        for op in CONVOLUTIONS:
            register_kernel(
                op, "cpu", layout, name=name, supports=supports, args=_args, prepares=True
            )(prepare)
        return method

    return register
