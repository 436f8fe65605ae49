"""The .pdiparams file: tensors one after another, in the order of names that it does not hold."""

import os
import struct
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from opreg.devices.core import Spec, outline
from opreg.errors import ModelFileError
from opreg.paddle.messages import dtype_of, parse
from opreg.runtime.lowerings import Weight, as_weight, check_shape, opened
from opreg.runtime.model import Port

_HEADER = struct.Struct("<IQII")  # a version, a count of LoD tables, a version, a message's length


def read_parameters(path: Path, declared: Mapping[str, Port]) -> dict[str, Weight]:
    """By their variables. Each must be what the program declares."""
    with opened(path) as file:
        stream = _Stream(file)
        weights = {port.name: stream.parameter(port) for port in _by_name(declared)}
        if stream.left:
            raise ModelFileError(f"{stream.left} bytes follow the program's last parameter")
    return {variable: weights[port.name] for variable, port in declared.items()}


def _by_name(declared: Mapping[str, Port]) -> list[Port]:
    ports = {port.name: port for port in declared.values()}
    return [ports[name] for name in sorted(ports)]


class _Stream:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.left = file, os.fstat(file.fileno()).st_size

    def parameter(self, port: Port) -> Weight:
        try:
            return as_weight(self._array(port))
        except ModelFileError as error:
            raise ModelFileError(f"the parameter {port}: {error}") from None

    def _array(self, port: Port) -> np.ndarray:
        *zeros, length = _HEADER.unpack(self._take(_HEADER.size))
        if any(zeros):
            raise ModelFileError("it is damaged, or not a dense tensor of Paddle's")
        described = parse("Tensor", self._take(length).tobytes())
        dtype, shape = dtype_of(described.dtype), tuple(described.dims)
        check_shape(shape)
        if not port.takes(spec := Spec(shape, dtype)):
            raise ModelFileError(f"the file has {outline(spec)}; is it another program's?")
        data = self._take(prod(shape) * dtype.itemsize)
        return (data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(shape)

    def _take(self, count: int) -> Any:
        if count > self.left:
            raise ModelFileError(f"it needs {count} bytes of {self.left}; the file is truncated")
        self.left -= count
        return np.fromfile(self._file, np.uint8, count)
