"""Paddle 2's program, a `ProgramDesc`, translated into the ops of Paddle 3."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from opreg.errors import ModelFileError
from opreg.paddle.ir import Block, Node, Operand, Program, declared
from opreg.paddle.messages import DENSE_TENSOR, dtype_of, parse
from opreg.paddle.old_ops import DTYPE_ATTRIBUTES, FORMS, ONCE_OF_RANK_1, RENAMES, Form
from opreg.runtime.lowerings import MAX_DEPTH
from opreg.runtime.model import Port

_TENSOR_ARRAY = 13  # a variable's kind
_FUSIONS = ("fuse_activation", "fuse_relu", "fuse_residual_connection", "fuse_with_relu")


class _Op(NamedTuple):
    type: str
    inputs: dict[str, tuple[str, ...]]
    outputs: dict[str, tuple[str, ...]]
    attrs: dict[str, Any]


def decode(data: bytes) -> Program:
    blocks = parse("Program", data).blocks
    if not blocks:
        raise ModelFileError("it is truncated, damaged, or not a Paddle model")
    return _Decoder(blocks).decode()


class _Decoder:
    def __init__(self, blocks: Any) -> None:
        self._program = Program()
        self._unread = dict(enumerate(blocks))
        self._variables = {_text(each.name): each for block in blocks for each in block.vars}
        self._ports: dict[str, dict[int, str]] = {"feed": {}, "fetch": {}}
        self._positions = count()

    def decode(self) -> Program:
        program, nodes = self._program, self._nodes(0, 0)
        inputs, outputs = ([by[at] for at in sorted(by)] for by in self._ports.values())
        program.inputs = {name: self._port(name) for name in inputs}
        program.outputs = [self._port(name) for name in outputs]
        program.parameters = {
            name: self._port(name)
            for name, each in self._variables.items()
            if each.persistable and each.type.kind == DENSE_TENSOR
        }
        program.main = Block((), nodes, tuple(outputs))
        return program

    def _port(self, name: str) -> Port:
        if name not in self._variables or self._variables[name].type.kind != DENSE_TENSOR:
            raise ModelFileError(f"{name!r} is not a dense tensor")
        tensor = self._variables[name].type.dense.tensor
        return declared(name, dtype_of(tensor.dtype), tensor.dims)

    def _nodes(self, index: Any, depth: int) -> tuple[Node, ...]:
        if depth > MAX_DEPTH:
            raise ModelFileError(f"its branches and loops are more than {MAX_DEPTH} deep")
        if index not in self._unread:
            raise ModelFileError(f"its block {index} is missing, or is used twice")
        block = self._unread.pop(index)
        arrays = [_text(each.name) for each in block.vars if each.type.kind == _TENSOR_ARRAY]
        nodes = [Node(name, "create_array", (), (name,), {}) for name in arrays]
        for op in map(_decoded, block.ops):
            nodes += self._translated(op, f"{op.type}.{next(self._positions)}", depth)
        return tuple(nodes)

    def _translated(self, op: _Op, name: str, depth: int) -> Iterator[Node]:
        written = op.outputs.get("Out", ())
        if op.type in self._ports:
            variable = self._operand(op, "X" if op.type == "fetch" else "Out")
            if type(column := op.attrs.get("col")) is not int:
                raise ModelFileError(f"{name} has no column")
            self._ports[op.type][column] = str(variable)
        elif op.type == "conditional_block":
            taken = Block((), self._nodes(op.attrs.get("sub_block"), depth + 1), ())
            yield Node(name, "if", (self._operand(op, "Cond"),), (), {}, (taken, Block((), (), ())))
        elif op.type == "while":
            condition = str(self._operand(op, "Condition"))
            body = Block((), self._nodes(op.attrs.get("sub_block"), depth + 1), (condition,))
            yield Node(name, "while", (condition,), (), {}, (body,))
        else:
            yield (node := self._node(op, name))
            if node.op in ONCE_OF_RANK_1 and written and self._has_rank_1(written[0]):
                yield Node(name, "flatten", written[:1], written[:1], {})

    def _has_rank_1(self, name: str) -> bool:
        return name in self._variables and self._variables[name].type.dense.tensor.dims == [1]

    def _node(self, op: _Op, name: str) -> Node:
        if op.type not in FORMS:
            inputs, outputs = (tuple(map(_as_operand, by.values())) for by in op[1:3])
            return Node(name, op.type, inputs, outputs, _renamed(op.attrs, Form(op.type)))
        form = FORMS[op.type]
        sources = form.inputs.replace("*", "").replace("|", " ").split()
        unknown = [
            slot for slot, variables in op.inputs.items() if variables and slot not in sources
        ]
        if unknown := unknown + [each for each in _FUSIONS if op.attrs.get(each)]:
            raise ModelFileError(f"{op.type} is not supported with {unknown[0]} (in {name})")
        inputs = tuple(self._operand(op, word) for word in form.inputs.split())
        outputs = tuple(self._operand(op._replace(inputs={}), w) for w in form.outputs.split())
        attrs = {key: value for key, value in op.attrs.items() if key not in sources}
        return Node(name, form.op, inputs, outputs, _renamed(attrs, form))

    def _operand(self, op: _Op, word: str) -> Operand:
        for source in word.split("|"):
            slot = source.removesuffix("*")
            if variables := op.inputs.get(slot) or op.outputs.get(slot):
                return _as_operand(variables) if slot == source else variables
            if source in op.attrs:
                return self._constant(op.attrs[source])
        return ""

    def _constant(self, value: Any) -> str:
        array, constants = np.array(value), self._program.constants
        if array.dtype.kind not in "bif":
            raise ModelFileError(f"expected numbers in an attribute, got {value!r:.80}")
        constants[name := f"%{len(constants)}"] = array if array.size else array.astype(np.int64)
        return name


def _decoded(message: Any) -> _Op:
    inputs, outputs = (
        dict(sorted((_text(slot.name), tuple(map(_text, slot.variables))) for slot in slots))
        for slots in (message.inputs, message.outputs)
    )
    attrs = {}
    for each in message.attrs:
        if variables := [each.variable] if each.variable else each.variables:
            inputs[_text(each.name)] = tuple(map(_text, variables))
        elif each.name != "op_callstack":
            attrs[_text(each.name)] = _value(each.ListFields()[1:])
    if exact := attrs.pop("str_value", None):  # `value` is a float32, which large integers are not
        attrs["value"] = _number(exact, attrs.get("value"))
    return _Op(_text(message.type), inputs, outputs, attrs)


def _value(fields: list[tuple[Any, Any]]) -> Any:
    """Of an attribute or a scalar, in which one field is set. An empty list sets none."""

    def plain(item: Any) -> Any:
        return _value(item.ListFields()) if hasattr(item, "ListFields") else item

    value = fields[0][1] if fields else ()
    is_list = hasattr(value, "extend")
    return tuple(map(plain, value)) if is_list else plain(value)


def _number(spelled: Any, otherwise: Any) -> Any:
    try:
        return int(spelled) if str(spelled).lstrip("-")[:19].isdigit() else float(spelled)
    except (TypeError, ValueError):
        return otherwise


def _renamed(attrs: dict[str, Any], form: Form) -> dict[str, Any]:
    for name in filter(attrs.__contains__, DTYPE_ATTRIBUTES):
        attrs[name] = None if attrs[name] == -1 else dtype_of(attrs[name])
    renames = {**RENAMES, **form.renames}
    return {renames.get(name, name): value for name, value in attrs.items()} | dict(form.added)


def _as_operand(variables: tuple[str, ...]) -> Operand:
    return variables if len(variables) > 1 else "".join(variables)


def _text(name: str | bytes) -> str:
    if isinstance(name, bytes):
        raise ModelFileError(f"the name {name!r:.80} is not UTF-8")
    return name
