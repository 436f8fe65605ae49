"""The `opreg` command. It exits with 0, with 1 if a check fails, or with 2 after a mistake."""

import sys

from opreg.cli.commands import app
from opreg.errors import OpregError


def main() -> None:
    try:
        app(prog_name="opreg")
    except (OpregError, OSError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
