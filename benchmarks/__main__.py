"""`python -m benchmarks [SUITE ...]` prints a table for each suite."""

import importlib
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

HOST_SUITES = ["dispatch", "cpu", "deconvolution", "resnet", "xpu"]


def amount(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:.4g} {unit}".strip()
    return f"{value * 1e6:.3g} us" if value < 1e-3 else f"{value * 1e3:.4g} ms"


def main(suites: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Run the named suites, or all those that need no GPU."""
    console = Console(width=150, markup=False)
    for suite in suites or HOST_SUITES:
        table = Table("case", "ours", "peer", "theirs", "ratio", "target", box=box.MARKDOWN)
        for row in importlib.import_module(f"benchmarks.{suite}").measure():
            ours, theirs = amount(row.ours, row.unit), amount(row.theirs, row.unit)
            table.add_row(row.case, ours, row.peer, theirs, f"{row.ratio:.2f}", row.verdict)
        console.print(suite, table)


if __name__ == "__main__":
    typer.run(main)
