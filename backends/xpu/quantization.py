"""Preparing a model for `conv2d_xpu`, on the host: folding, quantising and calibrating."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from opreg import InvalidArgumentError, Tensor, constant
from opreg.dtypes import as_dtype
from opreg.files import write_atomically
from opreg.ops.quantized_convolution import (
    max_tensor,
    quantize_filter,
    require_finite,
    require_magnitudes,
)
from opreg.quantization import Histogram
from opreg.tensors import TensorLike

__all__ = [
    "QuantizedWeights",
    "calibrate",
    "fold_batch_norm",
    "load_ranges",
    "quantize_weights",
    "save_ranges",
]

Input = TypeVar("Input")


class QuantizedWeights(NamedTuple):
    """Constants, under the names of the inputs of `conv2d_xpu` that take them."""

    filter: Tensor
    filter_max: Tensor
    scale_max: Tensor | None


class _RangesFile(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    ranges: dict[str, Annotated[float, msgspec.Meta(ge=0, le=float(np.finfo(np.float32).max))]]


def fold_batch_norm(
    filter: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
    conv_bias: TensorLike | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The float32 filter and bias of one convolution that does the batch norm after it too."""
    weights = _filter("fold_batch_norm", filter)

    def per_channel(name: str, given: TensorLike | None, absent: float = 0) -> np.ndarray:
        values = np.full(len(weights), absent) if given is None else _host(given)
        if values.shape != weights.shape[:1]:
            raise InvalidArgumentError(
                f"[fold_batch_norm] expected {name} of shape {weights.shape[:1]}, "
                f"got {values.shape}"
            )
        return values.astype(np.float64)

    spread = per_channel("variance", variance) + epsilon
    if not (spread > 0).all():
        raise InvalidArgumentError(
            f"[fold_batch_norm] expected variance + epsilon above 0, got {spread.min()}"
        )
    gain = per_channel("scale", scale, absent=1) / np.sqrt(spread)
    shift = (per_channel("conv_bias", conv_bias) - per_channel("mean", mean)) * gain
    folded = weights.astype(np.float64) * gain[:, None, None, None]
    return folded.astype(np.float32), (shift + per_channel("bias", bias)).astype(np.float32)


def quantize_weights(
    filter: TensorLike, dtype: Any = "int16", per_channel: bool = False
) -> QuantizedWeights:
    """A filter in int16 or int8, with one range for it all or one for each output channel."""
    dtype = as_dtype(dtype)
    if dtype.name not in ("int16", "int8"):
        raise InvalidArgumentError(f"[quantize_weights] expected int16 or int8, got {dtype}")
    weights = _filter("quantize_weights", filter)
    integers, maxima = quantize_filter("quantize_weights", weights, dtype, per_channel)
    if per_channel:
        return QuantizedWeights(constant(integers), constant(max_tensor(1)), constant(maxima))
    return QuantizedWeights(constant(integers), constant(max_tensor(maxima)), None)


def calibrate(
    run: Callable[[Input], Mapping[str, TensorLike]],
    samples: Iterable[Input],
    calibration: Literal["minmax", "percentile", "mse"] = "minmax",
    percentile: float = 99.999,
) -> dict[str, Tensor]:
    """The range of each tensor that `run(sample)` names, over all samples, as a max tensor.

    It is found as `opreg.quantize` finds a symmetric one.
    """
    seen: defaultdict[str, Histogram] = defaultdict(Histogram)
    for sample in samples:
        named = run(sample)
        if not isinstance(named, Mapping):
            raise InvalidArgumentError(
                f"[calibrate] expected a mapping from names to tensors, got {type(named).__name__}"
            )
        for name, values in named.items():
            require_finite("calibrate", name, array := _host(values).astype(np.float32))
            seen[name].add(array)
    if not seen:
        raise InvalidArgumentError("[calibrate] expected a sample and a named tensor, got none")
    find = partial(Histogram.range, method=calibration, percentile=percentile, symmetric=True)
    return _max_tensors({name: find(each)[1] for name, each in seen.items()})


def save_ranges(path: str | os.PathLike[str], ranges: Mapping[str, TensorLike]) -> None:
    """Write max tensors, or plain numbers, as JSON. A failed write leaves the old file whole."""
    largest = {}
    for name, maxima in ranges.items():
        entries = _host(maxima).astype(np.float32).reshape(-1)
        if not isinstance(name, str) or not entries.size:
            raise InvalidArgumentError(
                f"[save_ranges] expected a string and a range, got {name!r} and {entries}"
            )
        require_magnitudes("save_ranges", name, entries)
        largest[name] = float(entries.max())
    text = msgspec.json.format(msgspec.json.encode(_RangesFile(1, largest))) + b"\n"
    write_atomically(path, text)


def load_ranges(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Read what `save_ranges` wrote."""
    try:
        stored = msgspec.json.decode(Path(path).read_bytes(), type=_RangesFile)
    except ValueError as error:
        raise InvalidArgumentError(
            f"[load_ranges] expected a file of ranges in version 1, got {path}: {error}"
        ) from None
    return _max_tensors(stored.ranges)


def _max_tensors(largest: Mapping[str, float]) -> dict[str, Tensor]:
    return {name: constant(max_tensor(value)) for name, value in largest.items()}


def _host(values: TensorLike) -> np.ndarray:
    return constant(values).numpy()  # unlike `tensor`, it takes a torch parameter


def _filter(helper: str, filter: TensorLike) -> np.ndarray:
    weights = _host(filter)
    if weights.ndim != 4:
        raise InvalidArgumentError(
            f"[{helper}] expected a filter [OC, C/groups, kh, kw], got shape {weights.shape}"
        )
    return weights
