"""What the readers of model files share: a table of lowerings, and the errors of any format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from opreg.errors import ModelFileError, OpregError, RegistrationError
from opreg.graph.builder import Builder
from opreg.op.definition import F
from opreg.tensors.core import Tensor, as_constant, as_tensor

Lowering = Callable[..., Any]
Weight = Tensor | np.ndarray  # a small one is an array, so that a graph merges those that are equal

MAX_NODES = 200_000  # with all functions and loops written out
MAX_DEPTH = 32  # of functions, branches and loops within each other
MAX_RANK = 32
MAX_ELEMENTS = 2**40

# What Python raises when a lowering meets inputs or attributes that its op does not allow.
_MISUSES = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_SMALL = 16  # elements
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


def lowered(
    call: Builder, op: str, node: str, lowering: Lowering, /, *inputs: Any, **attrs: Any
) -> tuple[Any, ...]:
    """A node's results. If a built-in lowering fails, the file is at fault."""
    try:
        results = call.lower(node, lowering, *inputs, **attrs)
    except _MISUSES as error:
        if isinstance(error, OpregError) or not lowering.__module__.startswith("opreg."):
            raise
        raise ModelFileError(f"{op} is malformed: {error} (in {node})") from error
    return results if isinstance(results, tuple) else (results,)


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise ModelFileError(f"its rank, {len(shape)}, is above {MAX_RANK}")
    if min(shape, default=0) < 0 or prod(filter(None, shape)) > MAX_ELEMENTS:
        raise ModelFileError(f"its shape, {list(shape)}, is impossible")


def as_weight(array: np.ndarray) -> Weight:
    return array if array.size <= _SMALL else as_constant(as_tensor(array))


def refuse_order(inputs_of: Mapping[str, Iterable[str]], node: str, name: str) -> NoReturn:
    """Say why `node` cannot read the value `name`, given what each value is computed from."""
    if name not in inputs_of:
        raise ModelFileError(f"nothing defines {name!r} (in {node})")
    try:
        TopologicalSorter(inputs_of).prepare()
    except CycleError as error:
        raise ModelFileError(f"its values form a cycle, through {error.args[1][:8]}") from None
    raise ModelFileError(f"its nodes are out of order: {node} reads {name!r} too early")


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
