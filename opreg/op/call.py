"""One call of an op, validated and in the form that kernels see."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opreg import dtypes as element_types
from opreg.cache import cached_property
from opreg.devices.core import HOST, Device, Spec, new_spec
from opreg.errors import (
    InvalidArgumentError,
    OpregError,
    RegistrationError,
)
from opreg.layouts import PLAIN, Shape
from opreg.op.definition import Attrs, Op

_IMMUTABLE = frozenset((bool, int, float, str, type(None)))


@dataclass(eq=False)
class Call:
    """A validated call, as kernels see it: images have their channels first, attributes are normal.

    `inputs` has an entry per flattened input, None for one that is absent. `outputs` is None for an
    op without a shape rule.
    """

    op: Op
    inputs: tuple[Spec | None, ...]
    attrs: Attrs
    outputs: tuple[Spec, ...] | None
    channels_last: bool

    @classmethod
    def validate(cls, op: Op, given: Sequence[Spec | None], attr_values: Sequence[Any]) -> Call:
        attrs = dict(zip(op.attrs, map(_snapshot, attr_values), strict=True)) if op.attrs else {}
        names, channels_last = op.flat_names(len(given)), False
        try:
            for name, spec in () if all(given) else zip(names, given, strict=True):
                if spec is None and name not in op.optional:
                    raise InvalidArgumentError(f"expected a tensor for {name}, got None")
            if op.images and (channels_last := _is_channels_last(attrs.pop("data_format"))):
                given = list(map(partial(_with_channels_first, op), names, given))
            grouped = op.regroup(given)
            if op.normalize:
                attrs |= op.normalize(*grouped, **attrs)
            outputs = _as_specs(op.infer(*grouped, **attrs)) if op.infer else None
        except OpregError as error:
            error.args = (f"[{op.name}] {error}",)
            raise
        return cls(op, tuple(given), attrs, outputs, channels_last)

    def __post_init__(self) -> None:
        op, outputs = self.op, self.outputs
        self.names = op.flat_names(len(self.inputs))
        self.present = [spec for spec in self.inputs if spec is not None]
        if not self.present:
            raise InvalidArgumentError(f"[{op.name}] expected at least one tensor")
        # Whether the key's dtype comes from an output, so that every input is cast to it.
        self.promotes = outputs is not None and op.dtype_from in op.outputs
        self.dtype = (self._deciding() or self.present[0]).dtype
        self.device: Device = HOST
        for spec in self.present:
            if spec.device is not HOST:
                self.device = self._device()
                break
        self.is_empty = bool(outputs)  # whether there is nothing to compute
        for spec in outputs or ():
            self.is_empty &= 0 in spec.shape and None not in spec.shape

    def _deciding(self) -> Spec | None:
        name = self.op.dtype_from
        if self.outputs and self.promotes:
            return self.outputs[self.op.outputs.index(name)]
        return self.inputs[self.names.index(name)] if name in self.names else None

    def _device(self) -> Device:
        """Host inputs follow the others to their device."""
        accelerators = {spec.device for spec in self.present if spec.device != HOST}
        if len(accelerators) > 1:
            raise InvalidArgumentError(
                f"[{self.op.name}] expected inputs on one device, got {sorted(accelerators)}"
            )
        return accelerators.pop() if accelerators else HOST

    @property
    def is_open(self) -> bool:
        """Whether only running it tells the shapes of its results."""
        return self.outputs is None or any(None in spec.shape for spec in self.outputs)

    @cached_property
    def all_names(self) -> tuple[str, ...]:
        """Of the inputs, and then of the outputs."""
        return (*self.names, *map(self.op.output_name, range(len(self.outputs or ()))))

    @property
    def given_attrs(self) -> Attrs:
        """The attributes with which a caller would make this call again."""
        attrs = {"data_format": "NHWC" if self.channels_last else "NCHW"} | self.attrs
        return {name: attrs[name] for name in self.op.attrs}

    def as_returned(self, index: int, spec: Spec) -> Spec:
        """An output as the caller sees it, in the call's `data_format`."""
        if not self.channels_last or self.op.output_name(index) not in self.op.images:
            return spec
        perm = _channels_first(spec.ndim, self.op.channel_axis)
        return spec.transposed(tuple(map(perm.index, range(spec.ndim))))


def _is_channels_last(data_format: Any) -> bool:
    if not isinstance(data_format, str) or data_format not in ("NCHW", "NHWC"):
        raise InvalidArgumentError(f"expected data_format 'NCHW' or 'NHWC', got {data_format!r}")
    return data_format == "NHWC"


def _with_channels_first(op: Op, name: str, spec: Spec | None) -> Spec | None:
    if spec is None or name not in op.images:
        return spec
    # Its axes would no longer line up with those of the image.
    if name in op.broadcasts and spec.ndim != 4 and spec.size != 1:
        raise InvalidArgumentError(
            f"expected {name} of rank 4 with data_format 'NHWC', got {spec.shape}"
        )
    return spec.transposed(_channels_first(spec.ndim, op.channel_axis))


def _channels_first(rank: int, channel_axis: int) -> Shape:
    axes = list(range(rank))
    if axes:
        axes.insert(channel_axis, axes.pop())
    return tuple(axes)


def _snapshot(value: Any) -> Any:
    """A plan outlives its call, so it must not see the caller change a list or an array."""
    if type(value) in _IMMUTABLE:
        return value
    if type(value) is tuple and _IMMUTABLE.issuperset(map(type, value)):
        return value
    if type(value) in (list, tuple):
        return type(value)([x if type(x) in _IMMUTABLE else _snapshot(x) for x in value])
    return copy.deepcopy(value) if isinstance(value, (np.ndarray, dict)) else value


def _as_specs(inferred: Any) -> tuple[Spec, ...]:
    if type(inferred) is Spec:
        return (_unplaced(inferred),)
    if not isinstance(inferred, (list, tuple)) or not {Spec}.issuperset(map(type, inferred)):
        raise RegistrationError(
            f"expected the shape rule to return one or more opreg.Spec, got {inferred!r}"
        )
    return tuple(map(_unplaced, inferred))


def _unplaced(spec: Spec) -> Spec:
    return new_spec((tuple(spec.shape), element_types.as_dtype(spec.dtype), PLAIN, HOST, False))
