"""A model that has been read, and how it is written into a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from opreg.errors import Declined, ModelFileError
from opreg.graph import Builder, Value
from opreg.paddle.ir import Block, Node, Operand
from opreg.paddle.table import attributes_for, table
from opreg.runtime.lowerings import MAX_NODES, Weight, lowered
from opreg.runtime.model import Port


@dataclass(frozen=True, repr=False)
class PaddleSource:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    main: Block
    weights: Mapping[str, Weight]

    def build(self, call: Builder, *inputs: Value) -> Sequence[Value]:
        weights = {name: call.constant(weight) for name, weight in self.weights.items()}
        outputs = _Scope(call, weights).run(self.main, *inputs)
        if not all(type(each) is Value for each in outputs):
            raise ModelFileError("a model's outputs must be tensors")
        return outputs


@dataclass
class _Scope:
    """The variables. One that only another branch writes is None in a list, and else an error."""

    call: Builder
    variables: dict[str, Any]
    steps: int = 0

    def run(self, block: Block, *inputs: Any) -> tuple[Any, ...]:
        self.steps += 1 + len(block.nodes)
        if self.steps > MAX_NODES + 1:
            raise ModelFileError(f"with its loops written out it has more than {MAX_NODES:,} nodes")
        self.variables.update(zip(block.inputs, inputs, strict=True))
        for node in block.nodes:
            for operand, result in zip(node.outputs, self._results(node), strict=False):
                self._write(operand, result, node)
        return tuple(map(self.variables.get, block.outputs))

    def _results(self, node: Node) -> tuple[Any, ...]:
        if not (lowering := table.find(node.op)):
            raise ModelFileError(f"{node.op} is not supported (in {node.name})")
        blocks = [partial(self.run, block) for block in node.blocks]
        inputs = [self._read(operand, node) for operand in node.inputs]
        attrs = attributes_for(lowering, node.attrs)
        try:
            return lowered(self.call, node.op, node.name, lowering, *blocks, *inputs, **attrs)
        except Declined as reason:
            raise ModelFileError(f"{node.op} is not supported: {reason}") from None

    def _read(self, operand: Operand, node: Node) -> Any:
        if not isinstance(operand, str):
            return list(map(self.variables.get, operand))
        if operand and operand not in self.variables:
            raise ModelFileError(f"{node.name} reads {operand!r}, which its op does not give here")
        return self.variables[operand] if operand else None

    def _write(self, operand: Operand, result: Any, node: Node) -> None:
        if isinstance(operand, str):
            self.variables[operand] = result
        elif isinstance(result, list) and len(result) == len(operand):
            self.variables.update(zip(operand, result, strict=True))
        else:
            raise ModelFileError(f"{node.op} gives no list of {len(operand)} (in {node.name})")
