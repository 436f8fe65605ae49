"""One spelling for a matrix product: `linear` with a weight, else `matmul` with its flags."""

from typing import Any

from opreg.graph import Builder, Value
from opreg.layouts import Shape
from opreg.ops.patterns.common import LAST_RESORT, PART, SPELLING, meant, replaces


def _with_rows_last(call: Builder, x: Value, perm: Shape) -> Value:
    """`transpose(x, perm)` with its last two axes swapped back, if that leaves rows as they lie."""
    meant(x.ndim > 1 and perm[-2] == x.ndim - 1 and not x.is_constant)
    rest = (*perm[:-2], perm[-1], perm[-2])
    return x if list(rest) == sorted(rest) else call("transpose", x, rest)


@replaces(
    lambda call, x, y, *, perm, flag: call("matmul", x, call("transpose", y, perm), flag),
    priority=SPELLING,
)
def _transposed_right(call: Builder, x: Value, y: Value, *, perm: Shape, flag: bool) -> Any:
    return call("matmul", x, _with_rows_last(call, y, perm), flag, True)


@replaces(
    lambda call, x, y, *, perm, flag: call("matmul", call("transpose", x, perm), y, False, flag),
    priority=SPELLING,
)
def _transposed_left(call: Builder, x: Value, y: Value, *, perm: Shape, flag: bool) -> Any:
    meant(not y.is_constant)
    return call("matmul", _with_rows_last(call, x, perm), y, True, flag)


def _register_scaled(scaling: str) -> None:
    def scaled(call: Any, x: Any, y: Any, *, perm: Any, factor: Any) -> Any:
        return call("matmul", x, call(scaling, call("transpose", y, perm), factor))

    @replaces(scaled, priority=SPELLING)
    def _transposed_and_scaled(
        call: Builder, x: Value, y: Value, *, perm: Shape, factor: Any
    ) -> Any:
        return call("matmul", x, call(scaling, _with_rows_last(call, y, perm), factor), False, True)


_register_scaled("multiply")
_register_scaled("divide")


@replaces(
    lambda call, x, weight, *, flag: call("matmul", x, weight, transpose_y=flag), priority=PART
)
def _linear(call: Builder, x: Value, weight: Value, *, flag: bool) -> Any:
    meant(weight.is_constant and weight.ndim == 2)
    return call("linear", x, call("transpose", weight, (1, 0)) if flag else weight)


@replaces(lambda call, x, weight, bias: call("add", call("linear", x, weight), bias), priority=PART)
def _linear_with_bias(call: Builder, x: Value, weight: Value, bias: Value) -> Any:
    meant(bias.is_constant and bias.ndim and weight.sizes[1] == bias.size == bias.shape[-1])
    return call("linear", x, weight, call("reshape", bias, -1))


@replaces(
    lambda call, x, weight, bias=None, *, shape: call(
        "reshape", call("linear", x, weight, bias), shape
    ),
    priority=LAST_RESORT,
)
def _rows_reshaped_first(
    call: Builder, x: Value, weight: Value, bias: Any = None, *, shape: Any
) -> Any:
    """Then nothing stands between the product and its epilogue."""
    sizes = call("reshape", call("linear", x, weight, bias), shape).sizes
    meant(x.ndim == 2 and len(sizes) > 2 and sizes[-1] == weight.sizes[1])
    return call("linear", call("reshape", x, (*sizes[:-1], x.sizes[1])), weight, bias)
