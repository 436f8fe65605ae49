"""An op's own samples, or guesses for one that has none."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import Any

import numpy as np

from opreg.devices.core import Device
from opreg.dtypes import narrowed
from opreg.errors import InvalidArgumentError
from opreg.op.definition import Op, Sample
from opreg.tensors.core import as_tensor
from opreg.tensors.trees import is_array, map_leaves

_SHAPES = ((1,), (67,), (5, 5), (3, 17), (2, 3, 5), (2, 16, 3, 3), (2, 17, 3, 5))


def samples_of(op: Op, dtype: np.dtype[Any], seed: int) -> list[Sample]:
    rng = np.random.default_rng(seed)
    if not op.samples:
        return list(_guessed(op, rng, dtype))
    arguments = (rng, dtype) if inspect.signature(op.samples).parameters else ()
    return list(map(as_sample, op.samples(*arguments)))


def as_sample(call: Any) -> Sample:
    """A sample may also be written as its inputs, or as a pair of those and the attributes."""
    match call:
        case Sample():
            return call
        case ([*inputs], dict() as attrs) | (*inputs, dict() as attrs):
            return Sample(*inputs, **attrs)
        case (*inputs,):
            return Sample(*inputs)
    return Sample(call)


def as_held(sample: Sample, device: Device) -> Sample:
    """With its inputs in the dtypes that the device's kernels would get."""

    def held(given: Any) -> Any:
        if not is_array(given) or not device.dtypes:
            return given
        array = as_tensor(given).numpy()
        return array if (dtype := device.held_as(array.dtype)) is None else narrowed(array, dtype)

    return Sample(*map_leaves(held, sample.inputs), **sample.attrs)


def _guessed(op: Op, rng: np.random.Generator, dtype: np.dtype[Any]) -> Iterator[Sample]:
    """Inputs of one shape, or else of the ranks that work; each float or flag off its default."""

    def working(candidates: Iterable[Iterable[tuple[int, ...]]]) -> Iterator[Any]:
        for shapes in candidates:
            inputs = op.regroup([(4 * rng.standard_normal(s)).astype(dtype) for s in shapes])
            try:
                op.reference(*inputs)
            except TypeError as error:
                raise InvalidArgumentError(f"[{op.name}] give define_op samples: {error}") from None
            except (ValueError, IndexError, AssertionError):
                continue
            yield inputs

    count = len(op.inputs) + (op.list_input is not None)
    cubes = islice(product([(5,) * rank for rank in range(1, 5)], repeat=count), 256)
    for inputs in list(working([s] * count for s in _SHAPES)) or islice(working(cubes), 1):
        yield Sample(*inputs)
        for name in op.attrs:
            default = op.signature.parameters[name].default
            if type(default) in (bool, float):
                other = 0.75 * default + 0.5 if type(default) is float else not default
                yield Sample(*inputs, **{name: other})
