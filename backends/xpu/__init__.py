"""An emulated quantising accelerator, and the model of how a vendor writes a backend.

It matches no real hardware bit for bit. docs/xpu.md is its manual.
"""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, Literal

from msgspec import Meta

from opreg import Backend, Device, InvalidArgumentError, Options
from opreg.backends.xpu.device import xpu_device
from opreg.backends.xpu.memory import Statistics, reset_statistics, statistics

__all__ = ["Statistics", "XpuBackend", "reset_statistics", "statistics"]

_KERNEL_FILES = (
    "convolution",
    "elementwise",
    "int8",
    "linalg",
    "manipulation",
    "pooling",
    "quantized_convolution",
)


@dataclass(frozen=True)
class XpuOptions:
    precision: Literal["int16", "int8", "float32"] = "int16"
    per_channel: bool = True
    memory_bytes: Annotated[int, Meta(ge=0)] = 2**32
    l3_bytes: Annotated[int, Meta(ge=0)] = 2**24


class XpuBackend(Backend):
    modules = tuple(f"{__name__}.{file}" for file in _KERNEL_FILES)
    fallback = ("cpu",)
    options = XpuOptions
    exact_options = MappingProxyType({"precision": "float32"})

    def device(self, options: Options, index: int | None = None) -> Device:
        if index:
            raise InvalidArgumentError(f"expected the one emulated xpu, number 0, got xpu:{index}")
        return xpu_device(options.memory_bytes, options.l3_bytes)

    def describe(self, options: Options) -> str:
        return (
            f"an emulator in {options.precision}, with {options.memory_bytes:,} bytes of memory "
            f"and {options.l3_bytes:,} of L3"
        )
