"""Primitives: oneDNN's compiled kernels, and how they are run."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from opreg.backends.host.kernel import Call, Scratch, allocate, fresh_scratch
from opreg.backends.onednn.library import Algorithm, Slot, check, dnnl, ffi
from opreg.backends.onednn.memory import Memory

_QUERY_IMPLEMENTATION, _QUERY_ARGUMENT = 8, 255
_CALLER_OWNS_SCRATCHPAD = 1
_DEFAULT_STREAM_FLAGS = 1
_MAX_SCRATCHPAD_BYTES = 2**30
_BYTE = np.dtype(np.uint8)
_REFERENCE = re.compile(r"\bref")
_NEW_TEXT, _NEW_ARGUMENTS = ffi.typeof("const char **"), ffi.typeof("argument[]")


class Binary(NamedTuple):
    algorithm: Algorithm
    operand: Memory


class Primitive:
    """A primitive of some `kind`, compiled when it first runs. Creating one may be `Refused`.

    Call it with a buffer for each of `slots`, from any number of threads. It is created again for
    each number of OpenMP threads that it meets.
    """

    def __init__(
        self,
        kind: str,
        slots: Sequence[int],
        *arguments: Any,
        post_ops: Sequence[Binary] = (),
    ) -> None:
        self.slots = tuple(slots)
        engine = () if kind == "reorder" else (dnnl.engine,)
        self._function = f"{kind}_primitive_desc_create"
        self._arguments = *engine, *map(_for_c, arguments), _attributes(tuple(post_ops))
        self._variants: dict[int, _Variant] = {}
        if threads := dnnl.openmp.assured():
            self._first = self._add_variant(threads)
        else:
            with dnnl.openmp.pinned():
                self._first = self._add_variant(dnnl.openmp.assured())

    @property
    def implementation(self) -> str:
        name = ffi.new(_NEW_TEXT)
        dnnl.c.dnnl_primitive_desc_query(self._first.descriptor, _QUERY_IMPLEMENTATION, 0, name)
        return str(ffi.string(name[0]), "ascii")  # type: ignore[arg-type]

    @property
    def is_fast(self) -> bool:
        """The library's reference code is hundreds of times slower than the rest."""
        is_reference = _REFERENCE.search(self.implementation)
        return not is_reference and self._first.scratchpad_bytes <= _MAX_SCRATCHPAD_BYTES

    def memory(self, slot: int) -> Memory:
        """The arrangement that it needs of one argument."""
        return self._first.memory(slot)

    def __call__(self, *buffers: Any) -> None:
        if threads := dnnl.openmp.assured():
            (self._variants.get(threads) or self._add_variant(threads)).run(buffers)
        else:
            with dnnl.openmp.pinned():
                self(*buffers)

    def bound(self, scratch: Scratch, *buffers: Any) -> Call:
        """A call on these buffers, for one thread at a time.

        It does nothing but execute, for as long as the number of OpenMP threads stays as it is.
        """
        assured, execute = dnnl.openmp.assured, dnnl.c.dnnl_primitive_execute
        threads = assured()
        variant = threads and (self._variants.get(threads) or self._add_variant(threads))
        if not variant or variant.repacks:
            return partial(self, *buffers)
        binding = variant.bind()
        kept = variant.point(binding, buffers, scratch)

        def call() -> None:  # naming `kept` keeps the scratchpad alive
            if assured() != threads:
                self(*buffers)
            elif status := execute(variant.compiled, binding.stream, len(kept), binding.arguments):
                check(status, "primitive_execute")

        return call

    def _add_variant(self, threads: int) -> _Variant:
        descriptor = dnnl.create(self._function, "primitive_desc", *self._arguments)
        variant = _Variant(descriptor, self.slots)
        if self._variants:  # the library may want its weights in other blocks this time
            pairs = enumerate((self.memory(slot), variant.memory(slot)) for slot in self.slots)
            variant.repacks = {at: reorder(*pair) for at, pair in pairs if pair[0] != pair[1]}
        return self._variants.setdefault(threads, variant)


