"""The one place that imports numba, and that uses names which numba-cuda does not document."""

# ruff: noqa: E402

from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import numpy as np

from opreg import BackendUnavailableError

# numba-cuda 0.30 looks this name up on its first compile, and NumPy 2.5 dropped it.
vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))

from numba import cuda

try:
    from numba.cuda import cgutils, extending, types
    from numba.cuda.core.config import ENABLE_CUDASIM as SIMULATED
    from numba.cuda.core.imputils import RefType, iternext_impl
    from numba.cuda.datamodel.models import PrimitiveModel
    from numba.cuda.np.numpy_support import as_dtype, from_dtype
except ImportError as error:
    raise BackendUnavailableError(
        f"[cuda] expected numba-cuda 0.30, got {version('numba-cuda')}: {error}"
    ) from error

__all__ = [
    "SIMULATED",
    "PrimitiveModel",
    "as_dtype",
    "cgutils",
    "cuda",
    "extending",
    "from_dtype",
    "types",
]

next_of_iterator = iternext_impl(RefType.UNTRACKED)


def function_type(function: Any) -> Any:
    """The type of a `@cuda.jit` function that is passed as an argument."""
    return function._numba_type_


def compile_without_gpu(capability: tuple[int, int]) -> None:
    """numba asks the current GPU what to compile an `@inline` function for. This answers for it."""
    cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=capability)


def machine_code(kernel: Any, signature: tuple[Any, ...], capability: tuple[int, int]) -> bytes:
    """The cubin of a `@cuda.jit` kernel, linked as for numba's own launch."""
    return bytes(kernel.compile(signature).library.get_cubin(capability).code)
