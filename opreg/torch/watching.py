"""Noticing that weights have changed, without reading them.

A version counter misses writes through `.data`, NumPy or a pointer. But torch can mark a storage
as copy-on-write, and drops the mark whenever it hands out the memory for writing. With no second
owner it then copies nothing, so the mark is a dirty bit. A checksum tells whether a write followed.
"""

from __future__ import annotations

import operator
import re
import weakref
import zlib
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from opreg.tensors.core import Tensor, as_constant, constant
from opreg.torch import compat
from opreg.torch.footprints import Footprint
from opreg.torch.tensors import DTYPES, from_torch

_MAPPINGS = Path("/proc/self/maps")
_marked = WeakIdKeyDictionary()


class _Marked:
    """A weight's own memory as a constant. Graphs share it, and so its packed forms."""

    changes = 0  # of any weight: whoever marks one again hides the write from the other graphs

    def __init__(self, weight: torch.Tensor) -> None:
        self._place, self._storage = _place_of(weight), weight.untyped_storage()
        self._memory = from_torch(weight.detach())
        self._holders = compat.holders(self._storage)
        self._checksum: int | None = None
        self._constant: Callable[[], Tensor | None] = lambda: None

    @classmethod
    def of(cls, weight: torch.Tensor) -> _Marked | None:
        if weight in _marked and _marked[weight]._place != _place_of(weight):
            del _marked[weight]
        if weight not in _marked and _is_alone_in_its_memory(weight) and _mark(weight):
            _marked[weight] = cls(weight)
        return _marked.get(weight)

    def current(self, weight: torch.Tensor) -> Tensor | None:
        """None if a write could go unseen, as through an array that is still around."""
        known = self._constant()
        if known is not None and compat.is_copy_on_write(weight):
            return known
        if compat.holders(self._storage) > self._holders or not _mark(weight):
            return None
        array, spec = self._memory._array, self._memory.spec
        checksum = zlib.crc32(spec.device.copy_out(array).reshape(-1).view(np.uint8).data)
        if checksum != self._checksum or known is None:
            known = as_constant(Tensor(array, spec))
            self._checksum, self._constant = checksum, weakref.ref(known)
            _Marked.changes += 1
        return known


def _place_of(weight: torch.Tensor) -> Hashable:
    return compat.address_of(weight), weight.shape, weight.stride(), weight.dtype


def _is_alone_in_its_memory(weight: torch.Tensor) -> bool:
    storage = weight.untyped_storage()
    is_dense = weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)
    return is_dense and 0 < weight.nbytes == storage.nbytes() and compat.holders(storage) == 2


def _move_out_of_files(weights: Sequence[torch.Tensor]) -> None:
    """A checkpoint's loader leaves weights in a private mapping, which cannot be marked and may be
    misaligned. Nothing else can see that memory, so a copy may take its place.
    """
    alone = [weight for weight in weights if weight.is_cpu and _is_alone_in_its_memory(weight)]
    foreign = [weight for weight in alone if not weight.untyped_storage().resizable()]
    mappings = _private_file_mappings() if foreign else []
    for weight in foreign:
        if any(compat.address_of(weight) in mapping for mapping in mappings):
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.clone()


def _private_file_mappings() -> list[range]:
    listing = _MAPPINGS.read_bytes() if _MAPPINGS.exists() else b""
    found = re.findall(rb"^(\w+)-(\w+) rw-p \w+ \S+ [1-9]", listing, re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def _mark(weight: torch.Tensor) -> bool:
    """False for memory that torch does not own, such as a NumPy array's."""
    try:
        compat.lazy_clone(weight.detach())
    except RuntimeError:
        return False
    return True


class Watch:
    """`constants` has one for each weight, or None for one that cannot be watched.

    With `copies`, such a one is copied instead, and its version counter must do. `on_loss` is
    called when a weight is freed.
    """

    def __init__(
        self,
        weights: Sequence[torch.Tensor] = (),
        copies: bool = False,
        on_loss: Callable[[], Any] = lambda: None,
    ) -> None:
        _move_out_of_files(weights)
        self._weights = [weakref.ref(weight, lambda _: on_loss()) for weight in weights]
        # Held, so that the memory which replaces a weight's cannot have the same address.
        self.storages = set(map(torch.Tensor.untyped_storage, weights))
        self._addresses = list(map(compat.address_of, weights))
        self._marks: list[tuple[_Marked, Tensor]] = []
        self._is_marked: list[bool] = []
        self._is_counted: list[bool] = []
        self.constants = [self._constant(weight, copies) for weight in weights]
        self._changes, self._footprint = _Marked.changes, self._footprint_of(weights)
        self._versions = list(map(compat.version_of, compress(weights, self._is_counted)))

    @property
    def is_lost(self) -> bool:
        return any(weight() is None for weight in self._weights)

    def is_of(self, weights: Sequence[torch.Tensor]) -> bool:
        return all(map(operator.is_, map(operator.call, self._weights), weights))

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether the constants are these weights, as they are now."""
        changes, footprint = _Marked.changes, self._footprint
        is_known = changes == self._changes and self.is_of(weights)
        is_untouched = is_known and footprint and footprint.is_intact()
        if not is_untouched and self._addresses != list(map(compat.address_of, weights)):
            return False
        if self._versions and self._versions != [
            *map(compat.version_of, compress(weights, self._is_counted))
        ]:
            return False
        if is_untouched:
            return True
        pairs = zip(self._marks, compress(weights, self._is_marked), strict=True)
        if any(mark.current(weight) is not held for (mark, held), weight in pairs):
            return False
        self._changes, self._footprint = changes, self._footprint_of(weights)
        return True

    def _footprint_of(self, weights: Sequence[torch.Tensor]) -> Footprint | None:
        """Only of tensors that `is_of` vouches for, on storages that are held here."""
        storages = map(torch.Tensor.untyped_storage, weights)
        is_known = self.is_of(weights) and self.storages.issuperset(storages)
        return Footprint(weights) if weights and is_known else None

    def _constant(self, weight: torch.Tensor, copies: bool) -> Tensor | None:
        is_ours = weight.dtype in DTYPES and weight.device.type in ("cpu", "cuda")
        mark = _Marked.of(weight) if is_ours else None
        found = mark.current(weight) if mark else None
        is_copied = found is None and copies and is_ours
        self._is_marked.append(found is not None)
        self._is_counted.append(is_copied and not weight.is_inference())
        if mark and found is not None:
            self._marks.append((mark, found))
        if is_copied:
            _watch_optimisers()
        return constant(from_torch(weight)) if is_copied else found


@cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_count_fused_step)


def _count_fused_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimiser leaves the version counters alone."""
    for group in optimiser.param_groups:
        if group.get("fused"):
            stepped = [weight for weight in group["params"] if weight.grad is not None]
            torch.autograd.graph.increment_version(stepped)
