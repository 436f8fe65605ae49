"""Validation that shape rules share. The dispatcher puts the op's name before each message.

A rule runs for every node at every new size, so the common checks build a message only to raise it.
"""

import numbers
import operator
from collections.abc import Collection, Sequence
from math import prod
from typing import Any, NoReturn

import numpy as np

from opreg import InvalidArgumentError, KernelNotFoundError, Spec

Ints = int | Sequence[int]

MAX_EXTENT = 2**31 - 1
MAX_ELEMENTS = 2**40

_INTEGERS = (int, np.integer)


def refuse(expected: str, got: object) -> NoReturn:
    raise InvalidArgumentError(f"expected {expected}, got {got}")


def expect(condition: object, expected: str, got: object) -> None:
    if not condition:
        refuse(expected, got)


def integer(name: str, value: Any, least: int = 1, most: int = MAX_EXTENT) -> int:
    if type(value) is int and least <= value <= most:
        return value
    if not isinstance(value, _INTEGERS):
        refuse(f"an integer for {name}", repr(value))
    if not least <= value <= most:
        refuse(f"{name} from {least} to {most}", value)
    return operator.index(value)


def items(value: Any) -> tuple[Any, ...]:
    """The members of a sequence; anything else is its own only member."""
    if type(value) in (tuple, list):
        return tuple(value)
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)


def integers(name: str, value: Any, lengths: Collection[int], least: int) -> tuple[int, ...]:
    """A list of one of `lengths`. A single int stands for a pair."""
    if type(value) is tuple and len(value) in lengths:
        for member in value:
            if type(member) is not int or not least <= member <= MAX_EXTENT:
                break
        else:
            return value
    is_single = isinstance(value, _INTEGERS) or getattr(value, "ndim", None) == 0
    values = items(value) * 2 if is_single else items(value)
    found = tuple([integer(name, member, least) for member in values])
    if len(found) not in lengths:
        refuse(f"{' or '.join(map(str, lengths))} values for {name}", value)
    return found


def pair(name: str, value: Any, least: int = 1) -> tuple[int, ...]:
    return integers(name, value, [2], least)


def axis(name: str, value: Any, rank: int) -> int:
    """An axis counted from the front."""
    if not rank:
        refuse(f"a tensor that has an {name}", "one of rank 0")
    return integer(name, value, -rank, rank - 1) % rank


def axes(value: Any, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    found = tuple([axis("axis", member, rank) for member in items(value)])
    expect(len(set(found)) == len(found), "each axis at most once", value)
    return found


def per_axis(name: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """An integer for each of `count` axes. A single one stands for all."""
    found = tuple([integer(name, member, least) for member in items(value)])
    if len(found) not in (1, count):
        refuse(f"one value for {name}, or {count}", value)
    return found * count if len(found) == 1 else found


def number(name: str, value: Any) -> float:
    if not isinstance(value, (float, int, numbers.Real)):
        refuse(f"a number for {name}", repr(value))
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (int, np.bool_)) or value not in (0, 1):
        refuse(f"a bool for {name}", repr(value))
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(f"{name} to be one of {', '.join(choices)}", repr(value))
    return str(value)


def rank(name: str, spec: Spec, wanted: int) -> None:
    if len(spec.shape) != wanted:
        refuse(f"{name} of rank {wanted}", f"shape {spec.shape}")


def image(name: str, spec: Spec, wanted_rank: int = 4) -> None:
    """Only the batch may be empty."""
    rank(name, spec, wanted_rank)
    if not all(spec.shape[-3:]):
        refuse(f"channels, height and width of {name} above 0", spec.shape[-3:])


def shape(name: str, spec: Spec | None, wanted: tuple[int, ...]) -> None:
    if spec is not None and spec.shape != wanted:
        refuse(f"{name} of shape {wanted}", spec.shape)


def broadcasts(name: str, spec: Spec | None, wanted: tuple[int, ...]) -> None:
    if spec is not None:
        sizes = zip(reversed(spec.shape), reversed(wanted), strict=False)
        if spec.ndim > len(wanted) or not all(size in (1, full) for size, full in sizes):
            refuse(f"{name} that broadcasts to {wanted}", f"shape {spec.shape}")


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
    if max(sizes, default=0) > MAX_EXTENT or prod(filter(None, sizes)) > MAX_ELEMENTS:
        refuse("an output of at most 2**40 elements and 2**31 - 1 per axis", tuple(sizes))
    return Spec(tuple(sizes), np.dtype(element_type))
