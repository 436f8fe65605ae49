"""What is kept of a file: plain objects, which pickle and hold no part of the protobuf."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from opreg.runtime.lowerings import Weight


class Reference(NamedTuple):
    """In a function's body, the value of one of the caller's attributes."""

    name: str


class Node(NamedTuple):
    """An input or output that is left out has the name ""."""

    name: str
    domain: str
    op_type: str
    overload: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any]

    @property
    def op(self) -> str:
        return qualified(self.domain, self.op_type)

    @property
    def subgraphs(self) -> Iterator[Body]:
        return (value for value in self.attrs.values() if isinstance(value, Body))


class Body(NamedTuple):
    """A graph, a branch, or a function with the defaults of its attributes."""

    inputs: tuple[str, ...]
    weights: Mapping[str, Weight]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    defaults: Mapping[str, Any]


Functions = Mapping[tuple[str, str], Body]  # by op and overload


def qualified(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}::{op_type}"
