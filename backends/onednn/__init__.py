"""Kernels that call the oneDNN library, in float32 and bfloat16."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from opreg import Backend, BackendUnavailableError, Device, Options

_FAMILIES = (
    "shared",  # of two kernels that tie the first is chosen, and these compile nothing for a size
    "convolution",
    "elementwise",
    "interpolation",
    "linalg",
    "manipulation",
    "normalization",
    "pooling",
    "transposed_convolution",
    "volumes",
)


@dataclass(frozen=True)
class OneDnnOptions:
    layout: Literal["auto", "NHWC", "nChw8c", "nChw16c"] = "auto"
    library: str | None = None  # the path of another libdnnl 3.x
    winograd: Literal["auto", "always", "never"] = "auto"


class OneDnnBackend(Backend):
    modules = tuple(f"{__name__}.{family}" for family in _FAMILIES)
    options = OneDnnOptions
    check_options = MappingProxyType({"winograd": "always"})  # samples are too small for `auto`

    def unavailable(self, options: Options) -> str | None:
        from opreg.backends.onednn.library import dnnl

        try:
            dnnl.load(options.library)
        except BackendUnavailableError as error:
            return str(error)
        return None

    def device(self, options: Options, index: int | None = None) -> Device:
        from opreg.backends.onednn.device import DEVICE

        super().device(options, index)
        return DEVICE

    def describe(self, options: Options) -> str:
        from opreg.backends.onednn.convolving import PREFERRED_LAYOUT
        from opreg.backends.onednn.library import dnnl

        return f"oneDNN {dnnl.version} from {dnnl.path}; convolutions prefer {PREFERRED_LAYOUT}"
