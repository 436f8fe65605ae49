"""Paddle 3's program: the JSON of its intermediate representation."""

from __future__ import annotations

import re
from itertools import count
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, convert, field

from opreg.dtypes import ALL, as_dtype
from opreg.errors import ModelFileError
from opreg.paddle.ir import Block, Node, Program, declared
from opreg.runtime.model import Port

LATEST_VERSION = 4

_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint", "c": "complex", "bool": "bool"}
_OVERWRITTEN = {"assign_out": 1, "batch_norm": None, "sync_batch_norm": None, "rnn": None}


class _Typed(Struct):
    """A type, or an attribute's value."""

    kind: str = field(name="#")
    data: Any = field(name="D", default=None)
    non_finite: str = field(name="VD", default="")


class _Attribute(Struct):
    name: str = field(name="N")
    value: _Typed = field(name="AT")


class _Value(Struct):
    number: int = field(name="%")
    type: _Typed | None = field(name="TT", default=None)


class _Op(Struct):
    name: str = field(name="#")
    attrs: list[_Attribute | int | str] = field(name="A", default=[])
    inputs: list[_Value] = field(name="I", default=[])
    outputs: list[_Value] | _Value = field(name="O", default=[])
    output_attrs: list[_Attribute | int] = field(name="OA", default=[])
    regions: list[_Region] = []


class _Argument(Struct):
    number: int = field(name="#")


class _Block(Struct):
    ops: list[_Op] = []
    args: list[_Argument] = []


class _Region(Struct):
    blocks: list[_Block] = []


class _Module(Struct):
    regions: tuple[_Region]


class _Format(Struct):
    magic: str
    version: int


class _File(Struct):
    base_code: _Format
    program: _Module


def decode(data: bytes) -> Program:
    try:
        file = msgspec.json.decode(data.decode("utf-8-sig"), type=_File)
        magic, version = file.base_code.magic, file.base_code.version
        if magic != "pir" or version > LATEST_VERSION:
            found = f"{magic!r} of version {version}"
            raise ModelFileError(f"expected 'pir' up to version {LATEST_VERSION}, got {found}")
        decoder = _Decoder()
        decoder.program.main = decoder.block(file.program.regions[0])
        return decoder.program
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ModelFileError(f"it is truncated, damaged, or not a Paddle model: {error}") from None


class _Decoder:
    def __init__(self) -> None:
        self.program = Program()
        self._variables = {0: ""}  # of the values that do not have their own
        self._positions = count()

    def block(self, region: _Region) -> Block:
        block = region.blocks[0] if region.blocks else _Block()
        nodes, outputs = [], list[str]()
        for op in block.ops:
            if op.name == "p":
                self._parameter(op)
                continue
            node = self._node(op)
            if node.op in ("data", "feed"):
                self._input(op, str(node.attrs.get("name")))
            elif node.op == "fetch":
                self.program.outputs.append(_port(str(node.attrs.get("name")), op))
                outputs += map(self._variable, op.inputs)
            elif node.op == "yield":
                outputs += map(self._variable, op.inputs)
            else:
                nodes.append(node)
        return Block(tuple(f"%{each.number}" for each in block.args), tuple(nodes), tuple(outputs))

    def _variable(self, value: _Value) -> str:
        return self._variables.get(value.number, f"%{value.number}")

    def _parameter(self, op: _Op) -> None:
        name, variable = convert(op.attrs, tuple[int, int, int, str])[3], _only(op)
        is_stored = op.output_attrs[0] if op.output_attrs else "__non_persistable" not in name
        if is_stored:
            self.program.parameters[self._variable(variable)] = _port(name, op)
        else:  # an RNN's dropout state, which inference does not read
            self._variables[variable.number] = ""

    def _input(self, op: _Op, name: str) -> None:
        is_stored = _attributes(op.output_attrs).get("persistable") == (True,)
        ports = self.program.parameters if is_stored else self.program.inputs
        ports[self._variable(_only(op))] = _port(name, op)

    def _node(self, op: _Op) -> Node:
        spelled = op.name.rpartition(".")[2]
        name, attrs, results = spelled.removesuffix("_"), _attributes(op.attrs), _results(op)
        inputs = tuple(map(self._variable, op.inputs))
        overwritten = _OVERWRITTEN.get(name, 0) if name != spelled else None
        if overwritten is not None and inputs[overwritten:] and results:
            self._variables[results[0].number] = inputs[overwritten]
        label = f"{str(attrs.get('struct_name', '')).lstrip('/')}{name}.{next(self._positions)}"
        name = "unpack" if op.name == "0.split" else "pick" if op.name == "0.slice" else name
        blocks = tuple(map(self.block, op.regions))
        return Node(label, name, inputs, tuple(map(self._variable, results)), attrs, blocks)


def _results(op: _Op) -> list[_Value]:
    return op.outputs if isinstance(op.outputs, list) else [op.outputs]


def _only(op: _Op) -> _Value:
    if len(results := _results(op)) != 1:
        raise ModelFileError(f"expected one result of {op.name}, got {len(results)}")
    return results[0]


def _port(name: str, op: _Op) -> Port:
    found = _only(op).type
    if not found or found.kind != "0.t_dtensor":
        raise ModelFileError(f"{name!r} is not a dense tensor")
    element, dims, *_ = convert(found.data, tuple[_Typed, list[int], Any, Any, Any])
    spelled = re.sub(r"0\.t_([a-z]+)", lambda kind: _KINDS.get(kind[1], kind[1]), element.kind)
    return declared(name, _dtype(spelled), dims)


def _dtype(name: str) -> np.dtype[Any]:
    if name not in ALL:
        raise ModelFileError(f"the element type {name!r} is not supported")
    return as_dtype(name)


def _attributes(attrs: list[Any]) -> dict[str, Any]:
    return {each.name: _value(each.value) for each in attrs if isinstance(each, _Attribute)}


def _value(typed: _Typed) -> Any:
    match typed.kind.partition(".a_")[2]:
        case "array":
            return tuple(map(_value, convert(typed.data, list[_Typed])))
        case "intarray":
            return convert(typed.data, tuple[int, ...])
        case "scalar":
            return convert(typed.data, tuple[str, int | float | bool])[1]
        case "dtype":
            name = convert(typed.data, str)
            return None if name.lower().startswith("undefined") else _dtype(name)
        case "f32" | "f64":
            return convert(typed.non_finite or typed.data, float, strict=False)
        case "i32" | "i64" | "index":
            return convert(typed.data, int)
        case "bool":
            return convert(typed.data, bool)
        case "str":
            return convert(typed.data, str)
    return typed.data
