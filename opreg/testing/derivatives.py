"""Holding an op's gradient to finite differences of its reference."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opreg.dispatching.backend_table import REFERENCE
from opreg.dispatching.gradients import input_gradients
from opreg.op.call import Call
from opreg.op.definition import Sample
from opreg.registry import Registry
from opreg.tensors.core import outputs_of

_STEP = 1e-7
_TOLERANCE = 1e-4


def check_gradient(
    registry: Registry, call: Call, sample: Sample, outputs: Sequence[np.ndarray], backend: str
) -> None:
    """Compare along a random direction. `outputs` are the kernel's, and feed its gradient."""
    op, rng = call.op, np.random.default_rng(0)
    if call.channels_last or call.dtype not in (np.float32, np.float64):
        return
    bound = op.signature.bind(*sample.inputs, **sample.attrs)
    bound.apply_defaults()
    inputs = {name: _widened(bound.arguments[name]) for name in op.inputs}
    floats = {name: x for name, x in inputs.items() if getattr(x, "dtype", None) == np.float64}
    if call.is_empty or not all(x.size and _is_smooth_at(x) for x in floats.values()):
        return
    weights = [
        rng.standard_normal(out.shape).astype(out.dtype) if out.dtype.kind == "f" else None
        for out in outputs
    ]
    with registry.options(fallback="allow"):
        dispatch = partial(registry.dispatch, backend=backend)
        gradients = input_gradients(
            registry.dispatcher, op, bound.arguments, outputs, weights, dispatch
        )
    (reference,) = registry.kernels(op.key, REFERENCE)

    def loss(moved: dict[str, np.ndarray]) -> np.ndarray:
        results = outputs_of(reference.function(None, *(inputs | moved).values(), **call.attrs))
        terms = [np.ravel(r * w) for r, w in zip(results, weights, strict=True) if w is not None]
        return np.nan_to_num(np.concatenate(terms))  # a window of padding alone gives NaN

    for name in gradients.keys() & floats.keys():
        x, direction = floats[name], rng.standard_normal(floats[name].shape)
        rise = loss({name: x + _STEP * direction}) - loss({name: x - _STEP * direction})
        want, terms = rise.sum() / (2 * _STEP), np.asarray(gradients[name]) * direction
        if not abs(terms.sum() - want) <= _TOLERANCE * (np.linalg.norm(terms) + 1e-2):
            raise AssertionError(
                f"the gradient of {name} gives a slope of {terms.sum():.6g}, "
                f"and finite differences of the reference give {want:.6g}"
            )


def _widened(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return value.astype(np.float64) if is_float else value


def _is_smooth_at(x: np.ndarray) -> bool:
    """Samples with ties, zeros or non-finite values aim at the kinks, where there is no slope."""
    return bool(x.size and np.isfinite(x).all() and x.all() and np.unique(x).size == x.size)
