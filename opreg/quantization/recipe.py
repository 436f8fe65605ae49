"""All that turns a float model into a quantised one, and its file."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from opreg.errors import InvalidArgumentError, ModelFileError
from opreg.files import write_atomically
from opreg.runtime.lowerings import opened

Mode = Literal["static", "dynamic", "weights"]

INT4_BLOCK_SIZE = 32

_LARGEST = float(np.finfo(np.float32).max)
_Range = tuple[
    Annotated[float, msgspec.Meta(ge=-_LARGEST, le=0)],
    Annotated[float, msgspec.Meta(ge=0, le=_LARGEST)],
]


def floats(data: bytes) -> np.ndarray:
    return np.frombuffer(data, "<f4")


def packed(values: np.ndarray) -> bytes:
    return values.astype("<f4").tobytes()


class Equalized(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A gain for each channel of a tensor, and the range that it then has."""

    gains: bytes
    range: _Range

    def __post_init__(self) -> None:
        if len(self.gains) % 4 or not all(2**-10 <= gain <= 2**10 for gain in floats(self.gains)):
            raise ValueError("Expected positive float32 as `gains`")


class Calibrated(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One layer. The checksum is of its weights, since two graphs may use one name."""

    name: str
    checksum: int
    input: _Range
    output: _Range | None = None  # of a shortcut, which waits in 8 bits for the other branch
    means: bytes = b""  # of each input channel, in float32
    attenuated: Equalized | None = None  # its input, by a product that is written before it
    amplified: Equalized | None = None  # its output, through its own weights

    def __post_init__(self) -> None:
        if len(self.means) % 4 or not np.isfinite(floats(self.means)).all():
            raise ValueError("Expected finite float32 as `means`")


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: Literal[1]
    mode: Mode
    bits: Literal[4, 8] = 8
    block_size: Annotated[int, msgspec.Meta(ge=0, le=2**20)] = 0  # 0 is a whole channel
    symmetric: bool = False
    keep_float: tuple[str, ...] = ()
    layers: tuple[Calibrated, ...] = ()

    def __post_init__(self) -> None:
        if self.mode != "weights" and (self.bits != 8 or self.block_size):
            raise ValueError("`bits` and `block_size` are for the mode 'weights'")
        if self.mode != "static" and self.symmetric:
            raise ValueError("`symmetric` is for the mode 'static'")

    @classmethod
    def of(cls, mode: Any, bits: Any, block_size: Any, symmetric: Any, keep_float: Any) -> Recipe:
        """From a user's arguments."""
        if block_size is None:
            block_size = INT4_BLOCK_SIZE if bits == 4 else 0
        values = 1, mode, bits, block_size, symmetric, keep_float
        try:
            return msgspec.convert(dict(zip(cls.__struct_fields__, values, strict=False)), cls)
        except msgspec.ValidationError as error:
            raise InvalidArgumentError(f"[quantize] {error}") from None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Recipe:
        with opened(Path(path).expanduser()) as file:
            try:
                return msgspec.json.decode(file.read().decode("utf-8-sig"), type=cls)
            except (ValueError, RecursionError) as error:
                raise ModelFileError(f"expected a quantisation recipe: {error}") from None

    def write(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, msgspec.json.format(msgspec.json.encode(self)) + b"\n")
