"""The zoo in float16 through `torch.compile` on a GPU, against eager torch and frozen inductor.

Inductor counts with the faster of its default and reduce-overhead modes. Models compile side by
side, each in its own process, and are then timed one at a time. MODELS narrows the zoo.
"""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from benchmarks.harness import Row, geometric_mean, interleave

BATCHES = [int(size) for size in os.environ.get("BATCHES", "1 64").split()]
MODES = os.environ.get("MODES", "default reduce-overhead").split()
EAGER, INDUCTOR = "torch eager", "inductor, frozen"
CALLS = 10


def contenders(name: str, batch: int) -> dict[str, Callable[[], Any]]:
    """Each is warm, and its result is checked."""
    import torch
    import torch._inductor.config

    from benchmarks.zoo_models import ZOO, build

    def placed(x: Any) -> Any:
        is_image = x.is_floating_point()
        return x.to("cuda", torch.half, memory_format=torch.channels_last) if is_image else x.cuda()

    model, inputs = build(name).cuda(), [placed(x) for x in ZOO[name].inputs(batch)]
    exact = model(*(x.float() if x.is_floating_point() else x for x in inputs))
    model = model.to(torch.half, memory_format=torch.channels_last)
    compile = partial(torch.compile, model, dynamic=False)
    models = {
        "ours": compile(backend="opreg", options={"backend": "cuda", "freeze": True}),
        "without freeze": compile(backend="opreg", options={"backend": "cuda"}),
        **{mode: compile(mode=mode) for mode in MODES},
        EAGER: model,
    }
    calls = {contender: partial(each, *inputs) for contender, each in models.items()}
    allowed = 4 * (calls[EAGER]() - exact).abs().max() + 1e-3 * exact.abs().max()
    with torch._inductor.config.patch(freezing=True):
        for contender, call in [*calls.items()] * 3:  # a graph is recorded on a later call
            assert (call() - exact).abs().max() <= allowed, f"{contender} is wrong on {name}"
    return calls


def measure_case(name: str, batch: int, all_compiled: Any, turn: Any) -> list[Row]:
    import torch

    import opreg
    from benchmarks.cuda_timing import host_timer

    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    with torch.no_grad(), opreg.options(fallback="error"):
        try:
            calls = contenders(name, batch)
        finally:
            all_compiled.wait()
        with turn:
            times = interleave({who: host_timer(call, CALLS) for who, call in calls.items()}, 3)
    case, ours = f"{name}, batch {batch}", times["ours"]
    return [
        *[Row(case, INDUCTOR, ours, min(times[mode] for mode in MODES), 0.75) for _ in MODES[:1]],
        Row(case, EAGER, ours, times[EAGER], 1),
        Row(f"{case}, without freeze", "ours, frozen", times["without freeze"], ours),
    ]


def measure() -> Iterator[Row]:
    from benchmarks.zoo_models import chosen

    cases = [(name, batch) for name in chosen() for batch in BATCHES]
    context, rows = multiprocessing.get_context("spawn"), []
    with context.Manager() as shared, ProcessPoolExecutor(len(cases), context) as pool:
        locks = shared.Barrier(len(cases)), shared.Lock()
        for future in [pool.submit(measure_case, *case, *locks) for case in cases]:
            rows += future.result()
    yield from rows
    for peer, target in ((INDUCTOR, 1), (EAGER, None), ("ours, frozen", None)):
        if alike := [row for row in rows if row.peer == peer]:
            yield geometric_mean("geometric mean", alike, target)
