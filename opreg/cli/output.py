"""Printing a command's findings for a person or for a program."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from opreg.errors import InvalidArgumentError, OpregError
from opreg.kernel import Kernel
from opreg.tuning.contest import Timing


def show(as_json: bool, data: Any, text: object) -> None:
    print(json.dumps(data, indent=2) if as_json else text)


def progress_bar() -> Progress:
    """On standard error, and only on a terminal."""
    console = Console(stderr=True)
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def kernel_data(kernel: Kernel) -> dict[str, Any]:
    fields = ("op", "backend", "layout", "dtypes", "name", "priority")
    return {name: getattr(kernel, name) for name in fields}


def timing_data(timing: Timing) -> dict[str, Any]:
    seconds = {"time": timing.time, "time_with_conversions": timing.time_with_conversions}
    measured = {name: value if math.isfinite(value) else None for name, value in seconds.items()}
    return {**kernel_data(timing.kernel), **measured, "problem": timing.problem}


def plot_timings(timings: Sequence[Timing], title: str, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise OpregError("--plot needs matplotlib: run `pip install matplotlib`") from None
    timed = [timing for timing in reversed(timings) if math.isfinite(timing.time)]
    figure = Figure(figsize=(8, 1.4 + 0.45 * len(timed)), layout="constrained")
    axes, rows = figure.subplots(), range(len(timed))
    for offset, field in ((0.2, "time"), (-0.2, "time_with_conversions")):
        times = [1e3 * getattr(timing, field) for timing in timed]
        label = "kernel alone" if field == "time" else "with conversions"
        bars = axes.barh([row + offset for row in rows], times, 0.4, label=label, log=True)
        axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
    names = [f"{timing.kernel}{' WRONG' if timing.problem else ''}" for timing in timed]
    axes.set_yticks(rows, names, parse_math=False)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("milliseconds per call")
    axes.margins(x=0.12)
    axes.legend(loc="upper right")
    try:
        figure.savefig(path, dpi=150)
    except ValueError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error}") from None
