"""Kernels: how an op is computed for one backend, layout and set of dtypes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opreg.devices.core import HOST, Device, Spec
from opreg.dtypes import as_dtype
from opreg.errors import RegistrationError, unknown
from opreg.layouts import ELEMENTWISE, PLAIN, Layout, as_layout
from opreg.op.call import Call
from opreg.op.definition import Attrs, Op
from opreg.op.origins import Origin


@dataclass(frozen=True)
class Arg:
    """How a kernel takes one input or leaves one output, where that differs from its key.

    `device` can be "cpu", for an argument that an accelerator's kernel wants on the host.
    """

    dtype: Any = None
    layout: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        if self.dtype is not None:
            as_dtype(self.dtype)
        if self.layout is not None:
            as_layout(self.layout)


class Key(NamedTuple):
    op: str
    backend: str
    layout: Layout
    dtype: np.dtype[Any]


ArgRule = Mapping[str, Arg] | Callable[[str, Spec, Attrs, Key], Arg | None]


class Declined(Exception):
    """A kernel cannot take a call. The message is the reason."""


class Placement(NamedTuple):
    """The form in which a kernel takes each input of a call and leaves each output."""

    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec, ...] | None
    layout: Layout  # the key's, with ELEMENTWISE resolved


@dataclass(frozen=True)
class Kernel:
    """One registered kernel, known by its key and name. A list of layouts makes one for each."""

    op: str
    backend: str
    layout: Layout
    dtypes: tuple[str, ...]
    name: str
    function: Callable[..., Any] = field(repr=False, compare=False)
    origin: Origin = field(repr=False, compare=False)
    priority: int = 0
    supports: Callable[..., str | None] | None = field(default=None, repr=False, compare=False)
    args: ArgRule | None = field(default=None, repr=False, compare=False)
    prepares: bool = field(default=False, repr=False)
    deterministic: bool = True
    capturable: bool = False
    author: str = field(init=False, repr=False)  # tells a user's kernel from a built-in namesake

    def __post_init__(self) -> None:
        object.__setattr__(self, "author", self.origin.identity)

    def __str__(self) -> str:
        return f"{self.name} ({self.backend}, {self.layout})"

    @property
    def aliases(self) -> tuple[object, ...]:
        """What a caller may pass as `kernel=` to mean this one."""
        return self.name, self, self.function

    def check_against(self, op: Op) -> None:
        """Refuse a function that the dispatcher could not call, before it ever tries."""
        expected = ", ".join(("ctx", *op.inputs, *["*"][: len(op.kernel_attrs)], *op.kernel_attrs))
        for role, function in (("kernel", self.function), ("supports of", self.supports)):
            if function is None:
                continue
            try:
                inspect.signature(function).bind(None, *op.inputs, **dict.fromkeys(op.kernel_attrs))
            except TypeError as error:
                raise RegistrationError(
                    f"[{op.name}] expected the {role} {self.name} to take ({expected}), "
                    f"or **attrs for the attributes that it ignores: {error}"
                ) from None
        arguments = (*op.inputs, *op.outputs)
        for name, arg in self.args.items() if isinstance(self.args, Mapping) else ():
            if not isinstance(arg, Arg):
                raise RegistrationError(
                    f"[{op.name}] expected an opreg.Arg for {name}, got {arg!r}"
                )
            if name not in arguments:
                raise RegistrationError(f"[{op.name}] {unknown('argument', name, arguments)}")

    def place(self, call: Call, device: Device) -> Placement:
        """Say what form each argument of `call` must have, or raise `Declined`."""
        if call.dtype.name not in self.dtypes:
            raise Declined(f"takes {', '.join(self.dtypes)}, not {call.dtype}")
        key = Key(self.op, self.backend, self.layout, call.dtype)
        outputs = call.outputs or ()
        names = (*call.names, *map(call.op.output_name, range(len(outputs))))
        given = (*call.inputs, *outputs)
        args = [
            self._arg(name, spec, call.attrs, key) if spec else Arg()
            for name, spec in zip(names, given, strict=True)
        ]
        following = [s for s, arg in zip(given, args, strict=True) if s and arg.layout is None]
        layout = self._resolve_layout(following)

        def placed(name: str, spec: Spec, arg: Arg) -> Spec:
            own = layout if layout.fits(spec.ndim) else PLAIN
            if arg.layout is not None and (own := as_layout(arg.layout)) is ELEMENTWISE:
                own = spec.layout
            if not own.fits(spec.ndim):
                raise Declined(f"takes {name} in {own}, which cannot hold shape {spec.shape}")
            if arg.device is not None and arg.device not in (HOST, device, self.backend):
                raise RegistrationError(f"{self} cannot have {name} on {arg.device!r}")
            dtype = call.dtype if call.promotes and name in call.names else spec.dtype
            return spec.in_layout(own)._replace(
                dtype=dtype if arg.dtype is None else as_dtype(arg.dtype),
                device=HOST if arg.device == HOST != device else device,
            )

        specs = [s and placed(n, s, arg) for n, s, arg in zip(names, given, args, strict=True)]
        count = len(call.inputs)
        results = None if call.outputs is None else tuple(filter(None, specs[count:]))
        return Placement(tuple(specs[:count]), results, layout)

    def output_layout(self, call: Call, index: int) -> Layout | None:
        """The layout that a mapping in `args` gives an output, for an op with no shape rule."""
        arg = self.args.get(call.op.output_name(index)) if isinstance(self.args, Mapping) else None
        return as_layout(arg.layout) if arg and arg.layout else None

    def _arg(self, name: str, spec: Spec, attrs: Attrs, key: Key) -> Arg:
        if callable(self.args):
            return self.args(name, spec, attrs, key) or Arg()
        return (self.args or {}).get(name) or Arg()

    def _resolve_layout(self, following: list[Spec]) -> Layout:
        if self.layout is not ELEMENTWISE:
            if following and not any(self.layout.fits(spec.ndim) for spec in following):
                raise Declined(f"{self.layout} cannot hold shape {following[0].shape}")
            return self.layout
        if len(shapes := {spec.shape for spec in following}) > 1:
            raise Declined(f"is elementwise, and the shapes {sorted(shapes)} differ")
        # A layout other than plain was some kernel's choice, so it is the one to keep.
        arranged = [s.layout for s in following if not s.layout.is_plain]
        return arranged[0] if arranged else PLAIN
