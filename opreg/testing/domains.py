"""The values that an op's inputs and attributes may take, as far as its samples tell."""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from math import isqrt
from typing import Any, Literal, get_args, get_origin

import numpy as np

from opreg.dtypes import is_inexact
from opreg.op.definition import Op
from opreg.testing.trials import Draw, Operand, Trial

NON_FINITE = (-np.inf, np.inf, np.nan)


class Domain:
    """What all the arrays have in common that the samples give to one input."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        reals = [_real(array) for array in arrays if array.size]
        values = np.concatenate([np.zeros(0), *map(np.ravel, reals)])
        finite = values[np.isfinite(values)]
        self.non_finite = [v for v in NON_FINITE if np.isclose(values, v, equal_nan=True).any()]
        self.is_signed = bool((finite < 0).any())
        self.is_fraction = finite.size >= 32 and bool(np.abs(finite).max() <= 1)
        rows = [x for x in reals if x.ndim and x.shape[-1] > 2 and np.ptp(x)]
        self.is_sorted = bool(rows) and all((np.diff(x) >= 0).all() for x in rows)
        # A kernel may rely on these, and random values would not have them.
        self.is_structured = bool(rows) and any(
            all(map(holds, rows)) for holds in (_is_symmetric, _is_triangular, _sums_to_one)
        )
        if rows and arrays[0].dtype.kind in "iu" and not self.is_signed:
            self.is_structured |= all(map(_is_permutation, rows)) and not self.is_sorted

    def typical(self, array: np.ndarray) -> Draw | None:
        """Values like those of `array`."""
        if self.is_structured:
            return None
        values = _real(array)
        values = values[np.isfinite(values)]
        low, high = (values.min().item(), values.max().item()) if values.size else (0, 1)
        if array.dtype == bool:
            draw = Draw("integers", (0, 2))
        elif not is_inexact(array.dtype):
            draw = Draw("integers", (int(low), min(int(high) + 1, 2**63)))
        elif self.is_fraction:
            draw = Draw("uniform", (-0.99 if self.is_signed else 0.01, 0.99))
        elif self.is_signed:
            draw = Draw("normal", (0, 4 if values.size > 8 and values.std() > 2 else 1))
        else:
            draw = Draw("uniform", (low, high) if 0 < 2 * low < high else (0.25, 2))
        return self._fitted(draw, array.ndim)

    def extreme(self, regime: str, x: Operand) -> Draw | None:
        """The values of one of `REGIMES`, or None if this input cannot have them."""
        if x.dtype == bool or self.is_structured:
            return None
        if not is_inexact(x.dtype):
            bounds = self._integer_bounds(regime, x.dtype)
            return bounds and self._fitted(Draw("integers", bounds), len(x.shape))
        is_half = x.dtype.itemsize == 2
        scale = {"tiny": 1e-4, "large": 100, "huge": 1e4 if x.dtype == np.float16 else 1e10}
        offset = 300 if is_half else 3000
        if self.is_fraction and not self.is_signed and regime not in ("tiny", "ties"):
            return None
        if regime in scale:
            signed, unsigned = (0, scale[regime]), (scale[regime] / 10, scale[regime])
            draw = Draw("normal", signed) if self.is_signed else Draw("uniform", unsigned)
        elif regime in ("offset", "negative"):
            draw = Draw(
                "normal", (-offset if regime == "negative" and self.is_signed else offset, 1)
            )
        elif regime == "positive":
            draw = Draw("uniform", (0.5, 4))
        else:
            pool = [0.5, 1.0] + [-2.5, -1.0, -0.0, 0.0, 0.0, 2.5] * self.is_signed
            special = {"ties": [], "non-finite": self.non_finite, "any non-finite": NON_FINITE}
            if regime != "ties" and not special[regime]:
                return None
            draw = Draw("choice", ([*pool, *special[regime]],))
        return self._fitted(draw, len(x.shape))

    def _integer_bounds(self, regime: str, dtype: np.dtype[Any]) -> tuple[int, int] | None:
        most = min(np.iinfo(dtype).max, 2**63 - 1)
        if high := {"ties": 2, "large": isqrt(most), "huge": most}.get(regime):
            return -high * (self.is_signed and dtype.kind == "i"), high
        # Large neighbours are equal as floats.
        return {"offset": (most // 2, most // 2 + 50), "positive": (64, 127)}.get(regime)

    def _fitted(self, draw: Draw, rank: int) -> Draw:
        return draw._replace(is_sorted=self.is_sorted and rank > 0)


REGIMES = ("ties", "tiny", "large", "offset", "negative", "huge", "non-finite")


def domains_of(samples: Sequence[Trial]) -> dict[str, Domain]:
    arrays = defaultdict(list)
    for sample in samples:
        for at, x in sample.operands.items():
            arrays[sample.names[at]].append(x.values())
    domains = {name: Domain(each) for name, each in arrays.items()}
    sizes = {n for sample in samples for x in sample.operands.values() for n in x.shape}
    for name, domain in domains.items():
        if domain.is_sorted and all(_are_offsets(x, sizes) for x in arrays[name] if x.size):
            domain.is_structured = True
    return domains


def with_draws(sample: Trial, domains: dict[str, Domain]) -> Trial:
    """The same sample, now able to make other values."""
    drawing = sample.mapped(
        lambda at, x: replace(x, draw=domains[sample.names[at]].typical(x.values()), seed=at)
    )
    return replace(drawing, is_sample=True)


def attribute_values(op: Op, name: str, samples: Sequence[Trial]) -> list[Any]:
    """The default, those of the samples, and their neighbours. Not all need be valid."""
    parameter = op.signature.parameters[name]
    known = [sample.attrs[name] for sample in samples]
    if parameter.default is not parameter.empty:
        known.insert(0, parameter.default)
    near = [other for value in known[:8] for other in _neighbours(value)]
    if get_origin(parameter.annotation) is Literal:
        near += get_args(parameter.annotation)
    elif any(isinstance(value, str) for value in known):
        near += _compared_with(op.reference, name)
    if name in ("axis", "dim"):
        near += [0, 1, -1, -2]
    return list({repr(value): value for value in (*known, *near)}.values())


def _neighbours(value: Any) -> Iterator[Any]:
    if type(value) is bool:
        yield not value
    elif type(value) is int:
        yield from (value + 1, value + 2, *[value - 1] * (value > 1))
    elif type(value) is float:
        yield from (value / 2, 0.75 * value + 0.5)
    elif type(value) in (tuple, list) and all(type(item) is int for item in value):
        yield from ((*value[:at], item + 1, *value[at + 1 :]) for at, item in enumerate(value))
        yield tuple(value[::-1])


def _compared_with(function: Any, name: str) -> Iterator[str]:
    """The strings in `name == "..."` and `name in (...)` of a function's code."""
    with suppress(TypeError):
        for load, constant in pairwise(dis.get_instructions(inspect.unwrap(function))):
            if load.argval == name and constant.opname == "LOAD_CONST":
                values = constant.argval if type(constant.argval) is tuple else [constant.argval]
                yield from (value for value in values if isinstance(value, str))


def _real(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.real, np.float64)


def _is_symmetric(x: np.ndarray) -> bool:
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] and np.allclose(x, x.mT, 1e-2)


def _is_triangular(x: np.ndarray) -> bool:
    return x.ndim > 1 and len(x) > 1 and not (np.triu(x, 1).any() and np.tril(x, -1).any())


def _sums_to_one(x: np.ndarray) -> bool:
    return bool((x >= 0).all()) and np.allclose(x.sum(-1), 1, 1e-2)


def _is_permutation(x: np.ndarray) -> bool:
    return bool((np.sort(x) == np.arange(x.shape[-1])).all())


def _are_offsets(x: np.ndarray, sizes: set[int]) -> bool:
    """Those of a ragged array's rows, which run from 0 to its size."""
    return x.dtype.kind in "iu" and x.ndim == 1 and x[0] == 0 and x[-1] in sizes
