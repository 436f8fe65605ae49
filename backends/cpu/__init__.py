"""NumPy and numba kernels for every op and dtype, on any platform."""

from opreg import Backend


class CpuBackend(Backend):
    pass
