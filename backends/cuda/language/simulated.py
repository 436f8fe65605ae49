"""The primitives of the kernel language, for numba's simulator. `compiled` describes each.

They are stricter than a GPU: an access out of bounds or out of alignment raises.
"""

from __future__ import annotations

import threading
from typing import Any

import numpy as np

from opreg.backends.cuda.language.arguments import REGISTERS, Divisor
from opreg.backends.cuda.language.toolchain import cuda
from opreg.dtypes import bfloat16, sum_dtype
from opreg.op import erf, erfc

BLOCK = WARP = 4  # every simulated thread is a Python thread, so there are few

unrolled = range
_device_function = cuda.jit(device=True)
_allocating = threading.Lock()  # or two threads may each get shared memory of their own


def inline(function: Any) -> Any:
    return function


class Pointer:
    def __init__(self, elements: np.ndarray, offset: int = 0) -> None:
        self.elements, self.offset = elements, offset
        self.value = sum_dtype(elements.dtype).type

    def __add__(self, offset: int) -> Pointer:
        return Pointer(self.elements, self.offset + offset)

    def __getitem__(self, index: int) -> Any:
        return self.value(self.elements[self._checked(index)])

    def __setitem__(self, index: int, value: Any) -> None:
        self.elements[self._checked(index)] = np.asarray(value).astype(self.elements.dtype)

    def run(self, count: int) -> np.ndarray:
        return self.elements[self._checked(0) : self._checked(count - 1) + 1]

    def vector(self, count: int) -> np.ndarray:
        if self.offset % count or count * self.elements.itemsize > 16:
            raise IndexError(f"no one access moves {count} elements from element {self.offset}")
        return self.run(count)

    def _checked(self, index: int) -> int:
        if not 0 <= self.offset + index < len(self.elements):
            raise IndexError(f"element {self.offset + index} of {len(self.elements)}")
        return self.offset + index


def _value_type(example: Any) -> Any:
    return example.value if isinstance(example, Pointer) else np.dtype(type(example)).type


def like(example: Any, number: Any) -> Any:
    return np.asarray(number).astype(_value_type(example))[()]


def bits(pointer: Pointer) -> Pointer:
    return Pointer(pointer.elements.view(f"u{pointer.elements.itemsize}"), pointer.offset)


def pairs(pointer: Pointer) -> Pointer:
    elements = pointer.elements[: len(pointer.elements) // 2 * 2]
    return Pointer(elements.view(np.uint32), pointer.offset // 2)


@_device_function
def multiply_fragments(
    totals: Pointer, upper: Pointer, lower: Pointer, right: Pointer, example: Any
) -> None:
    with _allocating:
        words = cuda.shared.array((3, 8, 4, 2), np.uint32)
    group, member = divmod(cuda.threadIdx.x, 4)
    words[:, group, member] = upper.run(2), lower.run(2), right.run(2)
    cuda.syncthreads()
    factors = words.reshape(3, 8, 8).view(example.elements.dtype).astype(np.float32)
    totals.run(4)[:] += (factors[:2, group] @ factors[2, 2 * member : 2 * member + 2].T).ravel()
    cuda.syncthreads()


def registers(example: Any) -> Pointer:
    return Pointer(np.empty(REGISTERS, _value_type(example)))


@_device_function
def shared(example: Any, count: int) -> Pointer:
    with _allocating:
        return Pointer(cuda.shared.array(int(count), np.dtype(_value_type(example))))


def fetch(values: Pointer, source: Pointer, count: int, wanted: bool, blank: int) -> None:
    if wanted:
        values.run(count)[:] = source.vector(count)
    else:
        size = count * source.elements.itemsize
        values.run(count)[:] = np.full(size, blank, np.int8).view(source.elements.dtype)


def put(target: Pointer, values: Pointer, count: int) -> None:
    target.vector(count)[:] = values.run(count)


def inside(index: int, size: int) -> bool:
    return 0 <= index < size


def quotient(number: Any, by: Divisor) -> int:
    return 2 * number * by.magic >> 64 + by.shift


@_device_function
def shuffle(value: Any, rank: int, team: int) -> Any:
    with _allocating:
        values = cuda.shared.array(WARP, np.dtype(object))
    lane = cuda.threadIdx.x
    values[lane] = value
    cuda.syncthreads()
    value = values[(lane & -team) | (rank & (team - 1))]
    cuda.syncthreads()
    return value


@_device_function
def sync_block() -> None:
    cuda.syncthreads()


sync_warp = sync_block

_IN_NUMPY = (
    *("floor", "ceil", "rint", "trunc", "sqrt", "copysign", "fmod"),
    *("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "arctan", "tanh"),
)
MATHS: dict[str, Any] = {name: getattr(np, name) for name in _IN_NUMPY} | {
    "power": np.float_power,  # of scalars, np.power takes a root for 0.5
    "erf": erf,
    "erfc": erfc,
    "quotient": lambda x, y: (x - np.fmod(x, y)) // y,
    "quick_erfc": erfc,
    "quick_divide": np.divide,
    "float16": lambda x: np.float32(x.astype(np.float16)),
    "bfloat16": lambda x: np.float32(x.astype(bfloat16)),
}
