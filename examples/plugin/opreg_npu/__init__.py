"""A pretend accelerator with memory of its own, which computes in blocks of 32 channels."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import opreg

opreg.register_layout("nChw32c", block={"C": 32})


@dataclass(frozen=True)
class NpuArray:
    """All that opreg asks of a device's arrays. A real one would hold a device pointer."""

    memory: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.memory.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.memory.dtype

    def reshape(self, shape: tuple[int, ...]) -> "NpuArray":
        return NpuArray(self.memory.reshape(shape))


class NpuDevice(opreg.Device):
    """Layout transforms and casts come for free, by way of the host."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NpuArray:
        return NpuArray(np.empty(shape, dtype))

    def copy_in(self, host: np.ndarray) -> NpuArray:
        return NpuArray(host.copy())

    def copy_out(self, array: NpuArray) -> np.ndarray:
        return array.memory.copy()


class NpuBackend(opreg.Backend):
    modules = ("opreg_npu.kernels",)
    fallback = ("cpu",)

    def device(self, options: opreg.Options, index: int | None = None) -> opreg.Device:
        return NpuDevice("npu")
