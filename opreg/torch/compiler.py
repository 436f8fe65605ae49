"""The backend that `torch.compile` calls, and what it returns."""

from __future__ import annotations

import operator
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import msgspec
import torch
from torch.autograd import forward_ad

import opreg
from opreg.cache import BoundedCache
from opreg.dispatching.backend_table import AUTO
from opreg.errors import ConfigError, KernelNotFoundError, unknown
from opreg.registry import Registry, default_registry
from opreg.tensors.core import Tensor
from opreg.torch import table
from opreg.torch.graph import Graph, Symbols
from opreg.torch.partition import Partition
from opreg.torch.program import Env, Program
from opreg.torch.steps import Source
from opreg.torch.tensors import from_torch

MAX_PROGRAMS = 16


class CompileOptions(msgspec.Struct):
    backend: str | None = None
    freeze: bool = False
    registry: Registry | None = None


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="opreg")` calls for each graph. `mode` has no effect."""
    try:
        chosen = _validated(options or {})
    except ConfigError as error:
        return partial(_raise, error)  # dynamo would wrap an error raised here, or swallow it
    graph = Graph(module)
    if chosen.freeze and graph.is_training:
        warnings.warn(
            "[torch.compile] this call computes gradients, so opreg ignores `freeze` and leaves "
            "most of the model in torch; for inference, call it under torch.no_grad()",
            stacklevel=1,
        )
    weights = graph.weights if chosen.freeze and not graph.is_training else []
    return CompiledGraph(graph, chosen, weights)


def _validated(options: Mapping[str, Any]) -> CompileOptions:
    for name in options.keys() - CompileOptions.__struct_fields__:
        problem = unknown("option", name, CompileOptions.__struct_fields__)
        raise ConfigError(f"[torch.compile] {problem}")
    try:
        return msgspec.convert(options, CompileOptions)
    except msgspec.ValidationError as error:
        raise ConfigError(f"[torch.compile] in options: {error}") from None


def _raise(error: Exception, *_: Any) -> None:
    raise error


class Snapshot:
    """The constants and the programs for one set of weights. It goes with the first of them."""

    def __init__(self, weights: Sequence[torch.Tensor], forget: Callable[[Snapshot], Any]) -> None:
        self.programs: BoundedCache[Hashable, Program] = BoundedCache(MAX_PROGRAMS)
        self.constants: dict[Source, Tensor] = {}
        self._weights = [weakref.ref(weight, lambda _: forget(self)) for weight in weights]

    def is_of(self, weights: Sequence[torch.Tensor]) -> bool:
        return all(map(operator.is_, map(operator.call, self._weights), weights))


def _constant(constants: dict[Source, Tensor], source: Source, env: Env) -> Tensor:
    if source not in constants:
        constants[source] = opreg.constant(from_torch(source.fetch(env)))
    return constants[source]


class CompiledGraph:
    """Dynamo passes in the weights, and uses one graph for every module of the same build."""

    def __init__(self, graph: Graph, options: CompileOptions, weights: Sequence[int]) -> None:
        self._graph, self._backend = graph, options.backend
        self._dispatcher = (options.registry or default_registry).dispatcher
        self._is_weight = [at in weights for at in range(len(graph.inputs))]  # to be frozen
        self._snapshots: set[Snapshot] = set()

    def __call__(self, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:  # our ops have no tangents, and would drop them
            return self._graph.module(*arguments)
        weights = list(compress(arguments, self._is_weight))
        snapshot = next((known for known in self._snapshots.copy() if known.is_of(weights)), None)
        if snapshot is None:
            self._snapshots.add(snapshot := Snapshot(weights, self._snapshots.discard))
        key = (
            self._dispatcher.state(),
            table.version,
            *[float(arguments[at]).hex() for at in self._graph.numbers],
        )
        program = snapshot.programs.get(key)
        if program is None:
            program = snapshot.programs.keep(key, self._program(arguments, snapshot))
        return program(arguments)

    def _program(self, arguments: Sequence[Any], snapshot: Snapshot) -> Program:
        graph, scope = self._graph, self._dispatcher.scope()
        settings = scope.config.settings
        named = self._backend or scope.used_backend or settings.default_backend
        asked = scope.resolve(named)[0]
        scope.require(named)  # it must be available even if everything stays in torch
        weights = set(compress(graph.inputs, self._is_weight))
        freeze = partial(_constant, snapshot.constants)
        symbols = Symbols(graph, arguments)
        program = Partition(
            self._dispatcher, graph, symbols, self._backend, asked, weights, freeze
        ).program
        if program.fallbacks and settings.fallback == "error":
            reasons = dict.fromkeys(f"  {f.op} ({f.dtype}): {f.reason}" for f in program.fallbacks)
            heading = "[torch.compile] `fallback: error` forbids leaving these calls in torch:"
            raise KernelNotFoundError("\n".join((heading, *reasons)))
        if settings.fallback == "warn" and asked != AUTO:
            for fallback in program.fallbacks:
                self._dispatcher.warn_once(fallback)
        return program
