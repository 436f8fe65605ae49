"""The primitives that are no single instruction, to within a few units in the last place."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from opreg.codegen.instructions import DType

# log(2) in two parts, the first so short that its multiples are exact.
_LOG2_HEAD, _LOG2_TAIL = 0.693359375, -2.1219444005469057e-4

_QUARTER_HEAD, _QUARTER_TAIL = 1.5707963267341256, 6.077100506506192e-11  # pi / 2, likewise

_ERFC_KNEE = 3.0  # erfc is smooth in `knee / (knee + x)`
_ERFC_END = 10.125  # from where it is 0 in float32
_HEADROOM = 32  # doublings, which keep the factors of a subnormal result normal


def formula_for(primitive: str, dtype: DType) -> Callable[..., Any] | None:
    return (_OF_FLOATS if dtype.kind == "f" else _OF_INTEGERS).get(primitive)


def _by_precision(x: Any, single: Any, double: Any) -> Any:
    return single if x.dtype.itemsize == 4 else double


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """The coefficients are in rising order."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x.fma(total, coefficient)
    return total


@cache
def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """By least squares, and again for what rounding left."""
    x = low + (high - low) * (np.polynomial.chebyshev.chebpts1(256) + 1) / 2
    y, fit = np.vectorize(function)(x), np.polynomial.Polynomial([0])
    for _ in range(2):
        fit += np.polynomial.Chebyshev.fit(x, y - fit(x), degree).convert(kind=type(fit))
    return list(map(float, fit.coef))


def _reduced(x: Any, limit: float) -> tuple[Any, Any]:
    """`n` and `r` with `x = n * log(2) + r`, where `x` is first clipped."""
    x = np.clip(x, -limit, limit)
    rounder = 1.5 * 2 ** int(np.finfo(x.dtype).nmant)
    n = x.fma(1 / math.log(2), rounder) - rounder
    return n, n.fma(-_LOG2_TAIL, n.fma(-_LOG2_HEAD, x))


def _exp_series(x: Any) -> list[float]:
    return [1 / math.factorial(power) for power in range(_by_precision(x, 8, 14))]


def _exp(x: Any) -> Any:
    n, rest = _reduced(x, _by_precision(x, 150, 1000))
    single = [1.0, *_fit(_expm1_ratio, 5, -0.35, 0.35)]
    return _polynomial(rest, _by_precision(x, single, _exp_series(x))).ldexp(n)


def _expm1_ratio(x: float) -> float:
    return math.expm1(x) / x


def _expm1(x: Any) -> Any:
    n, rest = _reduced(x, _by_precision(x, 150, 1000))
    small = rest * _polynomial(rest, _exp_series(x)[1:])
    return np.where(n == 0, small, (small + 1).ldexp(n) - 1)


def _tanh(x: Any) -> Any:
    shrinkage = _expm1(abs(x) * -2)
    return np.copysign(shrinkage / (shrinkage + 2), x)


def _log(x: Any) -> Any:
    info, integer = np.finfo(x.dtype), f"i{x.dtype.itemsize}"
    digits, is_subnormal = int(info.nmant), x < float(info.smallest_normal)
    normal: Any = np.where(is_subnormal, x * 2.0**digits, x)
    bits, root = normal.view(integer), x.dtype.type(math.sqrt(0.5)).view(integer).item()
    doublings = (bits - root) >> digits
    near_one = (bits - (doublings << digits)).view(x.dtype)
    n = doublings.astype(np.int32).astype(x.dtype)
    n = np.where(is_subnormal, n - digits, n)
    ratio = (near_one - 1) / (near_one + 1)
    atanh_series = [2 / (2 * power + 1) for power in range(_by_precision(x, 5, 11))]
    small = ratio * _polynomial(ratio * ratio, atanh_series)
    result = n.fma(_LOG2_HEAD, n.fma(_LOG2_TAIL, small))
    special = np.where(x == 0, -math.inf, np.where(x < 0, math.nan, x))
    return np.where((x > 0) & (x < math.inf), result, special)


def _log1p(x: Any) -> Any:
    total = 1 + x
    lost = np.where((x > -1) & (x < math.inf), (x - (total - 1)) / total, 0)
    return np.where(total == 1, x, _log(total) + lost)


def _smooth_erfc(u: float) -> float:
    x = 2 * _ERFC_KNEE / (u + 1) - _ERFC_KNEE
    return math.erfc(x) * math.exp(x * x) / (u + 1)


def _exp2_ratio(x: float) -> float:
    return math.expm1(x * math.log(2)) / x


