"""What the built-in patterns share."""

from collections.abc import Callable
from typing import Any

from opreg import Declined, register_pattern
from opreg.op import F

Find = Callable[..., Any]

# Smaller patterns give each computation one spelling, and then larger ones find it.
SPELLING, WHOLE, PART, LAST_RESORT = 30, 20, 10, 0
AFTER_QUANTIZING = -10  # which must see each layer on its own


def replaces(*finds: Find, priority: int = WHOLE, **keywords: Any) -> Callable[[F], F]:
    """`register_pattern`, for several spellings of one computation."""

    def register(replace: F) -> F:
        for find in finds:
            register_pattern(find, priority=priority, **keywords)(replace)
        return replace

    return register


def meant(condition: Any) -> None:
    """Pass over, without a note, what only looked like the pattern."""
    if not condition:
        raise Declined
