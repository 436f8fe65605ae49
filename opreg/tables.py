"""Plain-text tables."""

from collections.abc import Iterable, Sequence
from io import StringIO


def render(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.ASCII2, show_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    text = StringIO()
    Console(
        file=text, width=160, markup=False, emoji=False, color_system=None, force_jupyter=False
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
