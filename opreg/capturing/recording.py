"""One run of a function as a graph, and what must stay as it is for that to stay right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import call, is_
from typing import Any

import numpy as np

from opreg.capturing.closure import Lookup, Reach
from opreg.capturing.recorder import Recorder, untraced
from opreg.devices.core import Spec
from opreg.dispatching.dispatcher import Dispatcher
from opreg.graph.builder import Builder
from opreg.graph.core import Graph, Value
from opreg.graph.requests import Request
from opreg.observers import observing
from opreg.runtime.explanation import ModelExplanation
from opreg.runtime.runner import Runner
from opreg.runtime.variants import extra_pass, rewritten_by
from opreg.tensors.core import Tensor, as_tensor
from opreg.tensors.operands import is_literal
from opreg.tensors.trees import flatten, is_array, map_leaves


class Unreplayable(Exception):
    """A replay cannot stand in for the function. The message says why."""


class _Position(int):
    """Where an array of the result stands among the graph's inputs and outputs."""


class Recording:
    def __init__(self, dispatcher: Dispatcher, optimizes: bool) -> None:
        self._dispatcher, self._optimizes = dispatcher, optimizes
        self.obstacle: str | None = None
        self._outside: list[tuple[Any, Spec]] = []
        self._result: Any = None
        self._bindings: dict[Lookup, Any] = {}
        self._states: dict[Dispatcher, Any] = {}

    def make(self, function: Callable[..., Any], inputs: list[Tensor], *arguments: Any) -> Any:
        """Call `function`, with `inputs` for the arrays in `arguments`, and return its result."""
        recorder = Recorder(builder := Builder(Request.now(self._dispatcher)))
        traced = iter([recorder.input(tensor) for tensor in inputs])
        args, kwargs = map_leaves(lambda leaf: next(traced) if is_array(leaf) else leaf, arguments)
        with observing(recorder), rewritten_by(None):
            result = function(*args, **kwargs)
        described = map_leaves(lambda x: recorder.value_of(x) if is_array(x) else x, result)
        flatten(described, leaves := list[Any]())
        made = [x for x in leaves if type(x) is Value and x.origin]
        graph = builder.graph(list(dict.fromkeys(made)))
        self._result = map_leaves(lambda leaf: self._placed(leaf, graph, builder), described)
        self._outside = [(operand, as_tensor(operand).spec) for operand in recorder.outside]
        self.obstacle = self.obstacle or recorder.obstacle
        self._watch(function, recorder, arguments)
        if not self.obstacle:
            optimizes = self._optimizes or extra_pass.get() is not None
            self._runner = Runner(self._dispatcher, _refuse, optimize=optimizes)
            self._runner.adopt(graph, builder.known, self._all_inputs(inputs))
        return map_leaves(untraced, result)

    def replay(self, inputs: list[Tensor]) -> Any:
        tensors = self._all_inputs(inputs)
        tensors += self._runner(tensors)
        return map_leaves(lambda x: tensors[x] if type(x) is _Position else x, self._result)

    def explain(self, inputs: list[Tensor]) -> ModelExplanation:
        return ModelExplanation(self._runner.schedule(self._all_inputs(inputs)))

    def is_current(self) -> bool:
        return (
            all(dispatcher.state() == state for dispatcher, state in self._states.items())
            and all(map(is_, map(call, self._bindings), self._bindings.values()))
            and all(as_tensor(operand).spec == spec for operand, spec in self._outside)
        )

    def _all_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        return inputs + [as_tensor(operand) for operand, _ in self._outside]

    def _placed(self, leaf: Any, graph: Graph, builder: Builder) -> Any:
        if type(leaf) is Value and leaf.is_constant and not leaf.origin:
            return builder.known.tensor(leaf)
        if type(leaf) is Value:
            return _Position((*graph.inputs, *graph.outputs).index(leaf))
        if not (is_literal(leaf) or type(leaf) is str):
            self.obstacle = (
                f"it returns a {type(leaf).__name__}. Return tuples, lists and dicts of tensors."
            )
        return leaf

    def _watch(self, function: Any, recorder: Recorder, arguments: Any) -> None:
        nodes = recorder.call.nodes
        self._states = {node.request.dispatcher: node.request.dispatcher.state() for node in nodes}
        flatten([node.attrs for node in nodes], attrs := list[Any]())
        if any(isinstance(value, np.ndarray) for value in attrs):
            self.obstacle = "it gives an op an array as an attribute, which a plan keeps a copy of."
        outsiders = list(recorder.outside)
        if not (outsiders or recorder.fixed):
            return
        flatten(arguments, leaves := list[Any]())
        reach = Reach([function, *(leaf for leaf in leaves if not is_array(leaf))])
        used = [owner for operand in (*outsiders, *recorder.fixed) for owner in reach.find(operand)]
        self._bindings = reach.bindings(used)
        outsiders += [each for each in recorder.fixed if isinstance(each, Tensor)]
        if reach.has_changeable_array():  # a NumPy scalar may be an element or a sum of it
            outsiders += [each for each in recorder.fixed if isinstance(each, np.generic)]
        for operand in outsiders:
            if not reach.find(operand):
                self.obstacle = (
                    f"it makes an array ({as_tensor(operand).spec}) outside opreg, or gets it in a "
                    "way that cannot be watched. Pass it in, make it beforehand, or use ops."
                )


def _refuse(call: Builder, inputs: Sequence[Any]) -> Graph:
    raise Unreplayable("the shape of an op's result depends on the data")
