"""Sums, extremes, moments and sorting along axes."""

from math import prod
from typing import Any

import numpy as np

from opreg.dtypes import sum_dtype
from opreg.graph import Builder, Value
from opreg.torch.lowerings.common import aten, cast, each_axis, lowers, require
from opreg.torch.lowerings.elementwise import binary
from opreg.torch.symbols import Example


def _axes(x: Value, dim: Any) -> Any:
    """To torch, no axes means all of them."""
    return each_axis(dim, 1) or None if dim is not None and x.ndim else None


def _register(op: str, *names: str) -> None:
    @lowers(*names)
    def lower(
        call: Builder, input: Value, dim: Any = None, keepdim: bool = False,
        *, dtype: Any = None, result: Example,
    ) -> Any:  # fmt: skip
        return call(op, cast(call, input, result.dtype), _axes(input, dim), keepdim)


_register("reduce_max", "amax")
_register("reduce_mean", "mean")
_register("reduce_min", "amin")
_register("reduce_prod", "prod")
_register("reduce_sum", "sum")


def _register_extreme(name: str, of_two: str, of_bools: str) -> None:
    @lowers(f"arg{name}")
    def place(call: Builder, input: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is not None and input.ndim:
            return call(f"arg{name}", input, dim, keepdim)
        found = call(f"arg{name}", call("reshape", input, -1))
        return call("reshape", found, (1,) * input.ndim) if keepdim else found

    @lowers(name)
    def extreme(
        call: Builder, input: Value, dim: Any = None, keepdim: bool = False, *, result: Example
    ) -> Any:
        if type(dim) is Value:
            return binary(call, of_two, input, dim, result.dtype)
        values = call(f"reduce_{name}", input, _axes(input, dim), keepdim)
        return values if dim is None else (values, place(call, input, dim, keepdim))

    @lowers(of_bools)
    def logical(
        call: Builder, input: Value, dim: Any = None, keepdim: bool = False, *, result: Example
    ) -> Any:
        axes = () if dim == () else _axes(input, dim)
        out = call(f"reduce_{name}", cast(call, input, np.dtype(bool)), axes, keepdim)
        return cast(call, out, result.dtype)


_register_extreme("max", "maximum", "any")
_register_extreme("min", "minimum", "all")


def _register_moment(name: str) -> None:
    @lowers(name)
    def lower(
        call: Builder, input: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False,
        *, correction: Any = None,
    ) -> Any:  # fmt: skip
        dim, unbiased = (None, dim) if type(dim) is bool else (dim, unbiased)
        x, axes = cast(call, input, sum_dtype(input.dtype)), _axes(input, dim)
        centred = call("subtract", x, call("reduce_mean", x, axes, True))
        spread = call("reduce_mean", call("square", centred), axes, keepdim)
        if lost := int(unbiased) if correction is None else correction:
            count = prod(x.sizes[axis] for axis in axes or range(x.ndim))
            require(count > lost, "it has no degrees of freedom")
            spread = call("multiply", spread, count / (count - lost))
        results = [call("sqrt", spread) if name.startswith("std") else spread]
        results += [call("reduce_mean", x, axes, keepdim)] if name.endswith("mean") else []
        return [cast(call, each, input.dtype) for each in results]


for _name in ("std", "std_mean", "var", "var_mean"):
    _register_moment(_name)


@lowers("cumsum")
def _cumsum(call: Builder, input: Value, dim: int, *, dtype: Any = None, result: Example) -> Any:
    x = cast(call, input, result.dtype)
    return call("cumsum", x, dim) if x.ndim else x


@lowers("topk")
def _topk(
    call: Builder, input: Value, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    return call("topk", input, k, dim, largest)


@lowers(aten.sort)
def _sort(
    call: Builder, input: Value, dim: int = -1, descending: bool = False, *, stable: Any = None
) -> Any:
    return call("topk", input, None, dim, descending)
