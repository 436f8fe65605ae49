"""Printing a command's findings for a person or for a program."""

import json
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from opreg.errors import InvalidArgumentError, OpregError
from opreg.kernel.definition import Kernel
from opreg.tables import duration
from opreg.tools.tuning.autotuning import Timing
from opreg.tools.tuning.sweeps import Sweep, draw

_LONGEST_BAR = 8  # times the fastest


def show(as_json: bool, data: Any, text: object) -> None:
    print(json.dumps(data, indent=2) if as_json else text)


def finite(number: float) -> float | None:
    """JSON has no infinity and no NaN."""
    return number if math.isfinite(number) else None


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
    measured = {name: finite(value) for name, value in seconds.items()}
    return {**kernel_data(timing.kernel), **measured, "problem": timing.problem}


def plot_timings(timings: Sequence[Timing], title: str, path: Path) -> None:
    timed = [timing for timing in reversed(timings) if math.isfinite(timing.time)]
    figure = _figure(1.6 + 0.45 * len(timed))
    axes, rows = figure.subplots(), range(len(timed))
    series = {
        "kernel alone": [timing.time for timing in timed],
        "with conversions": [timing.time_with_conversions for timing in timed],
    }
    # A reference can be a thousand times slower and would flatten every other bar.
    limit = _LONGEST_BAR * min(series["with conversions"], default=1)
    for offset, (label, times) in zip((0.2, -0.2), series.items(), strict=True):
        lengths = [min(time, limit) for time in times]
        bars = axes.barh([row + offset for row in rows], lengths, 0.4, label=label)
        labels = [f"{duration(time)}{' (cut)' if time > limit else ''}" for time in times]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    names = [f"{timing.label}{' differs' if timing.problem else ''}" for timing in timed]
    axes.set_yticks(rows, names, parse_math=False)
    axes.set(xticks=[], xlabel="time per call; * is the kernel that is selected")
    axes.margins(x=0.22)
    _save(figure, title, path)


def plot_sweep(sweep: Sweep, title: str, path: Path) -> None:
    draw(sweep, (figure := _figure(5.5)).subplots())
    _save(figure, title, path)


def _figure(height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise OpregError("--plot needs matplotlib: run `pip install matplotlib`") from None
    return Figure(figsize=(8, height), layout="constrained")


def _save(figure: Any, title: str, path: Path) -> None:
    figure.suptitle(textwrap.fill(title, 80), parse_math=False)
    figure.legend(loc="outside lower right", ncols=2)
    try:
        figure.savefig(path, dpi=150)
    except ValueError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error}") from None
