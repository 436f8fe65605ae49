"""Patterns: a subgraph to find, and what to put in its place."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opreg.op.origins import Origin


@dataclass(frozen=True, eq=False)
class Pattern:
    find: Callable[..., Any]
    replace: Callable[..., Any]
    supports: Callable[..., str | None] | None
    priority: int
    origin: Origin  # of `replace`

    @property
    def name(self) -> str:
        return str(getattr(self.replace, "__name__", "pattern")).lstrip("_")

    @property
    def optional(self) -> list[str]:
        parameters = inspect.signature(self.find).parameters
        return [name for name, parameter in parameters.items() if parameter.default is None]

    def is_replaced_by(self, new: Pattern) -> bool:
        """As when a notebook cell runs again."""
        is_same = (self.find, self.replace) == (new.find, new.replace)
        return is_same or new.origin.redefines(self.origin)
