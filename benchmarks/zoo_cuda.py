"""The zoo in float16 through `torch.compile` on a GPU, against eager torch and frozen inductor.

Inductor counts with the faster of its default and reduce-overhead modes. Its `freezing` spares
dynamo the weights' guards, whatever the backend, so it is on for both. Models compile side by
side, each in its own process, and are then timed one at a time. MODELS narrows the zoo.
"""

import copy
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

import opreg
from benchmarks.cuda_timing import host_timer, memory_in_use, peak_memory
from benchmarks.harness import Row, geometric_mean, interleave
from benchmarks.zoo_models import ZOO, build, chosen

BATCHES = [int(size) for size in os.environ.get("BATCHES", "1 64").split()]
MODES = os.environ.get("MODES", "default reduce-overhead").split()
OURS, EAGER, INDUCTOR = "ours", "torch eager", "inductor, frozen"
LIVE = "without freeze"
CALLS, ROUNDS = 30, 4  # eager torch and large batches make a sixth of the calls


def placed(x: torch.Tensor) -> torch.Tensor:
    is_image = x.is_floating_point()
    return x.to("cuda", torch.half, memory_format=torch.channels_last) if is_image else x.cuda()


def contenders(name: str, batch: int) -> tuple[dict[str, Callable[[], Any]], torch.Tensor]:
    """Each as a call, and the result in float32."""
    model, inputs = build(name).cuda(), [placed(x) for x in ZOO[name].inputs(batch)]
    exact = model(*(x.float() if x.is_floating_point() else x for x in inputs))
    model = model.to(torch.half, memory_format=torch.channels_last)

    def compile(**options: Any) -> Any:
        return torch.compile(copy.deepcopy(model), dynamic=False, **options)

    models = {EAGER: model, OURS: compile(backend="opreg", options={"freeze": True})}
    if batch == min(BATCHES):  # where the host's work has the largest share
        models[LIVE] = compile(backend="opreg")
    models |= {mode: compile(mode=mode) for mode in MODES}
    return {who: partial(each, *inputs) for who, each in models.items()}, exact


def warmed_up(who: str, call: Callable[[], Any], exact: torch.Tensor, allowed: float) -> float:
    """The MB that it needs beside the model's weights."""
    before = memory_in_use()
    results = [call().clone() for _ in range(4)]  # a graph is recorded on a later call
    errors = [float((each - exact).abs().max()) for each in results]
    assert all(error <= allowed for error in errors), f"{who} is off by {errors}, of {allowed}"
    results.clear()
    return (peak_memory(call) - before) / 1e6


def measure_case(name: str, batch: int, all_compiled: Any, turn: Any) -> list[Row]:
    from torch._inductor import config

    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    config.compile_threads = 1  # the other cases have the other processors
    with torch.no_grad(), opreg.options(fallback="error"), opreg.use("cuda"):
        try:
            calls, exact = contenders(name, batch)
            allowed = 4 * (calls[EAGER]() - exact).abs().max() + 1e-3 * exact.abs().max()
            costs = {}
            for who, call in calls.items():
                with config.patch(freezing=who != LIVE):
                    costs[who] = warmed_up(f"{name}, batch {batch}, {who}", call, exact, allowed)
            weights = sum(each.nbytes for each in calls[EAGER].func.parameters()) / 1e6
        finally:
            all_compiled.wait()
        with turn:
            counts = {who: CALLS // (6 if who == EAGER or batch > 1 else 1) for who in calls}
            times = interleave(
                {who: host_timer(f, counts[who]) for who, f in calls.items()}, ROUNDS
            )
    case, ours = f"{name}, batch {batch}", times[OURS]
    rows = [Row(case, EAGER, ours, times[EAGER], 1)]
    if LIVE in times:
        rows.append(Row(case, f"ours, {LIVE}", ours, times[LIVE]))
    if MODES:
        best = min(MODES, key=times.__getitem__)
        memory = costs[OURS], costs[MODES[0]]
        rows += [
            Row(case, INDUCTOR, ours, times[best], 0.75),
            Row(case, "inductor's memory", *(each + weights for each in memory), 1 / 1.2, "MB"),
        ]
    return rows


def measure() -> Iterator[Row]:
    cases = [(name, batch) for name in chosen() for batch in BATCHES]
    context, rows = multiprocessing.get_context("spawn"), []
    with context.Manager() as shared, ProcessPoolExecutor(len(cases), context) as pool:
        locks = shared.Barrier(len(cases)), shared.Lock()
        for future in [pool.submit(measure_case, *case, *locks) for case in cases]:
            rows += future.result()
    for peer in dict.fromkeys(row.peer for row in rows):
        yield from (alike := [row for row in rows if row.peer == peer])
        yield geometric_mean("geometric mean", alike, 1 if peer == INDUCTOR else None)
