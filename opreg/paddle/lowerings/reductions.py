"""Reductions and running sums."""

from math import inf
from typing import Any

import numpy as np

from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, Listed, as_type, decided, log_sum_exp
from opreg.paddle.lowerings.common import Number, chosen
from opreg.paddle.table import register_lowering as lowers

_OPS = {
    "all": "reduce_min",
    "amax": "reduce_max",
    "amin": "reduce_min",
    "any": "reduce_max",
    "max": "reduce_max",
    "mean": "reduce_mean",
    "mean_all": "reduce_mean",
    "min": "reduce_min",
    "prod": "reduce_prod",
    "sum": "reduce_sum",
}


def _axes(call: Builder, x: Value, axis: Listed, reduce_all: bool) -> Ints:
    named = () if reduce_all or not x.ndim else decided(call, axis)
    return named or tuple(range(x.ndim))


def _reduces(name: str, op: str) -> None:
    @lowers(name)
    def reduce(
        call: Builder,
        x: Value,
        axis: Listed = None,
        *,
        keepdim: bool = False,
        reduce_all: bool = False,
        dtype: Any = None,
    ) -> Any:
        is_widened = name == "sum" and x.dtype in (bool, np.int32)
        wanted = bool if name in ("all", "any") else dtype or (np.int64 if is_widened else x.dtype)
        return call(op, as_type(call, x, wanted), _axes(call, x, axis, reduce_all), keepdim)


for _names in _OPS.items():
    _reduces(*_names)


def _locates(op: str) -> None:
    @lowers(op)
    def locate(
        call: Builder,
        x: Value,
        axis: Number,
        *,
        keepdims: bool = False,
        flatten: bool = False,
        dtype: Any = None,
    ) -> Any:
        if flatten:
            out = call("reshape", call(op, call("reshape", x, -1)), (1,) * x.ndim * keepdims)
        else:
            out = call(op, x, int(chosen(call, axis)), keepdims)
        return as_type(call, out, dtype or np.int64)


_locates("argmax")
_locates("argmin")


@lowers("equal_all")
def equal_all(call: Builder, x: Value, y: Value) -> Any:
    if x.sizes != y.sizes:
        return call.constant(False)
    return call("reduce_min", call("equal", x, y))


@lowers("cumsum")
def cumsum(
    call: Builder,
    x: Value,
    axis: Number = -1,
    *,
    flatten: bool = False,
    exclusive: bool = False,
    reverse: bool = False,
) -> Any:
    x, at = (call("reshape", x, -1), 0) if flatten else (x, int(chosen(call, axis)))
    return call("cumsum", x, at, exclusive, reverse)


@lowers("logsumexp")
def logsumexp(
    call: Builder, x: Value, *, axis: Ints = (), keepdim: bool = False, reduce_all: bool = False
) -> Any:
    return log_sum_exp(call, x, _axes(call, x, axis, reduce_all), keepdim)


@lowers("p_norm")
def p_norm(
    call: Builder,
    x: Value,
    *,
    porder: float = 2,
    axis: int = -1,
    keepdim: bool = False,
    asvector: bool = False,
) -> Any:
    axes = _axes(call, x, [axis], asvector)
    if porder == 2:
        return call("sqrt", call("reduce_sum", call("square", x), axes, keepdim))
    if abs(porder) == inf:
        return call("reduce_max" if porder > 0 else "reduce_min", call("abs", x), axes, keepdim)
    if porder == 0:
        return call("reduce_sum", call("cast", call("not_equal", x, 0), x.dtype), axes, keepdim)
    total = call("reduce_sum", call("pow", call("abs", x), porder), axes, keepdim)
    return call("pow", total, 1 / porder)


@lowers("frobenius_norm")
def frobenius_norm(
    call: Builder, x: Value, axis: Listed = None, *, keepdim: bool = False, reduce_all: bool = False
) -> Any:
    axes = _axes(call, x, axis, reduce_all)
    return call("sqrt", call("reduce_sum", call("square", x), axes, keepdim))


@lowers("norm")
def normalize(call: Builder, x: Value, *, axis: int, epsilon: float = 1e-10) -> Any:
    total = call("reduce_sum", call("square", x), axis, True)
    return call("multiply", x, call("rsqrt", call("add", total, epsilon)))
