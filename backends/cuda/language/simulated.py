"""The primitives of the kernel language, for numba's simulator. `compiled` describes each.

They are stricter than a GPU: an access out of bounds or out of alignment raises.
"""

import numpy as np

from opreg.backends.cuda.language.arguments import REGISTERS
from opreg.backends.cuda.language.toolchain import cuda
from opreg.dtypes import sum_dtype

BLOCK = WARP = 4  # every simulated thread is a Python thread, so there are few

unrolled = range
_device_function = cuda.jit(device=True)


def inline(function):
    return function


class Pointer:
    def __init__(self, elements, offset=0):
        self.elements, self.offset = elements, offset
        self.value = sum_dtype(elements.dtype).type

    def __add__(self, offset):
        return Pointer(self.elements, self.offset + offset)

    def __getitem__(self, index):
        return self.value(self.elements[self._checked(index)])

    def __setitem__(self, index, value):
        self.elements[self._checked(index)] = np.asarray(value).astype(self.elements.dtype)

    def run(self, count):
        return self.elements[self._checked(0) : self._checked(count - 1) + 1]

    def vector(self, count):
        if self.offset % count or count * self.elements.itemsize > 16:
            raise IndexError(f"no one access moves {count} elements from element {self.offset}")
        return self.run(count)

    def _checked(self, index):
        if not 0 <= self.offset + index < len(self.elements):
            raise IndexError(f"element {self.offset + index} of {len(self.elements)}")
        return self.offset + index


def _value_type(example):
    return example.value if isinstance(example, Pointer) else np.dtype(type(example)).type


def like(example, number):
    return np.asarray(number).astype(_value_type(example))[()]


def bits(pointer):
    return Pointer(pointer.elements.view(f"u{pointer.elements.itemsize}"), pointer.offset)


def registers(example):
    return Pointer(np.empty(REGISTERS, _value_type(example)))


@_device_function
def shared(example, count):
    return Pointer(cuda.shared.array(int(count), np.dtype(_value_type(example))))


def fetch(values, source, count, wanted, blank):
    if wanted:
        values.run(count)[:] = source.vector(count)
    else:
        size = count * source.elements.itemsize
        values.run(count)[:] = np.full(size, blank, np.int8).view(source.elements.dtype)


def put(target, values, count):
    target.vector(count)[:] = values.run(count)


def inside(index, size):
    return 0 <= index < size


def quotient(number, magic, shift):
    return 2 * number * magic >> 64 + shift


@_device_function
def shuffle(value, rank, team):
    values, lane = cuda.shared.array(WARP, np.dtype(object)), cuda.threadIdx.x
    values[lane] = value
    cuda.syncthreads()
    value = values[(lane & -team) | (rank & (team - 1))]
    cuda.syncthreads()
    return value


@_device_function
def sync_block():
    cuda.syncthreads()


sync_warp = sync_block
