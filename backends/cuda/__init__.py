"""numba.cuda kernels for every op, and cuDNN and cuBLAS kernels where those are installed."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import distribution, version
from types import MappingProxyType
from typing import Any

import opreg
from opreg import Backend, Options

__all__ = ["CudaBackend", "launch", "use_stream"]

# Of two kernels that tie, the one from the earlier module wins.
_KERNEL_MODULES = (
    "first_layer",
    "vendor.first_layer",
    "attention.by_query",
    "attention.tiled",
    "banded_convolution",
    "convolution",
    "corner_pooling",
    "elementwise",
    "group_slabs",
    "grouped_convolution",
    "indexing",
    "integer_products",
    "interpolation",
    "linalg",
    "manipulation",
    "normalization",
    "padding",
    "patches",
    "pooling",
    "quantization",
    "recurrent",
    "reduction",
    "rotation",
    "scanning",
    "softmax",
    "sorting",
    "standardization",
    "transposed_convolution",
    "volumes",
    "vendor.attention",
    "vendor.convolution",
    "vendor.linalg",
    "weight_only",
)

Dimensions = int | tuple[int, ...]


@dataclass(frozen=True)
class CudaOptions:
    cudnn: bool = True  # whether the cuDNN and cuBLAS kernels take part
    round_attention: bool = True  # whether the weights of 16-bit attention may have 16 bits too


class CudaBackend(Backend):
    options = CudaOptions
    exact_options = MappingProxyType({"round_attention": False})
    modules = tuple(f"{__name__}.{module}" for module in _KERNEL_MODULES)

    def unavailable(self, options: Options) -> str | None:
        return _missing()

    def device(self, options: Options, index: int | None = None) -> Any:
        module = import_module(f"{__name__}.runtime.{'simulator' if is_simulated() else 'device'}")
        return module.find_device(index or 0)

    def describe(self, options: Options) -> str:
        return f"numba-cuda {version('numba-cuda')} on {self.device(options).describe()}"


@cache
def _missing() -> str | None:
    remedy = 'run `pip install ".[cuda]"` in a clone of opreg, or ".[cuda12]" for CUDA 12'
    try:
        distribution("numba-cuda")
        from opreg.backends.cuda.runtime import driver
    except ImportError:
        return f"numba-cuda is not installed; {remedy}"
    if not is_simulated() and (reason := driver.unavailable()):
        return reason
    try:
        import_module("cuda.core")
    except ImportError as error:
        return f"cuda-core does not import ({error}); {remedy}"
    return None


def is_simulated() -> bool:
    """What numba will conclude, without the seconds that importing it takes."""
    return os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")


def launch(
    ctx: opreg.Context, kernel: Any, grid: Dimensions, block: Dimensions, *args: Any
) -> None:
    """`kernel[grid, block](*args)` for a `@cuda.jit` kernel, without numba's cost per launch.

    It runs on the current stream of the context's device. `args` are arrays there, and scalars.
    """
    device: Any = ctx.device
    device.launch(kernel, grid, block, args)


def use_stream(stream: Any, device: str = "cuda") -> AbstractContextManager[None]:
    """Make a stream this thread's current one on `device`, within a `with` block.

    `stream` is torch's, CuPy's, anything with `__cuda_stream__`, or a handle.
    """
    found: Any = opreg.tensor((), device=device).device
    return found.use_stream(stream)
