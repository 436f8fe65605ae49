"""The one place that imports numba.cuda."""

# ruff: noqa: E402

import numpy as np

# numba-cuda 0.30 looks this name up on its first compile, and NumPy 2.5 dropped it.
vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))

from numba import cuda
from numba.cuda import cgutils, extending, types
from numba.cuda.core import config, imputils
from numba.cuda.np.numpy_support import as_dtype, from_dtype

SIMULATED = bool(config.ENABLE_CUDASIM)

__all__ = ["as_dtype", "cgutils", "cuda", "extending", "from_dtype", "imputils", "types"]
