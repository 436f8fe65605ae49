"""The buffers and programs that a run has to itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from opreg.cache import BoundedCache
from opreg.runtime.buffers import Arenas
from opreg.runtime.device_graphs import DeviceGraph
from opreg.runtime.program import Program
from opreg.runtime.scheduling import Schedule
from opreg.runtime.steps import Launch, Live
from opreg.tensors.core import Tensor

MAX_PROGRAMS = 32
RUNS_TO_DISPLACE = 16  # how often a shape must come to take the place of another's program


class Workspace:
    def __init__(self) -> None:
        self._arenas = Arenas()
        self._programs: BoundedCache[Schedule, Program] = BoundedCache(MAX_PROGRAMS)

    def program(self, schedule: Schedule) -> Program | None:
        if program := self._programs.get(schedule):
            return program
        schedule.runs += 1
        if len(self._programs) == MAX_PROGRAMS and schedule.runs % RUNS_TO_DISPLACE:
            return None
        if any(step.plan.checks for step in schedule.steps if type(step) is Launch):
            return None
        return self._programs.keep(schedule, Program(schedule, self._arenas))

    def sole_graph(self, schedule: Schedule) -> DeviceGraph | None:
        program = self._programs.get(schedule)
        return program.sole_graph if program else None


class Replay:
    """A call that is one device graph, whose buffers a front end fills and empties itself.

    It keeps no graph alive, and lapses with the recording that it was made for.
    """

    def __init__(
        self, graph: DeviceGraph, schedule: Schedule, workspace: Workspace, idle: list[Workspace]
    ) -> None:
        self._graph, self._recording = weakref.ref(graph), graph.recordings
        self._workspace, self._idle = workspace, idle
        self._outputs = [slot.number for slot in schedule.outputs]

    def buffers(self) -> tuple[Live, list[Tensor]] | None:
        """Those of the inputs that are read and are no state, by position, and of the results."""
        if graph := self._graph():
            return graph.inputs, [graph.outputs[number] for number in self._outputs]
        return None

    def take(self) -> Callable[[], None] | None:
        """What launches the graph. None if it has lapsed, or another run has its workspace."""
        try:
            self._idle.remove(self._workspace)
        except ValueError:
            return None
        graph = self._graph()
        if graph and graph.recordings == self._recording:
            return graph.replay
        self.give_back()
        return None

    def give_back(self) -> None:
        self._idle.append(self._workspace)
