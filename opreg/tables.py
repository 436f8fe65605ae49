"""Plain-text tables."""

from collections.abc import Iterable, Sequence
from io import StringIO


def render(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    text = StringIO()
    Console(
        file=text, width=200, markup=False, emoji=False, color_system=None, force_jupyter=False
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().strip().splitlines())


def duration(seconds: float) -> str:
    if seconds == float("inf"):
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
