"""Kinds of kernel argument, beside ints, NumPy scalars, `@inline` functions and tuples of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

# numba infers the types of device code, so these only tell the reader.
Pointer = Any  # indexed and offset as in C; None for an absent array
Value = Any  # a number of some pointer's type
Formula = Callable[..., Any]  # an `@inline` function

NARROW = 1 << 29
REGISTERS = 256  # the elements in one call of `registers`; those that go unused cost nothing


class Fixed(int):
    """An int that is compiled into the kernel. Each value costs a compile, so sizes never are."""

    def __repr__(self) -> str:
        return f"Fixed({int(self)})"


class Config(NamedTuple):
    """How a kernel is compiled and launched."""

    shared_bytes: int = 0  # of `stages`, for each block
    blocks: int | None = None  # that must fit a multiprocessor's registers together
    # Whether ints, offsets and what is divided stay below NARROW. Then an address takes one
    # instruction in place of five.
    is_narrow: bool = False
    prefetched_bytes: int = 0  # of the second array, while the kernel before this one still runs
    cluster: int = 1  # the adjacent blocks that run together, from compute capability 9.0


class Divisor(NamedTuple):
    """A size, with what it takes to divide by it through one multiplication."""

    value: int
    magic: int
    shift: int


def divisor(value: int) -> Divisor:
    """`n // value` is `2n * magic >> 64 + shift` for every n below 2**62."""
    shift = max(value, 1).bit_length() - 1
    return Divisor(value, 2 ** (63 + shift) // max(value, 1) + 1, shift)
