"""Primitives: oneDNN's compiled kernels, and how they are run."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opreg import HostDevice
from opreg.backends.onednn.library import Algorithm, Slot, check, dnnl, ffi
from opreg.backends.onednn.memory import Memory

_QUERY_IMPLEMENTATION, _QUERY_ARGUMENT = 8, 255
_CALLER_OWNS_SCRATCHPAD = 1
_DEFAULT_STREAM_FLAGS = 1
_MAX_SCRATCHPAD_BYTES = 2**30
_BYTE = np.dtype(np.uint8)
allocate = HostDevice().empty

Call = Callable[[], None]
Scratch = Callable[[int], np.ndarray]  # gives that many bytes


def fresh_scratch(size: int) -> np.ndarray:
    return allocate((size,), _BYTE)


class Eltwise(NamedTuple):
    algorithm: Algorithm
    alpha: float = 0
    beta: float = 0


class Binary(NamedTuple):
    algorithm: Algorithm
    operand: Memory


class Primitive:
    """A primitive of some `kind`, compiled when it first runs. Creating one may be `Refused`.

    Call it with a buffer for each of `slots`, from any number of threads.
    """

    def __init__(
        self,
        kind: str,
        slots: Sequence[int],
        *arguments: Any,
        post_ops: Sequence[Eltwise | Binary] = (),
    ) -> None:
        engine = [] if kind == "reorder" else [dnnl.engine]
        self._descriptor = dnnl.create(
            f"{kind}_primitive_desc_create",
            "primitive_desc",
            *engine,
            *map(_for_c, arguments),
            _attributes(post_ops),
        )
        self.slots = tuple(slots)
        self._scratchpad_bytes = self.memory(Slot.SCRATCHPAD).nbytes
        self._compiled: Any = None
        self._idle: list[_Binding] = []

    @property
    def implementation(self) -> str:
        name = ffi.new("const char **")
        dnnl.c.dnnl_primitive_desc_query(self._descriptor, _QUERY_IMPLEMENTATION, 0, name)
        return str(ffi.string(name[0]), "ascii")  # type: ignore[arg-type]

    @property
    def is_fast(self) -> bool:
        """The library's reference code is hundreds of times slower than the rest."""
        is_reference = re.search(r"\bref", self.implementation)
        return not is_reference and self._scratchpad_bytes <= _MAX_SCRATCHPAD_BYTES

    def memory(self, slot: int) -> Memory:
        """The arrangement that it needs of one argument."""
        borrowed = dnnl.c.dnnl_primitive_desc_query_md(self._descriptor, _QUERY_ARGUMENT, slot)
        return Memory(dnnl.create("memory_desc_clone", "memory_desc", borrowed))

    def __call__(self, *buffers: Any) -> None:
        try:
            binding = self._idle.pop()
        except IndexError:
            binding = self._bind()
        buffers = self._point(binding, buffers, fresh_scratch)
        status = dnnl.c.dnnl_primitive_execute(
            self._compiled, binding.stream, len(buffers), binding.arguments
        )
        self._idle.append(binding)
        if status:
            check(status, "primitive_execute")

    def bound(self, scratch: Scratch, *buffers: Any) -> Call:
        """A call on these buffers that does nothing else, for one thread at a time."""
        binding, execute = self._bind(), dnnl.c.dnnl_primitive_execute
        buffers = self._point(binding, buffers, scratch)

        def call() -> None:  # naming `buffers` keeps them alive
            if status := execute(self._compiled, binding.stream, len(buffers), binding.arguments):
                check(status, "primitive_execute")

        return call

    def _point(
        self, binding: _Binding, buffers: tuple[Any, ...], scratch: Scratch
    ) -> tuple[Any, ...]:
        """Aim `binding` at `buffers` and a scratchpad. It returns them all, to be kept alive."""
        if self._scratchpad_bytes:
            buffers = (*buffers, scratch(self._scratchpad_bytes))
        point, address = dnnl.c.dnnl_memory_set_data_handle, ffi.from_buffer
        for memory, buffer in zip(binding.memories, buffers, strict=True):
            point(memory, address(buffer))
        return buffers

    def _bind(self) -> _Binding:
        if self._compiled is None:
            self._compiled = dnnl.create("primitive_create", "primitive", self._descriptor)
        slots = [*self.slots, Slot.SCRATCHPAD] if self._scratchpad_bytes else self.slots
        memories = [
            dnnl.create("memory_create", "memory", self.memory(slot).handle, dnnl.engine, ffi.NULL)
            for slot in slots
        ]
        stream = dnnl.create("stream_create", "stream", dnnl.engine, _DEFAULT_STREAM_FLAGS)
        arguments = ffi.new("argument[]", list(zip(slots, memories, strict=True)))
        return _Binding(memories, arguments, stream)


class _Binding(NamedTuple):
    """What one running call needs for itself."""

    memories: list[Any]
    arguments: Any
    stream: Any


class Reorder:
    """Copies a buffer into another arrangement or dtype."""

    def __init__(self, source: Memory, target: Memory) -> None:
        self._shape = (target.nbytes,)
        self.into = Primitive(
            "reorder", [Slot.SRC, Slot.DST], source, dnnl.engine, target, dnnl.engine
        )

    def __call__(self, buffer: np.ndarray) -> np.ndarray:
        result = allocate(self._shape, _BYTE)
        self.into(buffer, result)
        return result


# One object per pair, so that plans of different shapes share a constant's packed form.
reorder = lru_cache(1024)(Reorder)


def _for_c(argument: Any) -> Any:
    if isinstance(argument, Memory):
        return argument.handle
    if isinstance(argument, list):
        return list(map(_for_c, argument))
    return ffi.NULL if argument is None else argument


def _attributes(post_ops: Sequence[Eltwise | Binary]) -> Any:
    c = dnnl.c
    chain = dnnl.create("post_ops_create", "post_ops")
    for step in post_ops:
        is_eltwise = isinstance(step, Eltwise)
        append = c.dnnl_post_ops_append_eltwise if is_eltwise else c.dnnl_post_ops_append_binary
        check(append(chain, *map(_for_c, step)), "post_ops_append")
    attributes = dnnl.create("primitive_attr_create", "primitive_attr")
    check(c.dnnl_primitive_attr_set_post_ops(attributes, chain), "set_post_ops")
    # The library's own scratchpad would be shared by concurrent calls.
    check(
        c.dnnl_primitive_attr_set_scratchpad_mode(attributes, _CALLER_OWNS_SCRATCHPAD), "set_mode"
    )
    return attributes
