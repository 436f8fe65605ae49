"""From Python functions to machine code."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import nvjitlink, nvvm
from cuda.core.utils import FileStreamProgramCache

from opreg.backends.cuda.language import BLOCK, Config, Divisor, Fixed
from opreg.backends.cuda.language.compiled import Pointer, prefetch, take_turn
from opreg.backends.cuda.language.toolchain import cuda, from_dtype, function_type, types

Capability = tuple[int, int]

OVERLAPS_LAUNCHES = (9, 0)  # from which on a kernel may start before the one that it follows ends
PREFETCH_STEP = 64  # the bytes that memory gives at once
CACHE_FORMAT = 1
CACHE_BYTES = 256 << 20


def type_of(argument: Any, is_narrow: bool) -> Any:
    """The numba type of a built-in kernel's argument. A dtype stands for a pointer."""
    if isinstance(argument, tuple):
        members, kind = [type_of(member, is_narrow) for member in argument], type(argument)
        if kind is Divisor:
            members[1] = types.int64
        return types.Tuple(members) if kind is tuple else types.NamedTuple(members, kind)
    if isinstance(argument, Fixed):
        return types.IntegerLiteral(int(argument))
    if isinstance(argument, np.dtype):
        return Pointer(argument, is_narrow=is_narrow)
    if isinstance(argument, np.generic):
        return from_dtype(argument.dtype)
    if isinstance(argument, int):
        return types.int32 if is_narrow else types.int64
    return types.none if argument is None else function_type(argument)


def variant(argument: Any) -> str:
    """What of an argument its compiled code depends on, alike in every process."""
    if isinstance(argument, tuple):
        return f"{type(argument).__name__}({', '.join(map(variant, argument))})"
    if callable(argument):
        return f"{argument.py_func.__module__}.{argument.py_func.__qualname__}"
    return repr(argument) if isinstance(argument, Fixed | np.dtype) else type(argument).__name__


def words(argument: Any) -> Iterator[int]:
    """The launch parameters that an argument becomes. What is compiled in still takes up one."""
    if isinstance(argument, tuple):
        for member in argument:
            yield from words(member)
    elif isinstance(argument, np.complexfloating):
        yield from words((argument.real, argument.imag))
    elif isinstance(argument, np.generic):
        yield int.from_bytes(argument.tobytes(), "little")
    else:
        yield argument % 2**64 if isinstance(argument, int) else 0


class Job(NamedTuple):
    """A built-in kernel, and what it is compiled for."""

    kernel: Any
    arguments: tuple[Any, ...]
    capability: Capability
    config: Config

    @property
    def key(self) -> str:
        """What the machine code depends on."""
        config = self.config._replace(
            shared_bytes=0, prefetched_bytes=self.config.prefetched_bytes > 0
        )
        return f"{self.capability} {config} {variant((self.kernel, *self.arguments))}"

    def ptx(self) -> str:
        """An entry point `(*arguments, count, prefetched_bytes, admits_next)`, a thread an item.

        It is written out, since numba forgets what is constant when it unpacks a tuple.
        """
        kernel, arguments, capability, config = self
        name, overlaps = kernel.py_func.__name__, capability >= OVERLAPS_LAUNCHES
        names = ", ".join(f"argument{at}" for at in range(len(arguments)))
        # The mask shows the compiler that `item // BLOCK` is the same throughout a block.
        lines = [f"item = cuda.blockIdx.x * {BLOCK} + (cuda.threadIdx.x & {BLOCK - 1})"]
        if overlaps and config.prefetched_bytes:
            lines += [
                f"byte = item * {PREFETCH_STEP}",
                "while byte < prefetched_bytes:",
                "    prefetch(argument1, byte)",
                f"    byte += cuda.gridDim.x * {BLOCK * PREFETCH_STEP}",
            ]
        lines += ["take_turn(admits_next != 0)"] * overlaps
        lines += ["if item < count:", f"    kernel(item, {names})"]
        namespace = {"__name__": __name__, "cuda": cuda, "kernel": kernel}
        namespace |= {"prefetch": prefetch, "take_turn": take_turn}
        header = f"def {name}({names}, count, prefetched_bytes, admits_next):"
        exec("\n    ".join([header, *lines]), namespace)
        signature = tuple(type_of(each, config.is_narrow) for each in (*arguments, 0, 0, 0))
        bounds = (BLOCK, config.blocks) if config.blocks else BLOCK
        ptx, _ = cuda.compile_ptx(namespace[name], signature, cc=capability, launch_bounds=bounds)
        cluster = f".reqnctapercluster {config.cluster}\n" * (config.cluster > 1)
        return ptx.replace(".maxntid", f"{cluster}.maxntid")

    def cached(self) -> bytes | None:
        """Its machine code, if that was ever compiled from these files."""
        key = f"{_FINGERPRINT} {self.key}"
        with suppress(OSError):  # the cache only saves time
            if (entry := _disk().get(key)) and entry[:32] == _seal(key, entry[32:]):
                return entry[32:]
        return None

    def cubin(self) -> bytes:
        if not (cubin := self.cached()):
            key, cubin = f"{_FINGERPRINT} {self.key}", assemble(self.ptx(), self.capability)
            with suppress(OSError):
                _disk()[key] = _seal(key, cubin) + cubin
        return cubin


def assemble(ptx: str, capability: Capability) -> bytes:
    """Machine code, since a driver refuses PTX from a toolkit newer than itself."""
    target = "sm_{}{}".format(*capability)
    if "wgmma" in ptx:  # which later GPUs do not inherit
        ptx, target = ptx.replace(f".target {target}", f".target {target}a"), f"{target}a"
    link, text = nvjitlink.create(1, [f"-arch={target}"]), ptx.encode()
    try:
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(link)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(link))
        nvjitlink.get_linked_cubin(link, cubin)
    finally:
        nvjitlink.destroy(link)
    return bytes(cubin)


def _seal(key: str, cubin: bytes) -> bytes:
    """What shows that an entry is whole, and the one that was asked for."""
    return hashlib.sha256(key.encode() + cubin).digest()


@cache
def _disk() -> Any:
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return FileStreamProgramCache(root / f"opreg/cuda-{CACHE_FORMAT}", max_size_bytes=CACHE_BYTES)


def _fingerprint() -> str:
    """Every source file of the backend, since a kernel may call into any, and the compilers."""
    tools = (*map(version, ("numba", "numba-cuda")), nvvm.version(), nvjitlink.version())
    digest = hashlib.sha256(repr(tools).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


_FINGERPRINT = _fingerprint()  # now, while the files are those that were imported
