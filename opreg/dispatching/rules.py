"""Matching the configuration's rules against a call."""

from typing import Any

from opreg.config.schema import Rule
from opreg.config.validation import Place
from opreg.dispatching.scope import Scope
from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, unknown
from opreg.kernel.definition import Kernel
from opreg.layouts import as_layout
from opreg.op.call import Call
from opreg.op.definition import Op


class Rules:
    """The rules for one call's op: those that match it, in order, and why the others do not."""

    def __init__(self, scope: Scope, call: Call) -> None:
        self.matching: list[tuple[Rule, Place]] = []
        self.missed: list[tuple[Place, str]] = []
        self._scope = scope
        for rule, place in scope.config.rules:
            if rule.op == call.op.name:
                _check_conditions(rule, place, call.op)
                if reason := _mismatch(rule, call):
                    self.missed.append((place, reason))
                else:
                    _check_choice(scope, rule, place, call.op)
                    self.matching.append((rule, place))

    @property
    def backend(self) -> str | None:
        return self.matching[0][0].backend if self.matching else None

    def pinning(self, kernel: Kernel) -> Place | None:
        """The place of the first rule for the kernel's backend, if that rule pins the kernel."""
        for rule, place in self.matching:
            if rule.backend is None or self._scope.resolve(rule.backend)[0] == kernel.backend:
                is_named = rule.kernel in (None, kernel.name)
                in_layout = rule.layout is None or as_layout(rule.layout) == kernel.layout
                return place if (rule.kernel or rule.layout) and is_named and in_layout else None
        return None


def check(scope: Scope, rule: Rule, place: Place) -> None:
    """Raise a `ConfigError` for any name in a rule that does not exist."""
    op = (place / "op").check(scope.catalog.op, rule.op)
    _check_conditions(rule, place, op)
    _check_choice(scope, rule, place, op)


def _check_choice(scope: Scope, rule: Rule, place: Place, op: Op) -> None:
    if rule.backend:
        (place / "backend").check(scope.resolve, rule.backend)
    if rule.layout:
        (place / "layout").check(as_layout, rule.layout)
    if not (rule.kernel or rule.layout):
        return
    if not rule.backend and any(kernel.name == rule.kernel for kernel in scope.kernels(op)):
        return  # without loading every backend to look for it
    backends = scope.available([rule.backend] if rule.backend else scope.backend_names)
    names = {kernel.name for kernel in scope.kernels(op) if kernel.backend in backends}
    if rule.kernel and backends and rule.kernel not in names:
        raise (place / "kernel").error(
            f"{unknown(f'{op.name} kernel', rule.kernel, names)} (import your own first)"
        )


def _check_conditions(rule: Rule, place: Place, op: Op) -> None:
    keys = (*op.inputs, *op.attrs, "dtype", "device")
    for key, wanted in rule.when.items():
        here = place / "when" / key
        if key not in keys:
            raise here.error(unknown(f"argument of {op.name}", key, keys))
        if key in op.inputs and wanted is not None and not _is_shape_pattern(wanted):
            raise here.error(f'expected a shape such as ["*", 64, 56, 56], got {wanted!r}')
        if key == "dtype" and key not in op.attrs:
            here.check(as_dtype, wanted)


def _mismatch(rule: Rule, call: Call) -> str | None:
    """None if the rule applies to the call; otherwise the first condition that fails."""
    attrs = {
        key: _spelt_like(call.attrs[key], w) for key, w in rule.when.items() if key in call.attrs
    }
    for key, wanted in rule.when.items():
        found: Any
        if key in call.op.inputs:
            spec = call.inputs[call.names.index(key)]
            found = spec and list(spec.shape)
            holds = wanted is found if wanted is None or found is None else _fits(wanted, found)
        elif key in attrs:
            continue
        elif key == "dtype":
            found, holds = call.dtype, call.dtype == as_dtype(wanted)
        else:
            found = call.device if key == "device" else call.given_attrs[key]
            holds = str(wanted).lower() == found.lower()
        if not holds:
            return f"{key} is {found}, not {wanted}"
    if _has_attrs(call, attrs):
        return None
    key = next((key for key in attrs if not _has_attrs(call, {key: attrs[key]})), next(iter(attrs)))
    return f"{key} is {call.attrs[key]!r}, not {attrs[key]!r}"


def _spelt_like(found: Any, wanted: Any) -> Any:
    """`wanted` as the kind of sequence that `found` is, with each "*" filled in from it."""
    if not (isinstance(wanted, list | tuple) and isinstance(found, list | tuple)):
        return wanted
    if len(wanted) != len(found):
        return type(found)(wanted)
    return type(found)(
        f if w == "*" else _spelt_like(f, w) for f, w in zip(found, wanted, strict=True)
    )


def _has_attrs(call: Call, wanted: dict[str, Any]) -> bool:
    """Compare in normal form, so that `strides: 1` matches a call with strides (1, 1)."""
    if all(value == call.attrs[key] for key, value in wanted.items()):
        return True
    attrs = call.attrs | wanted
    if call.op.normalize:
        try:
            attrs |= call.op.normalize(*call.op.regroup(call.inputs), **attrs)
        except InvalidArgumentError:
            return False
    return attrs == call.attrs


def _is_shape_pattern(pattern: Any) -> bool:
    return isinstance(pattern, list | tuple) and all(
        size == "*" or (type(size) is int and size >= 0) for size in pattern
    )


def _fits(pattern: list[Any], shape: list[int]) -> bool:
    return len(pattern) == len(shape) and all(
        wanted in ("*", size) for wanted, size in zip(pattern, shape, strict=True)
    )
