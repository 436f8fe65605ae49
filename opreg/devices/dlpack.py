"""DLPack for host arrays. NumPy does the work, but knows no bfloat16: that travels as uint16."""

import ctypes
from typing import Any

import numpy as np

from opreg.dtypes import bfloat16

CPU = 1
_HOST_DEVICE_TYPES = (CPU, 3)  # 3 is pinned memory
_DEVICE_NAMES = {2: "cuda", 4: "opencl", 7: "vulkan", 8: "metal", 10: "rocm", 13: "cuda"}
_UINT, _BFLOAT = 1, 4

# Where DLTensor.dtype.code lies in each kind of capsule.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_name(producer: Any) -> str:
    kind, index = producer.__dlpack_device__()
    if kind in _HOST_DEVICE_TYPES:
        return "cpu"
    return f"{_DEVICE_NAMES.get(kind, f'dlpack{int(kind)}')}:{index}"


def export(array: np.ndarray, **options: Any) -> Any:
    if array.dtype != bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


def borrow(producer: Any) -> np.ndarray:
    disguise = _AsUint16(producer)
    array = np.from_dlpack(disguise)
    return array.view(bfloat16) if disguise.was_bfloat16 else array


class _AsUint16:
    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.was_bfloat16 = _UINT, True
        return capsule


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])