class _Variant:
    """A primitive for one number of threads. Compile and run it under that number alone."""

    def __init__(self, descriptor: Any, slots: tuple[int, ...]) -> None:
        self.descriptor = descriptor
        self.scratchpad_bytes = dnnl.c.dnnl_memory_desc_get_size(self._borrow(Slot.SCRATCHPAD))
        self.compiled: Any = None
        self.repacks: dict[int, Reorder] = {}  # by position, from what the first variant needs
        self._slots = (*slots, Slot.SCRATCHPAD) if self.scratchpad_bytes else slots
        self._idle: list[_Binding] = []

    def memory(self, slot: int) -> Memory:
        return Memory(dnnl.create("memory_desc_clone", "memory_desc", self._borrow(slot)))

    def run(self, buffers: Sequence[Any]) -> None:
        try:
            binding = self._idle.pop()
        except IndexError:
            binding = self.bind()
        if self.repacks:
            buffers = list(buffers)
            for at, repack in self.repacks.items():
                buffers[at] = repack.cached(buffers[at])
        buffers = self.point(binding, buffers, fresh_scratch)
        status = dnnl.c.dnnl_primitive_execute(
            self.compiled, binding.stream, len(buffers), binding.arguments
        )
        self._idle.append(binding)
        if status:
            check(status, "primitive_execute")

    def point(self, binding: _Binding, buffers: Sequence[Any], scratch: Scratch) -> Sequence[Any]:
        """Aim `binding` at `buffers` and a scratchpad. It returns them all, to be kept alive."""
        if self.scratchpad_bytes:
            buffers = (*buffers, scratch(self.scratchpad_bytes))
        point, address = dnnl.c.dnnl_memory_set_data_handle, ffi.from_buffer
        for memory, buffer in zip(binding.memories, buffers, strict=True):
            point(memory, address(buffer))
        return buffers

    def bind(self) -> _Binding:
        if self.compiled is None:
            compiled = dnnl.create("primitive_create", "primitive", self.descriptor)
            self.compiled = self.compiled or compiled  # another thread may be running its own
        memories = [
            dnnl.create("memory_create", "memory", self._borrow(slot), dnnl.engine, ffi.NULL)
            for slot in self._slots
        ]
        stream = dnnl.create("stream_create", "stream", dnnl.engine, _DEFAULT_STREAM_FLAGS)
        arguments = ffi.new(_NEW_ARGUMENTS, list(zip(self._slots, memories, strict=True)))
        return _Binding(memories, arguments, stream)

    def _borrow(self, slot: int) -> Any:
        return dnnl.c.dnnl_primitive_desc_query_md(self.descriptor, _QUERY_ARGUMENT, slot)


class _Binding(NamedTuple):
    """What one running call needs for itself."""

    memories: list[Any]
    arguments: Any
    stream: Any


class _Packed(np.ndarray):
    """What a `Reorder` made. Nobody writes to it, so it can keep its other arrangements."""

    others: dict[Reorder, np.ndarray]


class Reorder:
    """Copies a buffer into another arrangement or dtype."""

    def __init__(self, source: Memory, target: Memory) -> None:
        self._shape = (target.nbytes,)
        self.into = Primitive(
            "reorder", [Slot.SRC, Slot.DST], source, dnnl.engine, target, dnnl.engine
        )

    def __call__(self, buffer: np.ndarray) -> np.ndarray:
        result = allocate(self._shape, _BYTE).view(_Packed)
        result.others = {}
        self.into(buffer, result)
        return result

    def cached(self, buffer: np.ndarray) -> np.ndarray:
        """As a call, but done only once for a buffer that another reorder made."""
        others = getattr(buffer, "others", {})
        if self not in others:
            others[self] = self(buffer)
        return others[self]


# One object per pair, so that plans of different shapes share a constant's packed form.
reorder = lru_cache(1024)(Reorder)


def _for_c(argument: Any) -> Any:
    if isinstance(argument, Memory):
        return argument.handle
    if isinstance(argument, list):
        return list(map(_for_c, argument))
    return ffi.NULL if argument is None else argument


@lru_cache(256)
def _attributes(post_ops: tuple[Binary, ...]) -> Any:
    c = dnnl.c
    chain = dnnl.create("post_ops_create", "post_ops")
    for step in post_ops:
        check(c.dnnl_post_ops_append_binary(chain, *map(_for_c, step)), "post_ops_append")
    attributes = dnnl.create("primitive_attr_create", "primitive_attr")
    check(c.dnnl_primitive_attr_set_post_ops(attributes, chain), "set_post_ops")
    # The library's own scratchpad would be shared by concurrent calls.
    check(
        c.dnnl_primitive_attr_set_scratchpad_mode(attributes, _CALLER_OWNS_SCRATCHPAD), "set_mode"
    )
    return attributes
