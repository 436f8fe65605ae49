"""Finding few layers to keep in float, so that the error stays within a bound."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

from opreg.quantization.samples import tracked


def fewest_in_float(
    layers: Sequence[str], error_of: Callable[[frozenset[str]], float], max_error: float
) -> list[str]:
    """`error_of` takes the layers in float. No layer of the result can be left out of it.

    Noise from several layers adds up, near enough, so the most harmful ones go first.
    """
    error_of, everything = cache(error_of), frozenset(layers)

    def suffices(kept: Sequence[str]) -> bool:
        return frozenset(kept) == everything or error_of(frozenset(kept)) <= max_error

    if suffices([]):
        return []
    harm = {each: error_of(everything - {each}) for each in tracked(layers, "Trying each layer")}
    ranked = sorted(layers, key=harm.__getitem__, reverse=True)
    kept = ranked[: bisect_left(range(len(ranked) + 1), True, key=lambda n: suffices(ranked[:n]))]
    needed: set[str] = set()
    while untried := [each for each in kept if each not in needed]:
        others = [each for each in kept if each != untried[-1]]
        if suffices(others):
            kept, needed = others, set()
        else:
            needed.add(untried[-1])
    return kept
