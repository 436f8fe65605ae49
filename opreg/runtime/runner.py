"""A model as it is called: its graphs, a schedule per shape, and a program for one that returns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from opreg import observers
from opreg.cache import BoundedCache, freeze
from opreg.config.schema import Passes
from opreg.dispatching.dispatcher import Dispatcher, rehearsing
from opreg.errors import KernelNotFoundError
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Value
from opreg.graph.examples import Examples, Folded
from opreg.graph.passes import completed, optimized
from opreg.graph.requests import Request
from opreg.runtime.scheduling import Mismatch, Plans, Schedule, Scheduler
from opreg.runtime.steps import DataChanged, Live, run
from opreg.runtime.variants import PerVariant, extra_pass
from opreg.runtime.workspaces import Replay, Workspace
from opreg.tensors.core import Tensor

MAX_GRAPHS = 16
MAX_SHAPES = 128
MAX_SIGHTINGS = 512
MAX_PLANS = 8192  # after a few strides, images of nearby widths come to the same sizes
MAX_STREAMS = 8

# What a graph may raise on sizes that it was not built for. A fault of the call is raised again by
# the graph that is then built for it.
_MISFITS = (Mismatch, ValueError, LookupError, ArithmeticError, KernelNotFoundError)
_UNOPTIMISED = Passes(False, False, False, False, False, False)


class Runner:
    """Call it with tensors, and with Python numbers for the inputs that `Builder.number` made.

    `build(call, inputs)` writes the graph for a call that none so far fits. Runners that are given
    one `folded` share their constants.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        build: Callable[[Builder, Sequence[Any]], Graph],
        backend: str | None = None,
        *,
        optimize: bool = True,
        folded: Folded | None = None,
    ) -> None:
        self._dispatcher, self._build, self._backend = dispatcher, build, backend
        self._optimizes = optimize
        self._folded: Folded = WeakValueDictionary() if folded is None else folded
        self._states = PerVariant(lambda: BoundedCache[Hashable, _State](4))

    def __call__(self, inputs: Sequence[Any], *, is_recorded: bool = False) -> list[Tensor]:
        """With `is_recorded`, another library is recording the launches, so they stay plain."""
        state, key = self._state(), tuple([_key(x) for x in inputs])
        watchers = observers.active.get()
        is_plain = not all(watcher.only_looks for watcher in watchers)
        schedule = None if is_plain else state.schedules.get(key)
        if schedule is not None:
            live = {at: x for at, x in enumerate(inputs) if isinstance(x, Tensor)}
            try:
                if watchers:
                    watchers[-1].on_schedule(schedule, partial(state.run, live, is_recorded))
                else:
                    state.run(live, is_recorded, schedule)
                return [live[slot.number] for slot in schedule.outputs]
            except DataChanged:
                state.schedules[key] = None  # from now on it is scheduled for each call
        scheduler, schedule = self._scheduled(state, inputs, is_plain)
        if not is_plain and key not in state.schedules and state.admits(key):
            state.schedules.keep(key, schedule)
        live = scheduler.finish(schedule)
        return [live[slot.number] for slot in schedule.outputs]

    def schedule(self, inputs: Sequence[Any]) -> Schedule:
        """For a call that is not made yet. Only what decides a size or a branch is run."""
        state = self._state()
        with observers.unobserved():
            _, schedule = self._scheduled(state, inputs, is_plain=False)
        if (key := tuple(map(_key, inputs))) not in state.schedules:
            state.schedules.keep(key, schedule)
        return schedule

    def replay(self, inputs: Sequence[Any]) -> Replay | None:
        """For calls like the one just made with `inputs`, if that came to one device graph."""
        state = self._state()
        schedule = state.schedules.get(tuple(map(_key, inputs)))
        return state.replay(schedule, dict(enumerate(inputs))) if schedule else None

    def adopt(self, graph: Graph, known: Examples, inputs: Sequence[Any]) -> None:
        """Take a graph that was built elsewhere, by a call that has run already."""
        state = self._state()
        state.graphs = [self._finished(graph, known, state)]
        if not any(node.is_open for node in graph.nodes):
            self.schedule(inputs)

    def _state(self) -> _State:
        key = self._dispatcher.state()
        if state := self._states().get(key):
            return state
        scope = self._dispatcher.loaded_scope()  # which may load plug-ins, and so change the state
        scope.require(self._backend)
        passes = scope.config.settings.passes if self._optimizes else _UNOPTIMISED
        return self._states().keep(self._dispatcher.state(), _State(passes))

    def _scheduled(
        self, state: _State, inputs: Sequence[Any], is_plain: bool
    ) -> tuple[Scheduler, Schedule]:
        passes = None if is_plain else state.passes
        for graph in state.graphs:
            if _takes(graph, inputs):
                try:
                    scheduler = Scheduler(graph, inputs, state.plans, passes)
                    return scheduler, scheduler.schedule()
                except _MISFITS:
                    continue
        call = Builder(Request.now(self._dispatcher, self._backend), Examples(self._folded))
        graph = self._finished(self._build(call, inputs), call.known, state)
        if self._dispatcher.scope().config.settings.exhaustive_search and not graph.taps:
            copy_context().run(_rehearse, graph, inputs, passes)
        scheduler = Scheduler(graph, inputs, state.plans, passes)
        schedule = scheduler.schedule()
        state.graphs = [graph, *state.graphs[: MAX_GRAPHS - 1]]
        return scheduler, schedule

    def _finished(self, graph: Graph, known: Examples, state: _State) -> Graph:
        with observers.unobserved():
            return (
                optimized(graph, known, state.passes, extra_pass.get())
                if self._optimizes
                else completed(graph, known)
            )


