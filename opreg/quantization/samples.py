"""Calling a model on the user's samples, under a progress bar."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Iterable, Mapping
from operator import length_hint
from typing import Any, NamedTuple, TypeVar

from opreg.errors import InvalidArgumentError, InvalidTypeError
from opreg.graph.passes import Pass
from opreg.runtime.variants import rewritten_by
from opreg.tensors.trees import is_array

T = TypeVar("T")


class Sample(NamedTuple):
    """The arguments of one call."""

    number: int
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def given_to(self, model: Callable[..., Any], rewrite: Pass | None) -> Any:
        try:
            with rewritten_by(rewrite):
                return model(*self.args, **self.kwargs)
        except Exception as error:
            error.add_note(f"in sample {self.number}")
            raise


def samples_of(given: Iterable[Any], activity: str | None = None) -> Generator[Sample, None, None]:
    """There is at least one. They are read once, so a generator will do."""
    if isinstance(given, Mapping | str | bytes | os.PathLike) or not isinstance(given, Iterable):
        raise InvalidTypeError(
            "[quantize] expected samples as an iterable, each an array, a tuple of inputs or a "
            f"dict of them, got {type(given).__name__}"
        )
    number = -1
    for number, each in enumerate(tracked(given, activity) if activity else given):
        if isinstance(each, Mapping):
            yield Sample(number, (), each)
        elif isinstance(each, tuple) or (isinstance(each, list) and any(map(is_array, each))):
            yield Sample(number, tuple(each), {})
        else:
            yield Sample(number, (each,), {})
    if number < 0:
        raise InvalidArgumentError("[quantize] expected at least one sample, got none")


def tracked(items: Iterable[T], activity: str) -> Iterable[T]:
    """With a bar on standard error, if that is a terminal or a notebook."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        return items
    return track(items, activity, length_hint(items) or None, console=console, transient=True)
