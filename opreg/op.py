"""Ops: what is computed, apart from how and where."""

from __future__ import annotations

import copy
import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

import numpy as np

from opreg import dtypes as element_types
from opreg.devices import HOST, Device
from opreg.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    OpregError,
    RegistrationError,
    unknown,
)
from opreg.layouts import Shape
from opreg.origins import Origin
from opreg.spec import Spec, outline

if TYPE_CHECKING:
    from opreg.kernel import Kernel

RESERVED = ("backend", "kernel", "out")
Attrs = dict[str, Any]
F = TypeVar("F", bound=Callable[..., Any])


class Choice(TypedDict, total=False):
    """The keywords that every op takes beside its own."""

    backend: str | None
    kernel: str | Kernel | Callable[..., Any] | None


class Sample:
    """One call of an op, for tests: `Sample(x, filter, strides=2)`."""

    def __init__(self, *inputs: Any, **attrs: Any) -> None:
        self.inputs, self.attrs = inputs, attrs

    def __repr__(self) -> str:
        attrs = (f"{name}={value!r}" for name, value in self.attrs.items())
        return f"Sample({', '.join((*map(outline, self.inputs), *attrs))})"


class Definition(TypedDict, total=False):
    """The keywords of `define_op`, but for `reference`. docs/ops.md describes each."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    normalize: Callable[..., Mapping[str, Any]]
    infer: Callable[..., Any]
    samples: Callable[..., Iterable[Any]]
    dtypes: Sequence[Any]
    dtype_from: str
    images: Sequence[str]
    channel_axis: int
    decompose: Callable[..., Any]
    gradient: str | Callable[..., Any]
    returns: Literal["tensor", "like_input"]


@dataclass(eq=False)
class Op:
    """A signature, a shape rule and a NumPy reference."""

    name: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    origin: Origin
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ("out",)
    normalize: Callable[..., Mapping[str, Any]] | None = None
    infer: Callable[..., Any] | None = None
    samples: Callable[..., Iterable[Any]] | None = None
    dtypes: Sequence[Any] = element_types.ALL
    dtype_from: str = ""
    images: Sequence[str] = ()
    channel_axis: int = 1
    decompose: Callable[..., Any] | None = None
    gradient: str | Callable[..., Any] | None = None
    returns: Literal["tensor", "like_input"] = "tensor"

    signature: inspect.Signature = field(init=False)
    attrs: tuple[str, ...] = field(init=False)
    optional: frozenset[str] = field(init=False)  # the inputs that may be None
    list_input: int | None = field(init=False)  # the position of the input that is a list

    def __post_init__(self) -> None:
        self.signature = self._read_signature()
        parameters = self.signature.parameters
        declared = self.inputs or [n for n, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
        lists = [position for position, name in enumerate(declared) if name.startswith("*")]
        self.inputs = tuple(name.strip("*?") for name in declared)
        self.attrs = tuple(parameters)[len(self.inputs) :]
        self.list_input = lists[0] if lists else None
        self.dtypes = tuple(element_types.as_dtype(dtype).name for dtype in self.dtypes)
        if self.inputs != tuple(parameters)[: len(self.inputs)] or not self.inputs:
            self._refuse(f"expected inputs that lead {list(parameters)}, got {list(self.inputs)}")
        self.optional = frozenset(
            name
            for name, written in zip(self.inputs, declared, strict=True)
            if written.endswith("?") or parameters[name].default is None
        )
        if len(lists) > 1:
            self._refuse(f"expected at most one list among the inputs, got {list(declared)}")
        arguments = (*self.inputs, *self.outputs)
        for name in filter(None, (self.dtype_from, *self.images)):
            if name not in arguments:
                self._refuse(unknown("input or output", name, arguments))
        if self.images and "data_format" not in self.attrs:
            self._refuse("an op with images needs the attribute data_format")
        if self.returns not in ("tensor", "like_input"):
            self._refuse(unknown("returns", self.returns, ("tensor", "like_input")))

    def _read_signature(self) -> inspect.Signature:
        signature = inspect.signature(self.function)
        parameters = list(signature.parameters.values())
        if self.reference is not self.function:  # a typed function also takes **choice
            parameters = [p for p in parameters if p.kind != p.VAR_KEYWORD]
        for parameter in parameters:
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self._refuse(f"every argument needs a name of its own, got {parameter}")
            # A gradient op may take the forward op's `out` as an input.
            if parameter.name in RESERVED and parameter.name not in self._forward_outputs:
                self._refuse(f"the argument name {parameter.name!r} is reserved")
        return signature.replace(parameters=parameters)

    @property
    def _forward_outputs(self) -> set[str]:
        return {"out"} & set(self.inputs) - set(self.outputs)

    def _refuse(self, reason: str) -> None:
        raise RegistrationError(f"[{self.name}] {reason}")

    @cached_property
    def kernel_attrs(self) -> tuple[str, ...]:
        """The attributes that kernels get: the framework keeps `data_format` to itself."""
        return tuple(name for name in self.attrs if name != "data_format" or not self.images)

    def bind(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """A function with this op's signature that runs `call(op, inputs, attrs, backend, kernel)`.

        It is generated, as a dataclass's `__init__` is, so that Python itself binds the arguments.
        """
        parameters = list(self.signature.parameters.values())
        choice = [inspect.Parameter(n, _KEYWORD, default=None) for n in Choice.__annotations__]
        signature = self.signature.replace(parameters=parameters + choice)
        bare = [p.replace(annotation=p.empty, default=p.empty) for p in parameters + choice]
        name = getattr(self.function, "__name__", "op")
        name = name if name.isidentifier() and not keyword.iskeyword(name) else "op"
        inputs, attrs = ("".join(f"{n}, " for n in names) for names in (self.inputs, self.attrs))
        namespace: dict[str, Any] = {"__call": call, "__op": self}
        exec(
            f"def {name}{inspect.Signature(bare)}:\n"
            f"    return __call(__op, ({inputs}), ({attrs}), backend, kernel)",
            namespace,
        )
        function = namespace[name]
        optional = [p for p in signature.parameters.values() if p.default is not p.empty]
        function.__defaults__ = tuple(p.default for p in optional if p.kind != _KEYWORD)
        function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == _KEYWORD}
        function.__signature__ = signature
        for attribute in ("__doc__", "__module__", "__qualname__"):
            setattr(function, attribute, getattr(self.function, attribute, name))
        function.op = self
        return function

    def check_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raise our own error for a call that does not fit the signature."""
        names = (*self.signature.parameters, *Choice.__annotations__)
        for name in kwargs.keys() - names:
            raise InvalidTypeError(f"[{self.name}] {unknown('argument', name, names)}")
        try:
            self.signature.bind(
                *args, **{n: kwargs[n] for n in kwargs.keys() - Choice.__annotations__}
            )
        except TypeError as error:
            raise InvalidTypeError(f"[{self.name}] {error}") from None

    def flatten(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """One entry per tensor: the members of a list input take its place."""
        if (at := self.list_input) is None:
            return tuple(inputs)
        if not isinstance(inputs[at], list | tuple) or not inputs[at]:
            raise InvalidArgumentError(
                f"[{self.name}] expected {self.inputs[at]} to be a list of one or more tensors"
            )
        return (*inputs[:at], *inputs[at], *inputs[at + 1 :])

    def regroup(self, flat: Sequence[Any]) -> Sequence[Any]:
        """The inverse of `flatten`."""
        if (at := self.list_input) is None:
            return flat
        end = at + len(flat) - len(self.inputs) + 1
        return (*flat[:at], list(flat[at:end]), *flat[end:])

    def flat_names(self, count: int) -> tuple[str, ...]:
        """The name of the input to which each of `count` flattened entries belongs."""
        repeats = count - len(self.inputs) + 1
        return self.flatten(
            [[n] * repeats if at == self.list_input else n for at, n in enumerate(self.inputs)]
        )

    def output_name(self, index: int) -> str:
        return self.outputs[index] if index < len(self.outputs) else f"out{index}"


_KEYWORD = inspect.Parameter.KEYWORD_ONLY


@dataclass(frozen=True)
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
        attrs = dict(zip(op.attrs, map(snapshot, attr_values), strict=True))
        try:
            data_format = attrs.pop("data_format") if op.images else "NCHW"
            if not isinstance(data_format, str) or data_format not in ("NCHW", "NHWC"):
                raise InvalidArgumentError(
                    f"expected data_format 'NCHW' or 'NHWC', got {data_format!r}"
                )
            channels_last = data_format == "NHWC"
            inputs = []
            for name, spec in zip(op.flat_names(len(given)), given, strict=True):
                if spec is None and name not in op.optional:
                    raise InvalidArgumentError(f"expected a tensor for {name}, got None")
                if spec is not None and channels_last and name in op.images:
                    spec = spec.transposed(_channels_first(spec.ndim, op.channel_axis))
                inputs.append(spec)
            if op.normalize:
                attrs |= op.normalize(*op.regroup(inputs), **attrs)
            outputs = _as_specs(op.infer(*op.regroup(inputs), **attrs)) if op.infer else None
        except OpregError as error:
            error.args = (f"[{op.name}] {error}",)
            raise
        return cls(op, tuple(inputs), attrs, outputs, channels_last)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.op.flat_names(len(self.inputs))

    @cached_property
    def present(self) -> list[Spec]:
        return [spec for spec in self.inputs if spec is not None]

    @cached_property
    def promotes(self) -> bool:
        """Whether the dtype comes from an output, so that every input is cast to it."""
        return self.outputs is not None and self.op.dtype_from in self.op.outputs

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the kernel key."""
        names = (*self.names, *self.op.outputs)
        specs = dict(
            reversed(list(zip(names, (*self.inputs, *(self.outputs or ())), strict=False)))
        )
        deciding = specs.get(self.op.dtype_from) or next(iter(self.present), None)
        if deciding is None:
            raise InvalidArgumentError(f"[{self.op.name}] expected at least one tensor")
        return deciding.dtype

    @cached_property
    def device(self) -> Device:
        """Host inputs follow the others to their device."""
        accelerators = {spec.device for spec in self.present} - {HOST}
        if len(accelerators) > 1:
            raise InvalidArgumentError(
                f"[{self.op.name}] expected inputs on one device, got {sorted(accelerators)}"
            )
        return accelerators.pop() if accelerators else HOST

    @property
    def given_attrs(self) -> Attrs:
        """The attributes with which a caller would make this call again."""
        attrs = {"data_format": "NHWC" if self.channels_last else "NCHW"} | self.attrs
        return {name: attrs[name] for name in self.op.attrs}

    @cached_property
    def is_empty(self) -> bool:
        """Whether there is nothing to compute."""
        return bool(self.outputs) and all(
            0 in spec.shape and None not in spec.shape for spec in self.outputs or ()
        )

    def as_returned(self, index: int, spec: Spec) -> Spec:
        """An output as the caller sees it, in the call's `data_format`."""
        if not self.channels_last or self.op.output_name(index) not in self.op.images:
            return spec
        perm = _channels_first(spec.ndim, self.op.channel_axis)
        return spec.transposed(tuple(map(perm.index, range(spec.ndim))))


def _channels_first(rank: int, channel_axis: int) -> Shape:
    axes = list(range(rank))
    if axes:
        axes.insert(channel_axis, axes.pop())
    return tuple(axes)


def snapshot(value: Any) -> Any:
    """A plan outlives its call, so it must not see the caller change a list or an array."""
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return copy.deepcopy(value) if isinstance(value, np.ndarray | dict) else value


def _as_specs(inferred: Any) -> tuple[Spec, ...]:
    specs = [inferred] if isinstance(inferred, Spec) else inferred
    if not isinstance(specs, list | tuple) or not all(isinstance(spec, Spec) for spec in specs):
        raise RegistrationError(
            f"expected the shape rule to return one or more opreg.Spec, got {inferred!r}"
        )
    return tuple(Spec(tuple(spec.shape), element_types.as_dtype(spec.dtype)) for spec in specs)
