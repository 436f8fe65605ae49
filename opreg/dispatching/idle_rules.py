"""Finding the rules that no call can ever match."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np

from opreg.cache import freeze
from opreg.config.schema import Layer, Rule
from opreg.devices.core import HOST, Spec, known_devices
from opreg.dispatching.scope import Scope
from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, OpregError, unknown
from opreg.op.call import Call
from opreg.op.definition import Op
from opreg.tensors.operands import specs_of

_MAX_PROBES = 40


def idle_rules(scope: Scope, layer: Layer, expects_ops: bool) -> Iterator[str]:
    """A message for each. With `expects_ops`, the program may yet define ops of its own."""
    earlier: dict[str, Any] = {}
    reasons: dict[Any, str | None] = {}
    probes = cache(_sample_calls)
    for at, values in enumerate(layer.values["rules"]):
        rule, place = Rule(**values), layer.place / "rules" / at
        key = repr((rule.op, rule.backend, sorted(rule.when.items())))
        catch_all = repr((rule.op, rule.backend, []))
        reason = None
        if first := earlier.get(key) or earlier.get(catch_all):
            reason = f"{first} takes all its calls"
        elif op := scope.catalog.find(rule.op):
            for condition in rule.when.items():
                if (known := (op, freeze(condition))) not in reasons:
                    reasons[known] = _impossible(scope, op, *condition, partial(probes, op))
                reason = reason or reasons[known]
        elif "::" not in rule.op and (not expects_ops or _is_misspelt(rule.op, scope)):
            reason = unknown("op", rule.op, scope.catalog.ops)
        earlier.setdefault(key, place)
        if reason:
            yield f"{place} can never match: {reason}"


def _is_misspelt(name: str, scope: Scope) -> bool:
    return bool(get_close_matches(name.lower(), scope.catalog.ops, 1, 0.8))


def _impossible(
    scope: Scope, op: Op, key: str, wanted: Any, probes: Callable[[], list[Call]]
) -> str | None:
    """Why no call meets one condition. A malformed one is left to the error on its first use."""
    if key in op.inputs and wanted is None:
        return None if key in op.optional else f"{op.name} always has the input {key}"
    if key == "dtype" and key not in op.attrs:
        with suppress(InvalidArgumentError):
            name = as_dtype(wanted).name
            if op.is_built_in and name not in op.dtypes and not _has_kernel(scope, op, name):
                return f"{op.name} is defined for {', '.join(op.dtypes)}"
    elif key == "device" and key not in op.attrs:
        return _no_device(scope, str(wanted).lower())
    elif op.is_built_in and key in op.signature.parameters:
        refusals = [_refusal(call, key, wanted) for call in probes()]
        return refusals[0] if refusals and all(refusals) else None
    return None


def _has_kernel(scope: Scope, op: Op, dtype: str) -> bool:
    return any(dtype in kernel.dtypes for kernel in scope.kernels(op))


def _no_device(scope: Scope, name: str) -> str | None:
    if name == HOST or name in known_devices:
        return None
    try:
        device = scope.find_device(name)
    except InvalidArgumentError:
        return unknown("device", name, [HOST, *scope.backend_names])
    except OpregError:
        return None  # it may be there on another machine
    return None if device == name else f"the device of {name} is called {device}"


def _sample_calls(op: Op) -> list[Call]:
    samples = op.samples(np.random.default_rng(0), np.dtype(op.dtypes[-1])) if op.samples else ()
    bound = (op.arguments(*s.inputs, **s.attrs) for s in islice(samples, _MAX_PROBES))
    return [Call.validate(op, specs_of(op.flatten(inputs)), attrs) for inputs, attrs, *_ in bound]


def _refusal(call: Call, key: str, wanted: Any) -> str | None:
    """The op's objection to a sample with the condition in it, unless other sizes would meet it."""
    op, specs, attrs = call.op, list(call.inputs), call.given_attrs
    if "data_format" in attrs and op.images:
        attrs["data_format"] = "NCHW"
    if key == "data_format":
        attrs[key] = str(wanted).upper()
    elif key in op.attrs:
        attrs[key] = [1 if w == "*" else w for w in wanted] if type(wanted) is list else wanted
    elif key in call.names and type(wanted) is list:
        specs[call.names.index(key)] = Spec((1,) * len(wanted), call.dtype)
    try:
        Call.validate(op, specs, list(attrs.values()))
    except OpregError as error:
        message = str(error).partition("] ")[2]
        # What depends on sizes is never said in these words.
        signs = (f"{key} of rank", f"for {key}", f"{key} to be one of", f"{key} from 1", f"{key} '")
        return message if any(sign in message for sign in signs) else None
    return None
