"""The package with which a new backend starts."""

import re
from collections.abc import Container
from importlib.resources import files
from pathlib import Path
from string import Template

from opreg.errors import InvalidArgumentError


def write_backend(name: str, folder: Path, taken: Container[str]) -> None:
    """`folder` must be new, so that nothing is overwritten."""
    if not re.fullmatch(r"[a-z](_?[a-z0-9]){0,39}", name):
        raise InvalidArgumentError(
            f"expected a name of up to 40 lower-case letters and digits, such as npu, got {name!r}"
        )
    if name in taken:
        raise InvalidArgumentError(f"there is a backend named {name} already")
    folder.mkdir(parents=True)
    (package := folder / f"opreg_{name}").mkdir()
    for path in (folder / "pyproject.toml", package / "__init__.py", package / "kernels.py"):
        template = (files(__package__) / "templates" / f"{path.name}.in").read_text("utf-8")
        path.write_text(Template(template).substitute(name=name), "utf-8")
