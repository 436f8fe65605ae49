"""From LLVM's text to code that this CPU runs, by way of a cache on disk."""

import hashlib
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import _cffi_backend
from cffi import FFI

from opreg.files import write_atomically

ffi = FFI()
bare_ffi: Any = _cffi_backend.FFI()  # its methods have no Python around them

VECTOR_BYTES = {"avx512f": 64, "avx": 32}

# A child that is forked in the middle of a compilation would find LLVM locked.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.release,
        after_in_child=_compiling.release,
    )


@cache
def _llvm() -> Any:
    from llvmlite import binding  # it takes 40 MB

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def host() -> tuple[str, str]:
    """The CPU's name, and its features as "+avx2,-avx512f"."""
    with _compiling:
        return _llvm().get_host_cpu_name(), _llvm().get_host_cpu_features().flatten()


def has(feature: str) -> bool:
    return feature in _features(host()[1])


@cache
def _features(text: str) -> frozenset[str]:
    return frozenset(each[1:] for each in text.split(",") if each.startswith("+"))


def vector_bytes() -> int:
    """The width of this processor's widest vectors."""
    for feature, size in VECTOR_BYTES.items():
        if has(feature):
            return size
    return 16


def load(text: str, signature: Any) -> Any:
    """The function `run` of the module `text`. Its code lives as long as the result does."""
    with _compiling:
        llvm = _llvm()
        machine = llvm.Target.from_default_triple().create_target_machine(*host(), jit=True)
        image = llvm.ObjectFileRef.from_data(_cached_object(text, machine))
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(image)
        engine.finalize_object()
        return ffi.gc(ffi.cast(signature, engine.get_function_address("run")), lambda _: engine)


def _cached_object(text: str, machine: Any) -> bytes:
    key = hashlib.sha256(repr((text, host(), _llvm().llvm_version_info)).encode()).digest()
    caches = os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(caches, "opreg", "host", f"{key[:2].hex()}.o")  # short names bound the folder
    with suppress(OSError):
        stored = path.read_bytes()
        if _sealed(key, stored[len(key) :]) == stored:
            return stored[len(key) :]
    code = _compiled(text, machine)
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, _sealed(key, code))
    return code


def _sealed(key: bytes, code: bytes) -> bytes:
    """The digest shows that an entry is whole, and the one that was asked for."""
    return hashlib.sha256(key + code).digest() + code


def _compiled(text: str, machine: Any) -> bytes:
    llvm = _llvm()
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The code comes vectorised and unrolled as its author wants it, so a few passes will do.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return machine.emit_object(module)
