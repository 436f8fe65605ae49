"""Where a registration came from: for messages, and to tell a reload from a clash."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple


class Origin(NamedTuple):
    identity: str  # equal for a function and its redefinition
    place: str
    importing: str  # the module whose body was running
    run: object  # that body's code, which is new each time a cell runs or a module is reloaded

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Origin:
        inner = inspect.unwrap(function)
        code = getattr(inner, "__code__", None)
        name = getattr(inner, "__qualname__", repr(inner))
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else name
        module = getattr(inner, "__module__", None)
        identity = f"{module}:{name}"
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame is None:
            return cls(identity, place, "", None)
        return cls(identity, place, frame.f_globals.get("__name__", ""), frame.f_code)

    @property
    def is_built_in(self) -> bool:
        return self.identity.startswith("opreg.")

    def is_same_function(self, other: Origin) -> bool:
        """Lambdas share one name, so two of them in one file are told apart by their lines."""
        if self.identity.endswith("<lambda>") and self.run is other.run:
            return self.place == other.place
        return self.identity == other.identity

    def redefines(self, other: Origin) -> bool:
        """As when a notebook cell runs again; not so for namesakes within one file."""
        return self.identity == other.identity and self.run is not other.run

    def is_within(self, package: str) -> bool:
        return f"{self.importing}.".startswith(f"{package}.")
