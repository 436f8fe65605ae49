"""What the readers of model files share: a table of lowerings, and the errors of any format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from opreg.errors import ModelFileError, RegistrationError
from opreg.op.definition import F

Lowering = Callable[..., Any]

_LFS_POINTER = b"version https://git-lfs"
_NODES_NAMED = 3


class Lowerings:
    """By a format's name for an op. The last to be registered wins, of those for a version."""

    def __init__(self) -> None:
        self._entries: dict[str, list[tuple[int, Lowering]]] = {}

    def register(self, *names: str, since: int = 0) -> Callable[[F], F]:
        if not names or not all(isinstance(name, str) for name in names) or type(since) is not int:
            raise RegistrationError(
                f"[register_lowering] expected op names and an opset, got {names} and {since!r}"
            )

        def register(lowering: F) -> F:
            for name in names:
                self._entries.setdefault(name, []).insert(0, (since, lowering))
            return lowering

        return register

    def find(self, name: str, version: int = 0) -> Lowering | None:
        entries = self._entries.get(name, ())
        return next((lowering for since, lowering in entries if since <= version), None)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))


def refuse_unsupported(found: Iterable[tuple[str, str]], decorator: str) -> None:
    """One error for all pairs of an op that has no lowering and a node that calls it."""
    nodes_of: dict[str, list[str]] = {}
    for op, node in found:
        nodes_of.setdefault(op, []).append(node)
    lines = [f"  {op}, in {_some(nodes)}" for op, nodes in sorted(nodes_of.items())]
    if lines:
        heading = f"these ops are not supported; `{decorator}` adds one:"
        raise ModelFileError("\n".join((heading, *lines)))


def _some(nodes: list[str]) -> str:
    named, others = ", ".join(nodes[:_NODES_NAMED]), len(nodes) - _NODES_NAMED
    return f"{named} and {others} more" if others > 0 else named


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """One of a model's files, to read. A `ModelFileError` that is raised meanwhile names it."""
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise ModelFileError("not a regular file" if path.exists() else "no such file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelFileError("a Git LFS pointer stands in for the file; run `git lfs pull`")
            file.seek(0)
            yield file
    except OSError as error:
        raise ModelFileError(f"{path}: {error.strerror}") from None
    except ModelFileError as error:
        raise ModelFileError(f"{path}: {error}") from None
