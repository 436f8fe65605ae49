"""The backend that `torch.compile` calls, and what it returns."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import msgspec
import torch

import opreg
from opreg import observers
from opreg.cache import BoundedCache
from opreg.dispatching.backend_table import AUTO
from opreg.dispatching.selection import Fallback
from opreg.errors import ConfigError, KernelNotFoundError, unknown
from opreg.registry import Registry, default_registry
from opreg.tensors.core import Tensor
from opreg.torch import compat, table
from opreg.torch.graph import Graph, Symbols
from opreg.torch.partition import Partition
from opreg.torch.program import Env, Program
from opreg.torch.steps import Source
from opreg.torch.tensors import from_torch
from opreg.torch.watching import Watch

MAX_PROGRAMS = 16

# The latest graph of each function, by dynamo's number for it.
_graphs: weakref.WeakValueDictionary[int | None, CompiledGraph] = weakref.WeakValueDictionary()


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
    _graphs[compat.current_frame()] = compiled = CompiledGraph(graph, chosen, weights)
    return compiled


compile_graph.reset = _graphs.clear  # type: ignore[attr-defined]  # torch.compiler.reset calls it


def report_recompile_limit() -> None:
    if compiled := _graphs.get(compat.current_frame()):
        compiled.leave_to_torch("dynamo has reached its recompile_limit for this function")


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

    def __init__(self, weights: Sequence[torch.Tensor], forget: Callable[[Any], Any]) -> None:
        self.programs: BoundedCache[Hashable, Program] = BoundedCache(MAX_PROGRAMS)
        self.constants: dict[Source, Tensor] = {}
        this = weakref.ref(self)  # no cycle, so that stale copies are freed at once
        self.watch = Watch(weights, lambda: forget(this()))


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
        if self._graph.makes_tangents or compat.is_in_forward_mode():
            self.leave_to_torch("opreg's ops have no forward-mode derivatives")
            return self._graph.module(*arguments)
        weights = list(compress(arguments, self._is_weight))
        snapshot = self._snapshot(weights)
        key = (
            self._dispatcher.state(),
            table.version,
            *[float(arguments[at]).hex() for at in self._graph.numbers],
        )
        program = snapshot.programs.get(key)
        if program is None:
            program = snapshot.programs.keep(key, self._program(arguments, snapshot))
        return program(arguments)

    def leave_to_torch(self, reason: str) -> None:
        """Report that all of a call runs in torch."""
        fallback = Fallback("the whole graph", self._asked(), "any dtype", "torch", reason)
        self._apply_policy([fallback])
        for watcher in observers.active.get():
            watcher.on_fallback(fallback)

    def _snapshot(self, weights: Sequence[torch.Tensor]) -> Snapshot:
        for known in self._snapshots.copy():
            if known.watch.is_of(weights):
                if not known.watch.has_changed(weights):
                    return known
                self._snapshots.discard(known)
        self._snapshots.add(snapshot := Snapshot(weights, self._snapshots.discard))
        return snapshot

    def _program(self, arguments: Sequence[Any], snapshot: Snapshot) -> Program:
        graph, asked = self._graph, self._asked()
        weights = dict(compress(zip(graph.inputs, arguments, strict=True), self._is_weight))
        freeze = partial(_constant, snapshot.constants)
        symbols = Symbols(graph, arguments)
        program = Partition(
            self._dispatcher, graph, symbols, self._backend, asked, weights, freeze
        ).program
        self._apply_policy(program.fallbacks)
        return program

    def _asked(self) -> str:
        scope = self._dispatcher.scope()
        named = self._backend or scope.used_backend or scope.config.settings.default_backend
        scope.require(named)  # it must be available even if everything stays in torch
        return scope.resolve(named)[0]

    def _apply_policy(self, fallbacks: Sequence[Fallback]) -> None:
        policy = self._dispatcher.scope().config.settings.fallback
        if fallbacks and policy == "error":
            reasons = dict.fromkeys(f"  {f.op} ({f.dtype}): {f.reason}" for f in fallbacks)
            heading = "[torch.compile] `fallback: error` forbids leaving these calls in torch:"
            raise KernelNotFoundError("\n".join((heading, *reasons)))
        for fallback in fallbacks:
            if policy == "warn" and fallback.backend != AUTO:
                self._dispatcher.warn_once(fallback)
