"""Tensors, from the model's own file or from those beside it."""

from __future__ import annotations

import os
from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from opreg.dtypes import SUPPORTED
from opreg.errors import ModelFileError
from opreg.runtime.lowerings import Weight, as_weight, check_shape, opened

_DTYPES = {code: helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes()}
WIDENED: dict[int, np.dtype[Any]] = {
    TensorProto.INT4: np.dtype(np.int8),
    TensorProto.UINT4: np.dtype(np.uint8),
}
_TYPE_NAMES = {code: name for name, code in TensorProto.DataType.items()}


def dtype_of(code: int) -> np.dtype[Any]:
    if _DTYPES.get(code) not in SUPPORTED:
        raise ModelFileError(f"the element type {_TYPE_NAMES.get(code, code)} is not supported")
    return _DTYPES[code]


class Weights:
    """Reads the tensors of the model at `path`. One that has no path has no external data."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._ranges: dict[tuple[Path, int, int], np.ndarray] = {}
        self._bytes_read: Counter[Path] = Counter()

    def read(self, proto: TensorProto, *, may_widen: bool = False) -> Weight:
        """With `may_widen`, integers of 4 bits are read as integers of 8."""
        try:
            array = self._array(proto, WIDENED.get(proto.data_type) if may_widen else None)
        except (ValueError, OverflowError) as error:
            raise ModelFileError(f"the tensor {proto.name!r}: {error}") from None
        return as_weight(array)

    def _array(self, proto: TensorProto, widened: np.dtype[Any] | None) -> np.ndarray:
        dtype, shape = widened or dtype_of(proto.data_type), tuple(proto.dims)
        check_shape(shape)
        size = -(-prod(shape) // 2) if widened else prod(shape) * dtype.itemsize
        if proto.data_location == TensorProto.EXTERNAL:
            data = self._external({entry.key: entry.value for entry in proto.external_data}, size)
        elif proto.HasField("raw_data"):
            data = np.frombuffer(proto.raw_data, np.uint8)
        else:
            return numpy_helper.to_array(proto).astype(dtype, copy=False)
        if data.size != size:
            raise ModelFileError(f"{dtype}{list(shape)} needs {size} bytes, but has {data.size}")
        if widened:
            pairs = data.view(dtype)
            data = np.stack([pairs << 4 >> 4, pairs >> 4], 1).ravel()[: prod(shape)]
        return (data != 0 if dtype.kind == "b" else data.view(dtype)).reshape(shape)

    def _external(self, entries: dict[str, str], size: int) -> np.ndarray:
        path = self._beside(entries.get("location", ""))
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        if (key := (path, offset, length)) not in self._ranges:
            with opened(path) as file:
                held = os.fstat(file.fileno()).st_size
                if not 0 <= offset <= offset + length <= held:
                    raise ModelFileError(f"it has {held} bytes, not {length} from {offset} on")
                self._bytes_read[path] += length
                if self._bytes_read[path] > held:
                    raise ModelFileError(f"its tensors overlap, and take more than {held} bytes")
                file.seek(offset)
                self._ranges[key] = np.fromfile(file, np.uint8, length)
        return self._ranges[key]

    def _beside(self, location: str) -> Path:
        if self._path is None:
            raise ModelFileError("its data is in another file; give the model's path to opreg.load")
        path = Path(os.path.realpath(self._path.parent / str(location)))
        # In a hub's cache the model is a link too, and both lead to one folder.
        folders = self._path.parent.resolve(), self._path.resolve().parent
        if not any(map(path.is_relative_to, folders)):
            raise ModelFileError(f"its data, {location!r}, lies outside the model's folder")
        return path
