"""Plain-text tables."""

import sys
from collections.abc import Iterable, Sequence
from io import StringIO


def render(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    import shutil

    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(title, overflow="fold") for title in header), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    text, width = StringIO(), shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    Console(
        file=text, width=width, markup=False, emoji=False, color_system=None, force_jupyter=False
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().strip().splitlines())


def abridged(names: Sequence[str]) -> str:
    """The layers that were fused into one call, for a cell."""
    return ", ".join(names) if len(names) <= 3 else f"{names[0]} to {names[-1]} ({len(names)})"


def duration(seconds: float) -> str:
    if seconds == float("inf"):
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def quantity(value: float, unit: str = "") -> str:
    """Three digits and a decimal prefix, as in `12.5 MB`."""
    rounded = float(f"{value:.3g}")
    power = sum(rounded >= 1000**n for n in range(1, 6))
    return f"{rounded / 1000**power:g} {' kMGTP'[power].strip()}{unit}".strip()
