"""Every name that this backend takes from numba and that numba does not promise to keep."""

import hashlib
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

import numba

from opreg import BackendUnavailableError


def _changed(name: str) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"the backend cpu needs {name}, which numba {numba.__version__} lacks; "
        "install an older numba or a newer opreg"
    )


def _find(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        raise _changed(name) from None


def _require(owner: Any, *attributes: str) -> None:
    for attribute in attributes:
        if not hasattr(owner, attribute):
            raise _changed(f"{type(owner).__name__}.{attribute}")


cgutils = _find("numba.core.cgutils")
_parallel = _find("numba.np.ufunc.parallel")
_dumps = _find("numba.core.serialize:dumps")
_FunctionCache: Any = _find("numba.core.caching:FunctionCache")
_IndexDataCacheFile: Any = _find("numba.core.caching:IndexDataCacheFile")

# Loops allocate nothing, so they can do without numba's reference counts, which are atomic.
_find("numba.core.options:DefaultOptions._nrt")
LEAN_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}

# A child that is forked while another thread compiles would wait for this lock for ever.
_compiling = _find("numba.core.compiler_lock:global_compiler_lock")
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


def numba_threads() -> int | None:
    """What `numba.set_num_threads` said, if anything. `get_num_threads` would start its pool."""
    ask = getattr(_parallel, "_get_num_threads", None)
    return ask() if ask else None


def keep_on_disk(dispatcher: Any, name: str, sources: bytes) -> None:
    """As `cache=True`, in files of their own `name`, which go stale when `sources` changes."""
    _require(dispatcher, "_cache")
    with suppress(RuntimeError):  # no folder can be written to
        dispatcher._cache = _DiskCache(dispatcher.py_func, name, sources)


class _DiskCache(_FunctionCache):
    def __init__(self, function: Callable[..., Any], name: str, sources: bytes) -> None:
        super().__init__(function)
        _require(self, "_impl", "_cache_file")
        python = self._impl.filename_base.rpartition(".")[2]
        self._cache_file = files = _CheckedFiles(self.cache_path, f"{name}.{python}", None)
        # This is compared before the index is unpickled, which may name classes that are gone.
        _require(files, "_version")
        files._version = (numba.__version__, sources)

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk costs the next process time, not this one its result
            super().save_overload(signature, result)


class _CheckedFiles(_IndexDataCacheFile):
    """A damaged file counts as absent. Damaged code may still unpickle, hence the digest."""

    def save(self, key: Any, data: Any) -> None:
        payload = _dumps(data)
        super().save(key, (hashlib.sha256(payload).digest(), payload))

    def load(self, key: Any) -> Any:
        try:
            digest, payload = super().load(key) or (None, b"")
            return pickle.loads(payload) if hashlib.sha256(payload).digest() == digest else None
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()
            return None
