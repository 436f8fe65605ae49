"""Noticing that frozen weights have changed, without reading them."""

import operator
import weakref
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from opreg.torch.compat import version_of


class Watch:
    """Some weights as they are now. `on_loss` is called when one of them is freed."""

    def __init__(self, weights: Sequence[torch.Tensor], on_loss: Callable[[], Any]) -> None:
        self._weights = [weakref.ref(weight, lambda _: on_loss()) for weight in weights]
        # Held, so that the memory which replaces a weight's cannot have the same address.
        self._storages = [weight.untyped_storage() for weight in weights]
        self._has_version = [not weight.is_inference() for weight in weights]
        self._stamp = self._stamp_of(weights)
        if weights:
            _watch_optimisers()

    def is_of(self, weights: Sequence[torch.Tensor]) -> bool:
        return all(map(operator.is_, map(operator.call, self._weights), weights))

    def has_changed(self, weights: Sequence[torch.Tensor]) -> bool:
        return self._stamp != self._stamp_of(weights)

    def _stamp_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        versions = map(version_of, compress(weights, self._has_version))
        return [*versions, *map(torch.Tensor.data_ptr, weights)]


@cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_count_fused_step)


def _count_fused_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """A fused optimiser leaves the version counters alone."""
    for group in optimiser.param_groups:
        if group.get("fused"):
            stepped = [weight for weight in group["params"] if weight.grad is not None]
            torch.autograd.graph.increment_version(stepped)
