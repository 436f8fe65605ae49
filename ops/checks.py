"""Validation that shape rules share. The dispatcher puts the op's name before each message."""

import numbers
import operator
from collections.abc import Collection, Sequence
from math import prod
from typing import Any

import numpy as np

from opreg import InvalidArgumentError, KernelNotFoundError, Spec

Ints = int | Sequence[int]

MAX_EXTENT = 2**31 - 1
MAX_ELEMENTS = 2**40


def expect(condition: object, expected: str, got: object) -> None:
    if not condition:
        raise InvalidArgumentError(f"expected {expected}, got {got}")


def integer(name: str, value: Any, least: int = 1, most: int = MAX_EXTENT) -> int:
    expect(isinstance(value, int | np.integer), f"an integer for {name}", repr(value))
    expect(least <= value <= most, f"{name} from {least} to {most}", value)
    return operator.index(value)


def items(value: Any) -> tuple[Any, ...]:
    """The members of a sequence; anything else is its own only member."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)


def integers(name: str, value: Any, lengths: Collection[int], least: int) -> tuple[int, ...]:
    """A list of one of `lengths`. A single int stands for a pair."""
    values = items(value) * (1 if isinstance(value, Sequence) or np.ndim(value) else 2)
    expect(len(values) in lengths, f"{' or '.join(map(str, lengths))} values for {name}", value)
    return tuple(integer(name, member, least) for member in values)


def pair(name: str, value: Any, least: int = 1) -> tuple[int, ...]:
    return integers(name, value, [2], least)


def axis(name: str, value: Any, rank: int) -> int:
    """An axis counted from the front."""
    expect(rank, f"a tensor that has an {name}", "one of rank 0")
    return integer(name, value, -rank, rank - 1) % rank


def axes(value: Any, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    found = tuple(axis("axis", member, rank) for member in items(value))
    expect(len(set(found)) == len(found), "each axis at most once", value)
    return found


def per_axis(name: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """An integer for each of `count` axes. A single one stands for all."""
    found = tuple(integer(name, member, least) for member in items(value))
    expect(len(found) in (1, count), f"one value for {name}, or {count}", value)
    return found * count if len(found) == 1 else found


def number(name: str, value: Any) -> float:
    expect(isinstance(value, numbers.Real), f"a number for {name}", repr(value))
    return float(value)


def flag(name: str, value: Any) -> bool:
    expect(isinstance(value, int | np.bool_) and value in (0, 1), f"a bool for {name}", repr(value))
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    known = isinstance(value, str) and value in choices
    expect(known, f"{name} to be one of {', '.join(choices)}", repr(value))
    return str(value)


def rank(name: str, spec: Spec, wanted: int) -> None:
    expect(spec.ndim == wanted, f"{name} of rank {wanted}", f"shape {spec.shape}")


def image(name: str, spec: Spec, wanted_rank: int = 4) -> None:
    """Only the batch may be empty."""
    rank(name, spec, wanted_rank)
    expect(all(spec.shape[-3:]), f"channels, height and width of {name} above 0", spec.shape[-3:])


def shape(name: str, spec: Spec | None, wanted: tuple[int, ...]) -> None:
    if spec is not None:
        expect(spec.shape == wanted, f"{name} of shape {wanted}", spec.shape)


def broadcasts(name: str, spec: Spec | None, wanted: tuple[int, ...]) -> None:
    if spec is not None:
        sizes = zip(reversed(spec.shape), reversed(wanted), strict=False)
        fits = spec.ndim <= len(wanted) and all(size in (1, full) for size, full in sizes)
        expect(fits, f"{name} that broadcasts to {wanted}", f"shape {spec.shape}")


def index(name: str, spec: Spec | None) -> None:
    dtype(name, spec, np.int32, np.int64)


def within(op: str, name: str, values: np.ndarray, least: int, most: int) -> None:
    """For references and kernels, which alone see the values of an index or a length."""
    if values.size:
        for found in (values.min(), values.max()):
            if not least <= found <= most:
                raise InvalidArgumentError(
                    f"[{op}] expected {name} from {least} to {most}, got {found}"
                )


def dtype(name: str, spec: Spec | None, *allowed: Any) -> None:
    if spec is not None and spec.dtype not in allowed:
        names = " or ".join(dict.fromkeys(np.dtype(each).name for each in allowed))
        raise KernelNotFoundError(f"expected {name} in {names} for this call, got {spec.dtype}")


def output(sizes: Sequence[int], element_type: Any) -> Spec:
    """The spec of an output whose size the attributes decide, and could make absurd."""
    sane = max(sizes, default=0) <= MAX_EXTENT and prod(filter(None, sizes)) <= MAX_ELEMENTS
    expect(sane, "an output of at most 2**40 elements and 2**31 - 1 per axis", tuple(sizes))
    return Spec(tuple(sizes), np.dtype(element_type))
