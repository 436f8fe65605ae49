"""Kernels: how an op is computed for one backend, layout and set of dtypes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opreg.devices.core import HOST, Device, Spec, new_spec
from opreg.dtypes import NAMES, as_dtype
from opreg.errors import Declined, RegistrationError, unknown
from opreg.layouts import BROADCAST, ELEMENTWISE, PLAIN, Layout, as_layout, plain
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


class Placement(NamedTuple):
    """The form in which a kernel takes each input of a call and leaves each output."""

    inputs: tuple[Spec | None, ...]
    outputs: tuple[Spec, ...] | None
    layout: Layout  # the key's, with ELEMENTWISE and BROADCAST resolved


@dataclass(frozen=True)
class Kernel:
    """One registered kernel, known by its key and name. A list of layouts makes one for each.

    So does each combination of parameters: `tiled` has the first, and `tiled[tile=8]` another.
    """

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
    params: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    family: str = field(default="", repr=False, compare=False)  # its name without parameters
    registration: object = field(default_factory=object, repr=False, compare=False)  # its token
    author: str = field(init=False, repr=False)  # tells a user's kernel from a built-in namesake

    def __post_init__(self) -> None:
        object.__setattr__(self, "author", self.origin.identity)

    def __str__(self) -> str:
        return f"{self.name} ({self.backend}, {self.layout})"

    @property
    def aliases(self) -> tuple[object, ...]:
        """What a caller may pass as `kernel=` to mean this one."""
        return self.name, self.family or self.name, self, self.function

    def check_against(self, op: Op) -> None:
        """Refuse a function that the dispatcher could not call, before it ever tries."""
        expected = op.kernel_parameters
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
        held = _held_as(device, call.dtype) if device.dtypes else call.dtype
        if NAMES[held] not in self.dtypes:
            how = f", which {device} holds as {held}" if held != call.dtype else ""
            raise Declined(f"takes {', '.join(self.dtypes)}, not {call.dtype}{how}")
        count, given = len(call.inputs), (*call.inputs, *(call.outputs or ()))
        args = self._args(call, given, held)
        following = [s for at, s in enumerate(given) if s and not (at in args and args[at].layout)]
        layout, is_broadcasting = self._resolve_layout(following), self.layout is BROADCAST
        arranged_rank = -1 if layout.is_plain else len(layout.order or ())
        specs: list[Any] = list(given)
        for at, spec in enumerate(given):
            if spec is None:
                continue
            shape, dtype, lying, _, constant = spec
            own, home = layout if len(shape) == arranged_rank else plain(len(shape)), device
            if at < count:
                dtype = call.dtype if call.promotes else dtype
                if is_broadcasting and shape != following[-1].shape:
                    own = plain(len(shape)) if lying.blocks and lying != own else lying
            if arg := args.get(at):
                own, home = self._adjusted(own, device, spec, arg, call.all_names[at])
                dtype = dtype if arg.dtype is None else as_dtype(arg.dtype)
            if device.dtypes and home == device:
                dtype = _held_as(device, dtype)
            specs[at] = new_spec((shape, dtype, own, home, constant))
        outputs = None if call.outputs is None else tuple(specs[count:])
        return Placement(tuple(specs[:count]), outputs, layout)

    def output_layout(self, call: Call, index: int) -> Layout | None:
        """The layout that a mapping in `args` gives an output, for an op with no shape rule."""
        arg = self.args.get(call.op.output_name(index)) if isinstance(self.args, Mapping) else None
        return as_layout(arg.layout) if arg and arg.layout else None

    def _args(self, call: Call, given: Sequence[Spec | None], dtype: Any) -> dict[int, Arg]:
        """By position among the inputs and outputs, those that differ from the key."""
        if not (rule := self.args):
            return {}
        key, args = Key(self.op, self.backend, self.layout, dtype), {}
        for at, (spec, name) in enumerate(zip(given, call.all_names, strict=True)):
            arg = spec and (rule(name, spec, call.attrs, key) if callable(rule) else rule.get(name))
            if arg:
                args[at] = arg
        return args

    def _adjusted(
        self, layout: Layout, device: Device, given: Spec, arg: Arg, name: str
    ) -> tuple[Layout, Device]:
        if arg.layout is not None and (layout := as_layout(arg.layout)) is ELEMENTWISE:
            layout = given.layout
        if not layout.fits(rank := len(given.shape)):
            raise Declined(f"takes {name} in {layout}, which cannot hold shape {given.shape}")
        if arg.device is not None and arg.device not in (HOST, device, self.backend):
            raise RegistrationError(f"{self} cannot have {name} on {arg.device!r}")
        home = HOST if arg.device == HOST != device else device
        return plain(rank) if layout.is_plain else layout, home

    def _resolve_layout(self, following: list[Spec]) -> Layout:
        if self.layout is BROADCAST:  # the last is the output
            alike = [spec for spec in following[:-1] if spec.ndim == following[-1].ndim]
            largest = max(alike, key=lambda s: (s.size, not s.layout.is_plain), default=None)
            return largest.layout if largest else PLAIN
        if self.layout is not ELEMENTWISE:
            order = self.layout.order
            if order and following and len(order) not in [len(spec.shape) for spec in following]:
                raise Declined(f"{self.layout} cannot hold shape {following[0].shape}")
            return self.layout
        if len(shapes := {spec.shape for spec in following}) > 1:
            raise Declined(f"is elementwise, and the shapes {sorted(shapes)} differ")
        # A layout other than plain was some kernel's choice, so it is the one to keep.
        arranged = [s.layout for s in following if not s.layout.is_plain]
        return arranged[0] if arranged else PLAIN


def _held_as(device: Device, dtype: np.dtype[Any]) -> np.dtype[Any]:
    if (held := device.held_as(dtype)) is None:
        raise Declined(f"is on {device}, which has no dtype to hold {dtype}")
    return held
