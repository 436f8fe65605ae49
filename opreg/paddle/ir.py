"""What is kept of either format: plain objects, with the ops as Paddle 3 has them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opreg.runtime.model import Port

Operand = str | tuple[str, ...]  # a variable's name, "" for none, or a list of variables


class Node(NamedTuple):
    """An op that works in place writes the variable that it read."""

    name: str
    op: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attrs: Mapping[str, Any]
    blocks: tuple[Block, ...] = ()


class Block(NamedTuple):
    """The program, a branch, or a loop's body. All blocks see the same variables."""

    inputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]


@dataclass
class Program:
    """What a decoder fills in. The ports are by their variables."""

    main: Block = field(default_factory=lambda: Block((), (), ()))
    inputs: dict[str, Port] = field(default_factory=dict)
    outputs: list[Port] = field(default_factory=list)
    parameters: dict[str, Port] = field(default_factory=dict)  # those in the .pdiparams
    constants: dict[str, np.ndarray] = field(default_factory=dict)


def names_in(operands: tuple[Operand, ...]) -> Iterator[str]:
    for operand in operands:
        yield from filter(None, (operand,) if isinstance(operand, str) else operand)


def declared(name: str, dtype: np.dtype[Any], dims: list[int]) -> Port:
    return Port(name, dtype, tuple(None if size < 0 else size for size in dims))