class _State:
    """All that holds while the registry and its configuration stay as they are."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.graphs: list[Graph] = []
        self.plans: Plans = BoundedCache(MAX_PLANS)
        self.schedules: BoundedCache[Hashable, Schedule | None] = BoundedCache(MAX_SHAPES)
        self._sightings: BoundedCache[Hashable, bool] = BoundedCache(MAX_SIGHTINGS)
        # By stream: work that is still queued on another may be using a workspace's buffers.
        self._idle: BoundedCache[Hashable, list[Workspace]] = BoundedCache(MAX_STREAMS)

    def admits(self, key: Hashable) -> bool:
        """A shape displaces another only once it returns, so a stream of new ones evicts none."""
        if len(self.schedules) < MAX_SHAPES or self._sightings.take(key):
            return True
        self._sightings.keep(key, True)
        return False

    def run(self, live: Live, is_recorded: bool, schedule: Schedule) -> None:
        if is_recorded or observers.active.get() or not self.run_as_program(schedule, live):
            run(schedule.steps, schedule.frees, live)

    def run_as_program(self, schedule: Schedule, live: Live) -> bool:
        """False if it has none, and gets none yet."""
        idle = self._idle_for(schedule)
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            if program := workspace.program(schedule):
                program.run(live)
            return bool(program)
        finally:
            idle.append(workspace)

    def replay(self, schedule: Schedule, given: Live) -> Replay | None:
        idle = self._idle_for(schedule)
        for workspace in idle[-1:]:
            graph = workspace.sole_graph(schedule)
            if graph and graph.is_recorded_with(given):
                return Replay(graph, schedule, workspace, idle)
        return None

    def _idle_for(self, schedule: Schedule) -> list[Workspace]:
        streams = tuple([device.stream for device in schedule.devices])
        idle = self._idle.get(streams)
        return self._idle.keep(streams, []) if idle is None else idle


def _rehearse(graph: Graph, inputs: Sequence[Any], passes: Passes | None) -> None:
    """A search runs each candidate as it comes to it. Known beforehand, they compile together."""
    rehearsing.set(True)
    with observers.unobserved(), suppress(Exception):  # what is truly wrong is raised again
        Scheduler(graph, inputs, BoundedCache(MAX_PLANS), passes).schedule()


def _key(given: Any) -> Hashable:
    return given.spec if isinstance(given, Tensor) else freeze(given)


def _takes(graph: Graph, inputs: Sequence[Any]) -> bool:
    return all(
        value.takes(given.spec) if type(value) is Value else type(value.example) is type(given)  # type: ignore[union-attr]
        for value, given in zip(graph.inputs, inputs, strict=True)
    )
