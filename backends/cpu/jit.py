"""Compiling loops with numba, once for each dtype, and keeping them on disk."""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import register_jitable

from opreg.backends.cpu.threads import for_ranges

Input = Annotated[np.ndarray, "read-only"]
Output = np.ndarray

# Loops allocate nothing, so they can do without numba's reference counts, which are atomic.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inline: Callable[[Callable[..., Any]], Any] = register_jitable(forceinline=True, **_OPTIONS)
subroutine: Callable[[Callable[..., Any]], Any] = register_jitable(**_OPTIONS)


class Loop:
    """Decorates `function(start, stop, *args)`, which does the tasks from `start` to `stop`.

    The dtype of the first argument must decide the types of the rest. A parameter annotated `Input`
    takes read-only and writable arrays with the same machine code.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: dict[np.dtype[Any], Callable[..., Any]] = {}

    def __call__(
        self, tasks: int, work: int, *args: Any, scratch: Callable[[], Any] | None = None
    ) -> list[Any]:
        """Do all tasks, in parallel if `work` repays it. `scratch` makes a last argument."""

        def run(start: int, stop: int) -> Any:
            given = (start, stop, *args, scratch()) if scratch else (start, stop, *args)
            return (self._compiled.get(args[0].dtype) or self._compile(given))(*given)

        return for_ranges(run, tasks, work)

    def _compile(self, given: Sequence[Any]) -> Callable[..., Any]:
        dtype = given[2].dtype
        parameters = inspect.signature(self._function).parameters.values()
        signature = tuple(
            numba.typeof(value).copy(readonly=True)
            if p.annotation is Input
            else numba.typeof(value)
            for p, value in zip(parameters, given, strict=True)
        )
        fresh = numba.njit(nogil=True, **_OPTIONS)(self._function)
        with suppress(RuntimeError):  # no folder can be written to
            fresh._cache = _DiskCache(self._function, dtype)
        return self._compiled.setdefault(dtype, fresh.compile(signature))


class _DiskCache(FunctionCache):
    """numba's cache, made stale by a change to any file of this backend and not just the loop's.

    Each dtype has its own index, so processes that compile side by side cannot mix up their files.
    """

    def __init__(self, function: Callable[..., Any], dtype: np.dtype[Any]) -> None:
        super().__init__(function)
        name = f"{function.__module__}.{function.__name__}.{dtype}"
        python = self._impl.filename_base.rpartition(".")[2]
        self._cache_file = IndexDataCacheFile(self.cache_path, f"{name}.{python}", None)
        # This is compared before the index is unpickled, which may name classes that are gone.
        self._cache_file._version = (numba.__version__, _SOURCES)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk costs the next process time, not this one its result
            super().save_overload(signature, result)


def _digest(folder: Path) -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).digest()


_SOURCES = _digest(Path(__file__).parent)
