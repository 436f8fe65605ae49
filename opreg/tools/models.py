"""What the tools take as a model: a function of ops, or a torch module."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg.tensors.core import Tensor, as_tensor
from opreg.tensors.trees import map_leaves


def bound_model(
    registry: object, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[], Any]:
    """A torch module is compiled for inference on `registry`, with its weights as constants."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return partial(model, *args, **kwargs)
    # Frozen weights are known by their identity, so a copy is sure to be read afresh.
    options = {"freeze": True, "registry": registry}
    compiled = torch.compile(copy.deepcopy(model), backend="opreg", options=options)

    def for_torch(value: Any) -> Any:
        return (
            torch.from_dlpack(as_tensor(value)) if isinstance(value, Tensor | np.ndarray) else value
        )

    def run() -> Any:
        # Past its limit dynamo would run the model in torch, unseen.
        with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=256):
            return compiled(*map_leaves(for_torch, args), **map_leaves(for_torch, kwargs))

    return run
