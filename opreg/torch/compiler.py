"""The backend that `torch.compile` calls, and what it returns."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import msgspec
import torch

from opreg import observers
from opreg.cache import BoundedCache
from opreg.errors import CaptureError, ConfigError, unknown
from opreg.registry import Registry, default_registry
from opreg.torch import compat, table
from opreg.torch.expansion import expansions
from opreg.torch.graph import Graph, example_of, is_dense
from opreg.torch.partition import Partition
from opreg.torch.program import Env, Program
from opreg.torch.setting import Setting
from opreg.torch.tensors import is_capturing, on_current_stream
from opreg.torch.watching import Watch

MAX_PROGRAMS = 16
CALLS_TO_PAY_OFF = 8  # weights that change sooner were not worth folding
LIVE_CALLS = 512  # for which they are then read anew, before folding is tried again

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
    _graphs[compat.current_frame()] = compiled = CompiledGraph(graph, chosen)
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

    def __init__(self, setting: Setting, watch: Watch) -> None:
        weights = (setting.graph.inputs[at] for at in setting.graph.weights)
        constants = {
            x: it for x, it in zip(weights, watch.constants, strict=False) if it is not None
        }
        self.setting, self.watch = replace(setting, constants=constants), watch
        self.programs: BoundedCache[Hashable, Program] = BoundedCache(MAX_PROGRAMS)
        self.calls = 0


class CompiledGraph:
    """Dynamo passes in the weights, and uses one graph for every module of the same build."""

    def __init__(self, graph: Graph, options: CompileOptions) -> None:
        dispatcher = (options.registry or default_registry).dispatcher
        self._setting = Setting(dispatcher, options.backend, graph, expansions(graph))
        self._graph, self._freezes = graph, options.freeze
        self._positions = {node: at for at, node in enumerate(graph.inputs)}
        weights = set(() if graph.is_training else graph.weights)
        self._is_weight = [at in weights for at in range(len(graph.inputs))]
        self._is_dense = [is_dense(example_of(node)) for node in graph.inputs]
        self._is_data = [dense and at not in weights for at, dense in enumerate(self._is_dense)]
        self._written = [at for at in graph.written if self._is_dense[at]]
        self._snapshots: list[Snapshot] = []
        self._live = Snapshot(self._setting, Watch())  # for which weights are inputs like any other
        self._hasty_changes = self._live_calls = 0

    def __call__(self, *arguments: Any) -> Any:
        graph = self._graph
        arguments += graph.held
        if graph.makes_tangents or compat.is_in_forward_mode():
            self.leave_to_torch("opreg's ops have no forward-mode derivatives")
            return graph.module(*arguments)
        program = self._program(self._snapshot(arguments), arguments)
        program(env := Env(self._positions, arguments))
        return env[graph.nodes[-1]]

    def leave_to_torch(self, reason: str) -> None:
        """Report that all of a call runs in torch."""
        fallback = self._setting.fallback("the whole graph", "any dtype", reason)
        self._setting.apply_policy([fallback])
        for watcher in observers.active.get():
            watcher.on_fallback(fallback)

    def _snapshot(self, arguments: Sequence[Any]) -> Snapshot:
        is_recorded = is_capturing(self._graph.device)
        if self._live_calls > 0 or (is_recorded and not self._freezes):
            self._live_calls -= 1
            return self._live
        weights = list(compress(arguments, self._is_weight))
        for known in self._snapshots:
            if known.watch.holds(weights):
                known.calls += 1
                return known
        if is_recorded and weights:  # they would be copied only when torch's graph runs
            raise CaptureError(
                "[torch.compile] call the model once, with these weights, "
                "before torch.cuda.graph records it"
            )
        return self._renewed(weights)

    def _renewed(self, weights: Sequence[torch.Tensor]) -> Snapshot:
        """Weights that keep changing, as a teacher's do, are not worth folding for a while."""
        stale = [known for known in self._snapshots if known.watch.is_of(weights)]
        self._snapshots[:] = [known for known in self._snapshots if known not in stale]
        is_hasty = any(known.calls < CALLS_TO_PAY_OFF for known in stale)
        self._hasty_changes = self._hasty_changes + 1 if is_hasty else 0
        if self._hasty_changes > 1 and not self._freezes:
            self._live_calls = LIVE_CALLS
            return self._live
        with on_current_stream(self._graph.device):
            watch = Watch(weights, self._freezes, partial(_drop_lost, self._snapshots))
        self._snapshots.append(snapshot := Snapshot(self._setting, watch))
        return snapshot

    def _program(self, snapshot: Snapshot, arguments: Sequence[Any]) -> Program:
        written = {arguments[at].untyped_storage() for at in self._written}
        if not snapshot.watch.storages.isdisjoint(written):
            snapshot = self._live  # the call writes to a view of a weight
        is_read = self._is_dense if snapshot is self._live else self._is_data
        may_write = not written or _are_apart(written, compress(arguments, is_read))
        setting, programs = snapshot.setting, snapshot.programs
        key = setting.dispatcher.state(), table.version, may_write
        if program := programs.get(key) or programs.get((key, setting.sizes_key(arguments))):
            return program
        setting.dispatcher.loaded_scope()
        partition = Partition(
            replace(setting, may_write_inputs=may_write), self._graph.nodes, arguments
        )
        key = setting.dispatcher.state(), table.version, may_write
        sized = (key, setting.sizes_key(arguments)) if partition.is_for_these_sizes else key
        return programs.keep(sized, partition.program)


def _are_apart(written: set[torch.UntypedStorage], inputs: Iterable[torch.Tensor]) -> bool:
    """Dynamo does not guard against an input that shares its storage with one that is written."""
    storages = map(torch.Tensor.untyped_storage, inputs)
    return sum(map(written.__contains__, storages)) == len(written)


def _drop_lost(snapshots: list[Snapshot]) -> None:
    snapshots[:] = [known for known in snapshots if not known.watch.is_lost]