def _gaussian(x: Any) -> Any:
    """`exp(-x * x)`, for a float32 of up to `_ERFC_END`. Each step here costs every gelu."""
    slope = x * -math.log2(math.e)
    rounder = 1.5 * 2**23 + 127 + _HEADROOM  # it leaves a biased exponent in the lowest bits
    rounded = x.fma(slope, rounder)
    powers = [2.0**-_HEADROOM * each for each in (1, *_fit(_exp2_ratio, 4, -0.5, 0.5))]
    fraction = _polynomial(x.fma(slope, rounder - rounded), powers)
    return fraction * (rounded.view(np.uint32) << 23).view(x.dtype)


def _erfc(x: Any) -> Any:
    degree, end = _by_precision(x, (7, _ERFC_END), (22, 26.0))
    size = _by_precision(x, np.minimum(abs(x), end), abs(x))
    u = 2 * _ERFC_KNEE / (size + _ERFC_KNEE) - 1
    smooth = _polynomial(u, _fit(_smooth_erfc, degree, 2 * _ERFC_KNEE / (_ERFC_KNEE + end) - 1, 1))
    tail = u.fma(smooth, smooth) * (_gaussian(size) if x.dtype.itemsize == 4 else _exp(-x * x))
    return np.where(x < 0, 2 - tail, tail)


def _erf(x: Any) -> Any:
    powers = range(_by_precision(x, 8, 15))
    series = [(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in powers]
    far = np.copysign(1 - _erfc(abs(x)), x)
    return np.where(abs(x) < 0.75, x * _polynomial(x * x, series), far)


def _by_libm(primitive: str, *operands: Any) -> Any:
    return operands[0].instruction(primitive, operands, operands[0].dtype)


def _circular(primitive: str, x: Any) -> Any:
    """sin, cos or tan. The quarter turns are taken off in float64."""
    if x.dtype.itemsize == 8:
        return _by_libm(primitive, x)
    turns = np.rint(x.astype(np.float64) * (2 / math.pi))
    rest = turns.fma(-_QUARTER_TAIL, turns.fma(-_QUARTER_HEAD, x)).astype(x.dtype)
    series = [(-1) ** (power // 2) / math.factorial(power) for power in range(11)]
    sin = rest * _polynomial(rest * rest, series[1::2])
    cos = _polynomial(rest * rest, series[::2])
    quadrant = turns.astype(np.int32) + int(primitive == "cos")
    result = np.where(quadrant & 1, cos, sin)
    if primitive == "tan":
        near = result / np.where(quadrant & 1, -sin, cos)
    else:
        near = np.where(quadrant & 2, -result, result)
    return near.unless(abs(x) > 2.0**20, lambda: _by_libm(primitive, x))


def _arctan_ratio(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _arctan(x: Any) -> Any:
    if x.dtype.itemsize == 8:
        return _by_libm("arctan", x)
    is_steep = abs(x) > 1
    t = np.where(is_steep, 1 / abs(x), abs(x))
    angle = t * _polynomial(t * t, _fit(_arctan_ratio, 9, 0, 1))
    return np.copysign(np.where(is_steep, math.pi / 2 - angle, angle), x)


def _power(x: Any, y: Any) -> Any:
    def general() -> Any:
        if x.dtype.itemsize == 8:
            return _by_libm("power", x, y)
        result = _exp(_log(x.astype(np.float64)) * y).astype(x.dtype)
        is_usual = (x > 0) & np.isfinite(x) & np.isfinite(y)
        return result.unless(~is_usual, lambda: _by_libm("power", x, y))

    if y.lanes > 1:
        return general()
    square_or_cube: Any = np.where(y == 2, x * x, x * x * x)
    return square_or_cube.unless((y != 2) & (y != 3), general)


def _quotient(x: Any, y: Any) -> Any:
    """Dividing by 0, or the least integer by -1, would trap."""
    if x.dtype.kind == "u":
        return np.where(y == 0, 0, x.instruction("udiv", [x, np.maximum(y, 1)], x.dtype))
    would_trap = (y == 0) | (y == -1)
    quotient = x.instruction("sdiv", [x, np.where(would_trap, 1, y)], x.dtype)
    return np.where(would_trap, x * y, quotient)


def _integer_power(x: Any, y: Any) -> Any:
    result = np.ones_like(x)
    for bit in range(8 * x.dtype.itemsize):
        result, x = np.where(y >> bit & 1, result * x, result), x * x
    return result


_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "maximum": lambda x, y: np.where((x < y) | (y != y), y, x),
    "minimum": lambda x, y: np.where((x > y) | (y != y), y, x),
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
    "erfc": _erfc,
    "arctan": _arctan,
    "power": _power,
    **{name: partial(_circular, name) for name in ("sin", "cos", "tan")},
}
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    "maximum": lambda x, y: np.where(x < y, y, x),
    "minimum": lambda x, y: np.where(x > y, y, x),
    "absolute": lambda x: np.where(x < 0, -x, x),
    "quotient": _quotient,
    "fmod": lambda x, y: np.where(y == 0, 0, x - _quotient(x, y) * y),
    "power": _integer_power,
}
