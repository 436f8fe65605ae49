"""Running generated code at a width of vectors that this CPU does not have."""

import gc
from contextlib import contextmanager
from functools import _lru_cache_wrapper

import pytest

from opreg.codegen import machine

_GENERATING = "opreg.codegen.elementwise", "opreg.backends.host"


def forget_code():
    for each in gc.get_objects():
        if type(each) is _lru_cache_wrapper and each.__module__.startswith(_GENERATING):
            each.cache_clear()


@contextmanager
def other_vectors():
    """AVX2 for a CPU with AVX-512. Any other does the 16 lanes of AVX-512 in several registers."""
    with pytest.MonkeyPatch.context() as patch:
        if machine.has("avx512f"):
            patch.setattr(machine, "host", lambda: ("haswell", "+avx,+avx2,+fma"))
        else:
            patch.setitem(machine.VECTOR_BYTES, "avx", 64)
        forget_code()
        yield
    forget_code()
