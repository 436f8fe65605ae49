"""Attention from its products, scale, mask and softmax."""

from itertools import product
from typing import Any

import numpy as np

from opreg.graph import Builder, Stage, Value
from opreg.ops.patterns.common import PART, Find, meant, replaces

# A score that is added to a number below this changes nothing, so filling and adding agree.
_SWALLOWS_SCORES = -1e30


def _spelled(scaling: str | None, masking: str | None, is_biased: bool, clears_nan: bool) -> Find:
    def find(
        call: Any, query: Any, key: Any, value: Any, mask: Any, bias: Any,
        *, axis: Any, factor: Any, fill: Any,
    ) -> Any:  # fmt: skip
        scores = call("matmul", query, key, transpose_y=True)
        if scaling:
            scores = call(scaling, scores, factor)
        if masking == "add":
            scores = call("add", scores, mask)
        elif masking:
            scores = call("where", mask, *((scores, fill) if masking == "keep" else (fill, scores)))
        weights = call("softmax", call("add", scores, bias) if is_biased else scores, axis)
        if clears_nan:
            weights = call("where", call("isnan", weights), 0, weights)
        return call("matmul", weights, value)

    return find


def _multiplier(scaling: str | None, factor: Any) -> Any:
    meant(scaling != "divide" or factor != 0)
    return 1 / factor if scaling == "divide" else factor


def _register(scaling: str | None, masking: str | None, is_biased: bool, clears_nan: bool) -> None:
    @replaces(_spelled(scaling, masking, is_biased, clears_nan))
    def _attention(
        call: Builder,
        query: Value,
        key: Value,
        value: Value,
        *,
        axis: int,
        mask: Any = None,
        bias: Any = None,
        factor: Any = 1.0,
        fill: Any = None,
    ) -> Any:
        meant(axis == query.ndim - 1 and 2 <= query.ndim == key.ndim == value.ndim <= 4)
        if masking in ("keep", "fill"):
            meant(fill < _SWALLOWS_SCORES and query.dtype != np.float16)
            if fill == -np.inf and not is_biased:  # a bool mask also hides a score that is NaN
                mask = mask if masking == "keep" else call("logical_not", mask)
            else:
                terms = [call.tensor(number, query.dtype) for number in (0, fill)]
                mask = call("where", mask, *terms[:: 1 if masking == "keep" else -1])
        mask = call("add", mask, bias) if is_biased else mask
        scale = _multiplier(scaling, factor)
        if query.ndim == 4:
            return call("attention", query, key, value, mask, scale=scale)
        leading = (1,) * (4 - query.ndim)
        heads = [call("reshape", x, (*leading, *x.sizes)) for x in (query, key, value)]
        out = call("attention", *heads, mask, scale=scale)
        return call("reshape", out, out.sizes[len(leading) :])


for _scaling, _clears_nan in product((None, "multiply", "divide"), (False, True)):
    _register(_scaling, None, False, _clears_nan)
    for _masking, _is_biased in product(("add", "keep", "fill"), (False, True)):
        _register(_scaling, _masking, _is_biased, _clears_nan)


def _register_scaled(position: int, scaling: str) -> None:
    def scaled(
        call: Any, query: Any, key: Any, value: Any, mask: Any = None, *, factor: Any, **attrs: Any
    ) -> Any:
        inputs = [query, key, value, mask]
        inputs[position] = call(scaling, inputs[position], factor)
        return call("attention", *inputs, **attrs)

    @replaces(scaled, priority=PART)
    def _factor_into_scale(
        call: Builder,
        query: Value,
        key: Value,
        value: Value,
        mask: Any,
        *,
        factor: Any,
        **attrs: Any,
    ) -> Any:
        meant(attrs["scale"] is not None)
        scale = attrs["scale"] * _multiplier(scaling, factor)
        return call("attention", query, key, value, mask, **attrs | {"scale": scale})


for _position, _scaling in product((0, 1), ("multiply", "divide")):
    _register_scaled(_position, _scaling)


@replaces(
    lambda call, query, key, value, mask=None, **attrs: call(
        "attention", call("add", query, 0), key, value, mask, **attrs
    ),
    priority=PART,
)
def _nothing_added(
    call: Builder, query: Value, key: Value, value: Value, mask: Any, **attrs: Any
) -> Any:
    """Paddle's `scale` adds its bias of 0, which only changes a sign that no score shows."""
    return call("attention", query, key, value, mask, **attrs)


@replaces(
    lambda call, query, key, value, mask, **attrs: call(
        "attention", query, key, value, mask, **attrs
    ),
    priority=PART,
)
def _known_mask(
    call: Builder, query: Value, key: Value, value: Value, mask: Value, **attrs: Any
) -> Any:
    """Without a mask, kernels pass over what no query sees, and vendors' take their fastest way."""
    meant(not attrs["causal"])
    if mask.stage is Stage.DATA:
        return _causal_and_padded(call, query, key, value, mask, attrs)
    if call.decide(_is_causal, mask, query.sizes[2], key.sizes[2]):
        attrs |= {"causal": True, "alignment": "bottom_right"}
    else:
        meant(call.decide(_shows, mask, True))
    return call("attention", query, key, value, **attrs)


def _causal_and_padded(
    call: Builder, query: Value, key: Value, value: Value, mask: Value, attrs: Any
) -> Any:
    both = mask.made_by("logical_and")
    meant(both and len(both.values) == 2 and all(x.dtype == bool for x in both.values))
    known, padding = sorted(both.values, key=lambda x: x.stage)  # type: ignore[union-attr]
    meant(known.stage is not Stage.DATA)
    meant(call.decide(_is_causal, known, query.sizes[2], key.sizes[2]))
    causal = {"causal": True, "alignment": "bottom_right"}
    return call("attention", query, key, value, padding, **attrs | causal)


def _is_causal(mask: np.ndarray, queries: int, keys: int) -> bool:
    return queries <= keys and _shows(mask, np.tri(queries, keys, keys - queries, bool))


def _shows(mask: np.ndarray, seen: Any) -> bool:
    if mask.dtype == bool:
        return bool(np.all(mask == seen))
    return bool(np.all(np.where(seen, mask == 0, mask.astype(np.float32) < _SWALLOWS_SCORES)))


def _repeated(call: Any, x: Any, wide: Any, flat: Any) -> Any:
    return call("reshape", call("expand", x, wide), flat)


def _on_repeated_heads(
    call: Any, query: Any, key: Any, value: Any, mask: Any = None,
    *, wide: Any, flat: Any, wide_value: Any, flat_value: Any, **attrs: Any,
) -> Any:  # fmt: skip
    repeats = _repeated(call, key, wide, flat), _repeated(call, value, wide_value, flat_value)
    return call("attention", query, *repeats, mask, **attrs)


@replaces(_on_repeated_heads, priority=PART)
def _grouped_heads(
    call: Builder, query: Value, key: Value, value: Value, mask: Any,
    *, wide: Any, flat: Any, wide_value: Any, flat_value: Any, **attrs: Any,
) -> Any:  # fmt: skip
    meant(key.ndim == 5 and key.sizes[2] == 1 and key.sizes == value.sizes)
    batch, groups, _, positions, depth = key.sizes
    for x, expanded, shape in ((key, wide, flat), (value, wide_value, flat_value)):
        heads = groups * call("expand", x, expanded).sizes[2]
        meant(_repeated(call, x, expanded, shape).sizes == (batch, heads, positions, depth))
    shared = [call("reshape", x, (batch, groups, positions, depth)) for x in (key, value)]
    return call("attention", query, *shared, mask, **attrs)
