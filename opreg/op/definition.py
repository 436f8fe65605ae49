"""Ops: what is computed, apart from how and where."""

from __future__ import annotations

import builtins
import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, Literal, ParamSpec, Protocol, TypedDict, TypeVar, overload

from opreg import dtypes as element_types
from opreg.cache import cached_property
from opreg.devices.core import outline
from opreg.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    RegistrationError,
    unknown,
)
from opreg.op.origins import Origin
from opreg.op.spellings import our_arguments

RESERVED = ("backend", "kernel", "out")
Attrs = dict[str, Any]
P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])


class NamedKernel(Protocol):
    @property
    def aliases(self) -> tuple[object, ...]: ...


class Choice(TypedDict, total=False):
    """The keywords that every op takes beside its own."""

    backend: str | None
    kernel: str | NamedKernel | Callable[..., Any] | None
    out: Any


class OpFunction(Protocol[P]):
    """To a type checker, what `define_op` returns: it takes its function's parameters."""

    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...
    # Typing cannot add keywords to a `ParamSpec`, so a call with one of ours goes unchecked.
    @overload
    def __call__(self, *args: Any, backend: str | None, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, *args: Any, kernel: object, **kwargs: Any) -> Any: ...
    @overload
    def __call__(self, *args: Any, out: object, **kwargs: Any) -> Any: ...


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
    broadcasts: Sequence[str]
    view: Callable[..., Any]
    overwrites: str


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
    broadcasts: Sequence[str] = ()
    view: Callable[..., Any] | None = None
    overwrites: str = ""
    formula: Callable[..., Any] | None = None  # of an elementwise op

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
        for name in filter(None, (self.dtype_from, self.overwrites, *self.images)):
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

    @property
    def kernel_parameters(self) -> str:
        """As a kernel's `def` spells them."""
        return ", ".join(
            ("ctx", *self.inputs, *["*"][: len(self.kernel_attrs)], *self.kernel_attrs)
        )

    @cached_property
    def is_built_in(self) -> bool:
        return self.origin.is_within("opreg")

    @cached_property
    def key(self) -> str:
        """A name that means this op even where a user's op has taken a built-in one's."""
        return f"opreg::{self.name}" if self.is_built_in else self.name

    @cached_property
    def arguments(self) -> Callable[..., tuple[tuple[Any, ...], tuple[Any, ...], Any, Any]]:
        """From a call's arguments to its inputs, attributes, backend and kernel."""

        def split(op: Op, *parts: Any, out: Any = None) -> tuple[Any, ...]:
            if out is not None:
                raise InvalidArgumentError(f"[{op.name}] expected `out` only in a call that runs")
            return parts

        return self.bind(split)

    def bind(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """A function with this op's signature that runs `call(op, inputs, attrs, backend, kernel)`.

        `out` is passed on as a keyword, if it is given.
        """
        signature, code = self._wrapper
        function = FunctionType(code, {"__call": call, "__op": self, "__builtins__": builtins})
        optional = [p for p in signature.parameters.values() if p.default is not p.empty]
        function.__defaults__ = tuple(p.default for p in optional if p.kind != _KEYWORD)
        function.__kwdefaults__ = {p.name: p.default for p in optional if p.kind == _KEYWORD}
        for attribute in ("__doc__", "__module__", "__qualname__"):
            setattr(function, attribute, getattr(self.function, attribute, code.co_name))
        vars(function).update(__signature__=signature, op=self)
        return function

    @cached_property
    def _wrapper(self) -> tuple[inspect.Signature, CodeType]:
        """Generated, as a dataclass's `__init__` is, so that Python itself binds the arguments."""
        parameters = list(self.signature.parameters.values())
        parameters += [inspect.Parameter(name, _KEYWORD, default=None) for name in self._keywords]
        bare = [p.replace(annotation=p.empty, default=p.empty) for p in parameters]
        name = getattr(self.function, "__name__", "op")
        name = name if name.isidentifier() and not keyword.iskeyword(name) else "op"
        inputs, attrs = ("".join(f"{n}, " for n in names) for names in (self.inputs, self.attrs))
        bare.append(inspect.Parameter("__others", inspect.Parameter.VAR_KEYWORD))
        call = f"__call(__op, ({inputs}), ({attrs}), backend, kernel"
        body = (
            f"{call}) if out is None else {call}, out=out)"
            if "out" in self._keywords
            else f"{call})"
        )
        refusal = "__op.check_arguments((), __others)"  # Python's own error would suggest nothing
        source = f"def {name}{inspect.Signature(bare)}: return {refusal} if __others else {body}"
        exec(source, namespace := dict[str, Any]())
        return self.signature.replace(parameters=parameters), namespace[name].__code__

    @property
    def _keywords(self) -> list[str]:
        return [name for name in RESERVED if name not in self.inputs]

    def check_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raise our own error for a call that does not fit the signature."""
        names = (*self.signature.parameters, *self._keywords)
        for name in kwargs.keys() - names:
            problem = unknown("argument", name, names, our_arguments(name))
            raise InvalidTypeError(f"[{self.name}] {problem}")
        try:
            self.signature.bind(*args, **{n: kwargs[n] for n in kwargs.keys() - self._keywords})
        except TypeError as error:
            raise InvalidTypeError(f"[{self.name}] {error}") from None

    def flatten(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """One entry per tensor: the members of a list input take its place."""
        if (at := self.list_input) is None:
            return tuple(inputs)
        name = self.inputs[at]
        if not isinstance(inputs[at], list | tuple) or not (inputs[at] or name in self.optional):
            raise InvalidArgumentError(
                f"[{self.name}] expected {name} to be a list of one or more tensors"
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
        if self.list_input is None:
            return tuple(self.inputs)
        repeats = count - len(self.inputs) + 1
        return self.flatten(
            [[n] * repeats if at == self.list_input else n for at, n in enumerate(self.inputs)]
        )

    def output_name(self, index: int) -> str:
        return self.outputs[index] if index < len(self.outputs) else f"out{index}"


_KEYWORD = inspect.Parameter.KEYWORD_ONLY
