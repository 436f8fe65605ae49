"""`tune`: the fastest kernel for every call that a model makes, as a configuration overlay."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, floor
from operator import attrgetter
from typing import Any

import numpy as np
import yaml

from opreg import observers
from opreg.devices.core import HOST, Device
from opreg.dispatching.backend_table import REFERENCE
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.errors import InvalidArgumentError
from opreg.files import write_atomically
from opreg.observers import observing, unobserved
from opreg.op.call import Call
from opreg.tables import duration, render
from opreg.tools.tuning.autotuning import Autotuner, Timing
from opreg.tools.tuning.timing import best_times

_MODEL_ROUNDS = 10
_LEAST_GAIN = 1.02  # on the whole model

HEADER = "# Kernels chosen by measured time. Load with opreg.load_config or OPREG_CONFIG.\n"


@dataclass
class Winner:
    """`default` is the kernel that would run untuned. The model makes the call `count` times."""

    op: str
    inputs: str
    when: dict[str, Any]
    best: Timing
    default: Timing
    was_sent: bool  # by its caller, to another device than that of its inputs
    shapes: tuple[str, ...] = ()  # the keys of `when` that hold one
    count: int = 1
    is_node: bool = False  # of a graph, where a needless pin would only keep it from being fused

    usual = property(attrgetter("default"))  # its name in version 0.1

    @property
    def needs_rule(self) -> bool:
        return not (self.best.problem or (self.is_node and self.best is self.default))

    @property
    def saving(self) -> float:
        return self.count * (self.default.time_with_conversions - self.best.time_with_conversions)

    def rule(self, factor: float = 1) -> dict[str, Any]:
        """For its call, or for those whose sizes are all within `factor` of that call's."""
        kernel = self.best.kernel
        choice = {"backend": kernel.backend, "kernel": kernel.name, "layout": str(kernel.layout)}
        if self.was_sent:
            del choice["backend"]  # or calls that stay where they are would be sent there too
        ranges = {
            name: [f"{ceil(n / factor)}..{floor(n * factor)}" for n in self.when[name]]
            for name in self.shapes * (factor > 1)
        }
        return {"op": self.op, "when": self.when | ranges, **choice}


@dataclass(repr=False)
class Tuning:
    """The winners, and the seconds that the whole model took without and with them."""

    winners: list[Winner]
    hardware: dict[str, str]
    untuned_time: float
    tuned_time: float
    factor: float = 1

    def widened(self, factor: float) -> Tuning:
        """With rules for sizes not seen too: those within `factor` of a call that was."""
        if not 1 <= factor <= 1024:
            raise InvalidArgumentError(f"[tune] expected a factor from 1 to 1024, got {factor!r}")
        return replace(self, factor=factor)

    @property
    def overlay(self) -> dict[str, Any]:
        """The configuration to save, or to use at once as `opreg.options(**overlay)`."""
        rules = _rules(self.winners)
        if self.factor > 1:  # the first match wins, so the narrower ranges lead
            rules += _rules(self.winners, self.factor**0.5) + _rules(self.winners, self.factor)
            firsts = {repr((rule["op"], rule["when"])): rule for rule in reversed(rules)}
            rules = [rule for rule in rules if firsts[repr((rule["op"], rule["when"]))] is rule]
        return {"version": 1, "hardware": self.hardware, "rules": rules}

    def save(self, path: str | os.PathLike[str]) -> None:
        text = yaml.safe_dump(self.overlay, sort_keys=False, default_flow_style=None, width=200)
        write_atomically(path, (HEADER + text).encode())

    def __repr__(self) -> str:
        rows = [
            (
                winner.op,
                winner.inputs,
                f"{winner.default.kernel}{' differs' if winner.default.problem else ''}",
                duration(winner.default.time_with_conversions),
                "the same" if winner.best is winner.default else winner.best.kernel,
                duration(winner.best.time_with_conversions),
            )
            for winner in self.winners
        ]
        whole = f"in all: {duration(self.untuned_time)} untuned, {duration(self.tuned_time)} tuned"
        header = ("op", "inputs", "untuned", "time", "winner", "time")
        return f"{render(header, rows)}\n{whole}"


def tune(
    dispatcher: Dispatcher, run: Callable[[], Any], progress: Callable[[str], None] | None
) -> Tuning:
    tuner = _CallTuner(dispatcher, progress)
    with observing(tuner):
        run()
    winners = list(tuner.winners.values())

    def run_tuned(rules: list[dict[str, Any]]) -> Callable[[], None]:
        with dispatcher.options(rules=rules):
            local = dispatcher.local.get()  # validated once, outside the timing

        def call() -> None:
            with dispatcher.locally(local):
                run()

        return call

    # A winner can slow its neighbours down, so the least gains are given up until the whole gains.
    while True:
        candidates = [run_tuned([]), run_tuned(_rules(winners))]
        untuned, tuned = best_times(candidates, tuner.devices, _MODEL_ROUNDS)
        changed = [w for w in winners if w.best is not w.default and not w.default.problem]
        if tuned * _LEAST_GAIN <= untuned or not changed:
            break
        for winner in sorted(changed, key=lambda w: w.saving)[: (len(changed) + 1) // 2]:
            winner.best = winner.default
    hardware = {str(device): device.describe() for device in sorted(tuner.devices)}
    return Tuning(winners, hardware, untuned, tuned)


def _rules(winners: Sequence[Winner], factor: float = 1) -> list[dict[str, Any]]:
    return [winner.rule(factor) for winner in winners if winner.needs_rule]


class _CallTuner(Observer):
    def __init__(self, dispatcher: Dispatcher, progress: Callable[[str], None] | None) -> None:
        self.winners: dict[str, Winner] = {}
        self.devices: set[Device] = {HOST}
        self._dispatcher, self._progress = dispatcher, progress

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        has_candidates = not (plan.is_decomposition or plan.fallback or plan.call.is_empty)
        is_node = observers.step.get() is not None
        if is_node and plan.call.op.view:  # it runs no kernel, unless a rule pins one
            return proceed()
        if has_candidates and plan.planner is self._dispatcher and plan.kernel.backend != REFERENCE:
            with unobserved():
                self._tune(plan, operands, is_node)
        return proceed()

    def _tune(self, plan: Plan, operands: Sequence[Any], is_node: bool) -> None:
        op, when = self._dispatcher.catalog.name_of(plan.call.op), dict(_conditions(plan.call))
        if known := self.winners.get(key := repr((op, when))):
            known.count += 1
            return
        inputs = " ".join("x".join(map(str, spec.shape)) for spec in plan.call.present[:2])
        if self._progress:
            self._progress(f"{op} {inputs}")
        was_sent = plan.names_backend and plan.site.device != plan.call.device
        self.devices.add(plan.site.device)
        best, default = Autotuner(plan, operands).winner()
        shapes = tuple(name for name in plan.call.op.inputs if when.get(name))
        self.winners[key] = Winner(
            op, inputs, when, best, default, was_sent, shapes, is_node=is_node
        )


def _conditions(call: Call) -> Iterator[tuple[str, Any]]:
    """The `when` of a rule that matches this call alone."""
    for name in call.op.inputs:
        spec = call.inputs[call.names.index(name)] if name in call.names else None
        yield name, spec and list(spec.shape)
    yield "dtype", call.dtype.name
    yield "device", str(call.device)
    for name, value in call.given_attrs.items():
        with suppress(TypeError):
            yield name, _as_yaml(value)


def _as_yaml(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return value.name
    if type(value) in (tuple, list):
        return list(map(_as_yaml, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"a configuration cannot hold {value!r}")
