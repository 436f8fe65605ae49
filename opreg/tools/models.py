"""What the tools take as a model: a function of ops, a loaded model or a torch module."""

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg.dispatching.dispatcher import DefaultDispatcher, Dispatcher
from opreg.errors import InvalidArgumentError, InvalidTypeError
from opreg.runtime.model import Model
from opreg.tensors.core import Tensor, as_tensor
from opreg.tensors.trees import map_leaves


def unpinned(model: Callable[..., Any]) -> Callable[..., Any]:
    """For a tool that chooses the backend: a model that was loaded for one would stay there."""
    if isinstance(model, Model) and model.backend:
        return Model(model.dispatcher, model.source)
    return model


def owner(dispatcher: Dispatcher, model: object) -> Dispatcher:
    """A loaded model runs the kernels of the registry that loaded it."""
    if not isinstance(model, Model) or model.dispatcher is dispatcher:
        return dispatcher
    if not isinstance(dispatcher, DefaultDispatcher):
        raise InvalidArgumentError("the model was loaded by another registry; use this one's load")
    return model.dispatcher


def for_inference(registry: object, model: Callable[..., Any]) -> Callable[..., Any]:
    """A torch module is compiled on `registry`, unless it is already, and computes no gradients."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(model, torch.nn.Module):
        return model
    if not hasattr(model, "_orig_mod"):
        model = torch.compile(
            model, backend="opreg", options={"freeze": True, "registry": registry}
        )
    return torch.no_grad()(partial(model))


def bound_model(
    registry: object, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[[], Any]:
    """A torch module is compiled for inference on `registry`, with its weights as constants."""
    if not callable(model):
        raise InvalidTypeError(
            f"expected a function, a torch module or what opreg.load returns, got {model!r:.80}"
        )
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
