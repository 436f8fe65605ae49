"""Reductions and running sums."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opreg.dtypes import is_inexact, sum_dtype
from opreg.graph import Builder, Value
from opreg.graph.idioms import Ints, Listed, as_type, decided, log_sum_exp, number
from opreg.onnx.table import register_lowering as lowers

Reduction = Callable[[Builder, Value, Ints, bool], Any]


def _reduces(op_type: str, reduction: Reduction) -> None:
    @lowers(op_type)
    def reduce(
        call: Builder,
        x: Value,
        axes: Listed = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Any:
        unlisted = () if noop_with_empty_axes else tuple(range(x.ndim))
        return reduction(call, x, decided(call, axes) or unlisted, bool(keepdims))


def _plain(op: str, call: Builder, x: Value, axes: Ints, keepdims: bool) -> Any:
    return call(op, x, axes, keepdims)


def _of_sum(
    inner: str | None, outer: str | None, call: Builder, x: Value, axes: Ints, keepdims: bool
) -> Any:
    """`outer(sum(inner(x)))`, which must not overflow on the way in a narrow type."""
    wide = np.float64 if outer and not is_inexact(x.dtype) else sum_dtype(x.dtype)
    terms = as_type(call, x, wide)
    total = call("reduce_sum", call(inner, terms) if inner else terms, axes, keepdims)
    return as_type(call, call(outer, total) if outer else total, x.dtype)


for _name in ("Max", "Mean", "Min", "Prod", "Sum"):
    _reduces(f"Reduce{_name}", partial(_plain, f"reduce_{_name.lower()}"))
_reduces("ReduceL1", partial(_of_sum, "abs", None))
_reduces("ReduceL2", partial(_of_sum, "square", "sqrt"))
_reduces("ReduceLogSum", partial(_of_sum, None, "log"))
_reduces("ReduceSumSquare", partial(_of_sum, "square", None))
_reduces("ReduceLogSumExp", log_sum_exp)


def _locates(op_type: str) -> None:
    @lowers(op_type)
    def locate(
        call: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Any:
        return call(op_type.lower(), x, axis, bool(keepdims), bool(select_last_index))


_locates("ArgMax")
_locates("ArgMin")


@lowers("CumSum")
def cum_sum(call: Builder, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Any:
    return call("cumsum", x, number(call, axis), bool(exclusive), bool(reverse))


@lowers("LpNormalization")
def lp_normalization(call: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Any:
    inner, outer = {1: ("abs", None), 2: ("square", "sqrt")}[p]
    norm = _of_sum(inner, outer, call, x, (axis,), True)
    return call("where", call("equal", norm, 0), 0, call("divide", x, norm))
