"""Memory, streams, compiling and launching, through NVIDIA's bindings and not through numba's."""
