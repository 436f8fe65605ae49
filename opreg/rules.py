"""Matching the configuration's rules against a call."""

from typing import Any

from opreg.config import Place, Rule
from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, unknown
from opreg.layouts import as_layout
from opreg.op import Call, Op, snapshot


def check(rule: Rule, place: Place, op: Op) -> None:
    """Raise a `ConfigError` for a condition that no call of `op` could be tested against."""
    keys = (*op.inputs, *op.attrs, "dtype", "device")
    for key, wanted in rule.when.items():
        here = place / "when" / key
        if key not in keys:
            raise here.error(unknown(f"argument of {op.name}", key, keys))
        if key in op.inputs and wanted is not None and not _is_shape_pattern(wanted):
            raise here.error(f'expected a shape such as ["*", 64, 56, 56], got {wanted!r}')
        if key == "dtype" and key not in op.attrs:
            here.check(as_dtype, wanted)
    if rule.layout:
        (place / "layout").check(as_layout, rule.layout)


def matches(rule: Rule, call: Call) -> bool:
    attrs = {}
    for key, wanted in rule.when.items():
        if key in call.op.inputs:
            spec = call.inputs[call.names.index(key)]
            holds = wanted is spec if wanted is None or spec is None else _fits(wanted, spec.shape)
        elif key in call.attrs:
            attrs[key], holds = snapshot(wanted), True
        elif key == "dtype":
            holds = call.dtype == as_dtype(wanted)
        elif key == "device":
            holds = call.device == str(wanted).lower()
        else:
            holds = str(wanted).upper() == ("NHWC" if call.channels_last else "NCHW")
        if not holds:
            return False
    return _has_attrs(call, attrs)


def _has_attrs(call: Call, wanted: dict[str, Any]) -> bool:
    """Compare in normal form, so that `strides: 1` matches a call with strides (1, 1)."""
    attrs = call.attrs | wanted
    if wanted and call.op.normalize:
        try:
            attrs |= call.op.normalize(*call.op.regroup(call.inputs), **attrs)
        except InvalidArgumentError:
            return False
    return not wanted or attrs == call.attrs


def _is_shape_pattern(pattern: Any) -> bool:
    return isinstance(pattern, list | tuple) and all(s == "*" or type(s) is int for s in pattern)


def _fits(pattern: list[Any], shape: tuple[int, ...]) -> bool:
    return len(pattern) == len(shape) and all(
        wanted in ("*", size) for wanted, size in zip(pattern, shape, strict=True)
    )
