"""Plain-text tables."""

import sys
from collections.abc import Container, Iterable, Sequence
from io import StringIO
from itertools import compress


def render(
    header: Sequence[str], rows: Iterable[Sequence[object]], optional: Container[str] = ()
) -> str:
    """An `optional` column is left out if it is empty."""
    import shutil

    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    cells = [list(map(_printable, row)) for row in rows]
    shown = [t not in optional or any(row[at] for row in cells) for at, t in enumerate(header)]
    columns = (Column(title, overflow="fold") for title in compress(header, shown))
    table = Table(*columns, box=box.MARKDOWN)
    for row in cells:
        table.add_row(*compress(row, shown))
    text, width = StringIO(), shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    Console(
        file=text, width=width, markup=False, emoji=False, color_system=None, force_jupyter=False
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().strip().splitlines())


def _printable(cell: object) -> str:
    """A name from a model's file must not send a terminal its escape codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(cell))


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
