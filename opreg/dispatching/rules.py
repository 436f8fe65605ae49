"""Matching the configuration's rules against a call."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from opreg.config.schema import Rule
from opreg.config.validation import Place
from opreg.dispatching.menus import Menu
from opreg.dispatching.scope import Scope
from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, unknown
from opreg.kernel.definition import Kernel
from opreg.layouts import BROADCAST, NCHW, PLAIN, as_layout
from opreg.op.call import Call
from opreg.op.definition import Op

Entry = tuple[Rule, Place]


class Rules:
    """The rules that match one call, in order."""

    def __init__(self, scope: Scope, call: Call) -> None:
        self._scope, self._call = scope, call
        book = scope.memo(_Book, call.op) if scope.config.rules else None
        self.matching = book.matching(call) if book and book.entries else []
        self._first: dict[str | None, int] = {}  # by backend, the position of its first rule
        for at, (rule, place) in enumerate(self.matching):
            _check_choice(scope, rule, place, call.op)
            self._first.setdefault(rule.backend and scope.resolve(rule.backend)[0], at)

    @property
    def backend(self) -> str | None:
        return self.matching[0][0].backend if self.matching else None

    def pinning(self, kernel: Kernel) -> Place | None:
        """The place of the first rule for the kernel's backend, if that rule pins the kernel."""
        firsts = self._first and [
            self._first[b] for b in (None, kernel.backend) if b in self._first
        ]
        if not firsts:
            return None
        rule, place = self.matching[min(firsts)]
        is_named = rule.kernel in (None, kernel.name)
        layouts = {as_layout(rule.layout or kernel.layout), kernel.layout}
        in_layout = len(layouts) == 1 or layouts == {PLAIN, NCHW}
        in_layout |= bool(rule.kernel) and kernel.layout is BROADCAST  # which takes every layout
        return place if (rule.kernel or rule.layout) and is_named and in_layout else None

    def missed(self) -> Iterator[tuple[Place, str]]:
        """The op's other rules, and why each does not match."""
        for rule, place in self._scope.memo(_Book, self._call.op).entries:
            if reason := _mismatch(rule, self._call):
                yield place, reason


class _Book:
    """The rules for one op, filed under the shapes that they name: tuning writes thousands."""

    def __init__(self, scope: Scope, op: Op) -> None:
        self.entries: list[Entry] = [e for e in scope.config.rules if scope.means(e[0].op, op)]
        # By the sizes that rules fix, as (input, axis) pairs, and then by the values of those.
        self._filed: dict[tuple[tuple[str, int], ...], dict[tuple[int, ...], list[int]]] = {}
        for at, (rule, place) in enumerate(self.entries):
            _check_conditions(rule, place, op)
            fixed = {
                (name, axis): size
                for name in op.inputs
                for axis, size in enumerate(rule.when.get(name) or ())
                if type(size) is int
            }
            self._filed.setdefault(tuple(fixed), {}).setdefault((*fixed.values(),), []).append(at)

    def matching(self, call: Call) -> list[Entry]:
        sizes = {
            (name, axis): size
            for name in call.op.inputs
            for axis, size in enumerate(_shape_of(call, name) or ())
        }
        shelves = (filed.get((*map(sizes.get, axes),), ()) for axes, filed in self._filed.items())  # type: ignore[arg-type]
        entries = (self.entries[at] for at in sorted(chain(*shelves)))
        return [entry for entry in entries if not _mismatch(entry[0], call)]


def _shape_of(call: Call, name: str) -> list[int] | None:
    spec = call.inputs[call.names.index(name)] if name in call.names else None
    return None if spec is None else list(spec.shape)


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
    if not rule.backend and rule.kernel in scope.memo(Menu, op).backends_of:
        return  # without loading every backend to look for it
    backends = scope.available([rule.backend] if rule.backend else scope.backend_names)
    owners = scope.memo(Menu, op).backends_of
    if rule.kernel and backends and not owners.get(rule.kernel, set()).intersection(backends):
        names = [name for name in owners if owners[name].intersection(backends)]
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
            raise here.error(f'expected a shape such as ["*", 64, 32..64, 32..], got {wanted!r}')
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
            found = _shape_of(call, key)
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
    return isinstance(pattern, list | tuple) and all(map(_sizes, pattern))


def _sizes(item: Any) -> range:
    """Those that an item of a shape stands for: none, if it is not valid."""
    if type(item) is int:
        return range(max(item, 0), item + 1)
    bounds = re.fullmatch(r"\*|(?!\.\.$)([0-9]{0,18})\.\.([0-9]{0,18})", str(item))
    return range(int(bounds[1] or 0), int(bounds[2] or 2**62) + 1) if bounds else range(0)


def _fits(pattern: list[Any], shape: list[int]) -> bool:
    return len(pattern) == len(shape) and all(
        size in _sizes(wanted) for wanted, size in zip(pattern, shape, strict=True)
    )
