"""Generated code runs on the library's own threads, which spin for a while after a primitive."""

from functools import cache, partial

from opreg.backends.onednn.library import dnnl
from opreg.codegen import INLINE, OpenMp, Threads


@cache
def library_threads() -> Threads:
    return OpenMp(partial(getattr, dnnl.c)) if dnnl.has_openmp else INLINE
