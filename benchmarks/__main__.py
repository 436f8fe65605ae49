"""`python -m benchmarks [SUITE ...]` prints a table for each suite."""

import importlib
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness import Row
from opreg.tables import duration, render

HOST_SUITES = [
    "dispatch",
    "cpu",
    "deconvolution",
    "products",
    "resnet",
    "fusion",
    "zoo",
    "bfloat16",
    "decoding",
    "files",
    "serving",
    "tuning",
    "profiling",
    "int8",
    "quantization_error",
    "xpu",
    "checking",
]
GPU_SUITES = ["cuda", "zoo_cuda", "first_call_cuda", "tuning_cuda", "decoding_cuda", "int8_cuda"]


def amount(value: float, unit: str) -> str:
    return duration(value) if unit == "s" else f"{value:.4g} {unit}".strip()


def table(rows: list[Row]) -> str:
    cells = [
        (
            r.case,
            amount(r.ours, r.unit),
            r.peer,
            amount(r.theirs, r.unit),
            f"{r.ratio:.2f}",
            r.verdict,
        )
        for r in rows
    ]
    return render(("case", "ours", "peer", "theirs", "ratio", "target"), cells)


def draw(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes, labels = figure.subplots(), [f"{row.case}, against {row.peer}" for row in rows]
    bars = axes.barh(labels, [row.ratio for row in rows], 0.6, color="#4878a8")
    axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white", fontsize=9)
    axes.scatter([row.target for row in rows], labels, marker="|", s=200, c="k", label="target")
    axes.set_xlabel("the peer's cost over ours: longer is better")
    axes.invert_yaxis()
    figure.legend(loc="outside lower left")
    figure.savefig(path, dpi=110)


def main(
    suites: Annotated[
        list[str] | None, typer.Argument(help="By default, all without a GPU.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the rows that have a target.")] = None,
) -> None:
    """Time opreg against its peers."""
    if unknown := set(suites or ()) - {*HOST_SUITES, *GPU_SUITES}:
        raise typer.BadParameter(f"expected some of {HOST_SUITES + GPU_SUITES}, got {unknown}")
    measured = []
    for suite in suites or HOST_SUITES:
        rows = list(importlib.import_module(f"benchmarks.{suite}").measure())
        print(f"{suite}\n{table(rows)}\n", flush=True)
        measured += rows
    if plot:
        draw([row for row in measured if row.target], plot)


if __name__ == "__main__":
    typer.run(main)
