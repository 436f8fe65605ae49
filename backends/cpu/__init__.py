"""NumPy and numba kernels for every op and dtype, on any platform."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from opreg import Backend, Device, Options

__all__ = ["CpuBackend"]

_FAMILIES = (
    "tiled",  # of two kernels that tie the first is chosen, so the special ones lead
    "depthwise",
    "convolution",
    "corner_pooling",
    "elementwise",
    "interpolation",
    "linalg",
    "normalization",
    "patches",
    "pooling",
    "shared",
    "transposed_convolution",
    "volume_convolution",
)


@dataclass(frozen=True)
class CpuOptions:
    winograd: Literal["auto", "always", "never"] = "auto"


class CpuBackend(Backend):
    modules = tuple(f"{__name__}.{family}" for family in _FAMILIES)
    options = CpuOptions
    check_options = MappingProxyType({"winograd": "always"})  # samples are too small for `auto`

    def unavailable(self, options: Options) -> str | None:
        import numba

        if numba.config.DISABLE_JIT:
            return "its loops cannot run uncompiled; unset NUMBA_DISABLE_JIT"
        return None

    def device(self, options: Options, index: int | None = None) -> Device:
        from opreg.backends.cpu.device import CPU

        super().device(options, index)  # refuses an index
        return CPU

    def describe(self, options: Options) -> str:
        import numba
        import numpy as np

        from opreg.backends.cpu.threads import allowed_threads

        return f"NumPy {np.__version__}, numba {numba.__version__}, {allowed_threads()} thread(s)"
