"""Calling a subgraph that has become one CUDA graph, with none of our tensors in between.

At small batches the host sets the pace, so all that is left here is the copies and the launch.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from opreg.cache import freeze
from opreg.layouts import strides_of
from opreg.runtime.workspaces import Replay
from opreg.tensors.core import Tensor


class _Result(NamedTuple):
    address: int
    size: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Shortcut(NamedTuple):
    gpu: Any
    replay: Replay
    inputs: list[tuple[int, int, int]]  # the position, and the address and size of its buffer
    results: list[_Result]

    @classmethod
    def of(
        cls, gpu: Any, replay: Replay, given: Sequence[Any], returned: Sequence[torch.Tensor]
    ) -> Shortcut | None:
        """From a call that was made the long way. None if any tensor took more than a copy."""
        if not (buffers := replay.buffers()):
            return None
        inputs, outputs = buffers
        results = list(zip(outputs, returned, strict=True))
        pairs = [*((own, given[at]) for at, own in inputs.items()), *results]
        if not all(_lie_alike(own, theirs, gpu) for own, theirs in pairs):
            return None
        return cls(
            gpu,
            replay,
            [(at, own._array.data_ptr(), own.spec.nbytes) for at, own in inputs.items()],
            [
                _Result(own._array.data_ptr(), x.nbytes, x.shape, x.stride(), x.dtype, x.device)
                for own, x in results
            ],
        )

    def __call__(self, given: Sequence[Any]) -> list[torch.Tensor] | None:
        """None if this call must go the long way."""
        if not (launch := self.replay.take()):
            return None
        copy, results = self.gpu.copy_bytes, []
        try:
            for at, address, size in self.inputs:
                copy(address, given[at].data_ptr(), size)
            launch()
            for address, size, shape, strides, dtype, device in self.results:
                results.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
                copy(results[-1].data_ptr(), address, size)
        finally:
            self.replay.give_back()
        return results


def forms_of(given: Sequence[Any]) -> Hashable:
    """What may differ between calls of one subgraph. Dynamo has fixed the rest."""
    return tuple(
        [(x.shape, x.stride()) if isinstance(x, torch.Tensor) else freeze(x) for x in given]
    )


def _lie_alike(own: Tensor, theirs: torch.Tensor, gpu: Any) -> bool:
    is_lazy = theirs.is_conj() or theirs.is_neg()
    if is_lazy or own.layout.blocks or not own.size or theirs.get_device() != gpu.gpu.index:
        return False
    steps = zip(own.shape, strides_of(own.shape, own.layout), theirs.stride(), strict=True)
    return all(size == 1 or ours == given for size, ours, given in steps)
