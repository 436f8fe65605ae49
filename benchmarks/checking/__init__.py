"""How many wrong kernels `check_kernel` catches, how many right ones it accepts, and how fast."""

import time
from collections.abc import Iterator

from benchmarks.checking import model_ops, right, wrong
from benchmarks.harness import Row


def measure() -> Iterator[Row]:
    groups = [
        ("wrong kernels caught", wrong.KERNELS, True, 0.95),
        ("right kernels accepted", right.KERNELS, False, 1.0),
        ("wrong kernels of model ops caught", model_ops.WRONG, True, 0.95),
        ("right kernels of model ops accepted", model_ops.RIGHT, False, 1.0),
    ]
    for case, kernels, is_wrong, target in groups:
        misjudged, start = [], time.perf_counter()
        for name, entry in kernels.items():
            misjudged += [name] * (bool(entry.failure()) != is_wrong)
        seconds = (time.perf_counter() - start) / len(kernels)
        judged = len(kernels) - len(misjudged)
        label = f"{case}: {judged} of {len(kernels)}{''.join(f', not {n}' for n in misjudged)}"
        yield Row(label, "judged rightly", len(kernels), judged, target, "kernels")
        yield Row("  time per kernel", "ten seconds", seconds, 10)
