"""A call as a recipe, which can be varied, made and printed as code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg.cache import cached_property
from opreg.devices.core import Spec
from opreg.dtypes import bfloat16
from opreg.layouts import PLAIN, Layout, Shape
from opreg.op.definition import Attrs, Op, Sample
from opreg.tensors.core import as_tensor
from opreg.tensors.operands import is_literal

MOST_SPELLED_OUT = 32  # elements of a drawn array that are printed one by one
_MOST_PRINTED = 5000  # elements of a given one


class Draw(NamedTuple):
    """A method of NumPy's generator, with its arguments before the shape."""

    method: str
    arguments: tuple[Any, ...]
    is_sorted: bool = False


@dataclass(frozen=True, eq=False)
class Operand:
    """An array: the `given` one of a sample, or else what `draw` makes of `seed`."""

    shape: Shape
    dtype: np.dtype[Any]
    draw: Draw | None = None  # None where other values might not be valid
    seed: int = 0
    given: np.ndarray | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    def values(self) -> np.ndarray:
        """A new array each time."""
        if self.given is not None:
            return np.array(self.given)
        assert self.draw
        method = getattr(np.random.default_rng(self.seed), self.draw.method)
        drawn = method(*self.draw.arguments, self._drawn_shape)
        drawn = drawn @ [1, 1j] if self.dtype.kind == "c" else drawn
        return np.asarray(np.sort(drawn) if self.draw.is_sorted else drawn).astype(self.dtype)

    def redrawn(self, seed: int, draw: Draw | None = None) -> Operand:
        return replace(self, draw=draw or self.draw, seed=seed, given=None) if self.draw else self

    def resized(self, shape: Shape) -> Operand:
        """Given values are kept as far as they reach."""
        if self.given is not None and all(map(int.__le__, shape, self.shape)):
            corner: Any = (*map(slice, shape), ...)
            return replace(self, shape=shape, given=self.given[corner])
        return replace(self, shape=shape, given=None)

    def code(self) -> str:
        dtype = as_code(self.dtype)
        if not self.size:
            return f"np.zeros({self.shape}, {dtype})"
        if self.given is not None and self.size > _MOST_PRINTED:
            return f"np.array(..., {dtype}).reshape{self.shape}"
        if self.given is not None or self.size <= MOST_SPELLED_OUT:
            return as_code(self.values())
        assert self.draw
        arguments = ", ".join(map(as_code, (*self.draw.arguments, self._drawn_shape)))
        drawn = f"np.random.default_rng({self.seed}).{self.draw.method}({arguments})"
        drawn = f"({drawn} @ [1, 1j])" if self.dtype.kind == "c" else drawn
        return f"{f'np.sort({drawn})' if self.draw.is_sorted else drawn}.astype({dtype})"

    @property
    def _drawn_shape(self) -> Shape:
        return (*self.shape, 2) if self.dtype.kind == "c" else self.shape


@dataclass(frozen=True, eq=False)
class Trial:
    """`inputs` are flattened, each an operand or a literal. Images arrive in `layout`."""

    op: Op
    inputs: tuple[Any, ...]
    attrs: Attrs
    layout: Layout = PLAIN
    is_sample: bool = False

    @classmethod
    def of(cls, op: Op, sample: Sample) -> Trial:
        def operand(value: Any) -> Operand:
            array = as_tensor(value).numpy()
            return Operand(array.shape, array.dtype, given=array)

        op.check_arguments(sample.inputs, sample.attrs)
        inputs, attrs = op.bind(lambda _, *given: given[:2])(*sample.inputs, **sample.attrs)
        flat = tuple(x if is_literal(x) else operand(x) for x in op.flatten(inputs))
        return cls(op, flat, dict(zip(op.attrs, attrs, strict=True)), is_sample=True)

    def __str__(self) -> str:
        inputs = self.mapped(lambda _, x: Spec(x.shape, x.dtype)).inputs
        arriving = "" if self.layout is PLAIN else f", arriving in {self.layout}"
        return f"{Sample(*self.op.regroup(inputs), **self.non_default_attrs)}{arriving}"

    @cached_property
    def names(self) -> tuple[str, ...]:
        return self.op.flat_names(len(self.inputs))

    @cached_property
    def operands(self) -> dict[int, Operand]:
        return {at: x for at, x in enumerate(self.inputs) if isinstance(x, Operand)}

    @cached_property
    def size(self) -> int:
        """The elements of all inputs; 0 if one is empty."""
        sizes = [x.size for x in self.operands.values()]
        return sum(sizes) if all(sizes) else 0

    @cached_property
    def outline(self) -> str:
        """Equal for trials that differ in their values alone."""
        inputs = [(x.shape, x.dtype.num) if isinstance(x, Operand) else x for x in self.inputs]
        return repr((inputs, self.attrs))

    @property
    def non_default_attrs(self) -> Attrs:
        defaults = self.op.signature.parameters
        return {n: v for n, v in self.attrs.items() if repr(v) != repr(defaults[n].default)}

    def but(self, **changes: Any) -> Trial:
        return replace(self, is_sample=False, **changes)

    def with_input(self, at: int, value: Any) -> Trial:
        return self.but(inputs=(*self.inputs[:at], value, *self.inputs[at + 1 :]))

    def with_attr(self, name: str, value: Any) -> Trial:
        return self.but(attrs=self.attrs | {name: value})

    def mapped(self, change: Callable[[int, Operand], Any]) -> Trial:
        inputs = (change(at, x) if at in self.operands else x for at, x in enumerate(self.inputs))
        return self.but(inputs=tuple(inputs))

    def redrawn(self, seed: int) -> Trial:
        return self.mapped(lambda at, x: x.redrawn(seed + at))

    def code(self, constants: range) -> Iterator[str]:
        """Lines that leave the call's arguments in `inputs` and `attrs`."""

        def argument(at: int, x: Operand) -> _Code:
            layout = self.layout is not PLAIN and self.layout.fits(len(x.shape))
            if at not in constants and not layout:
                return _Code(x.code())
            make = "constant" if at in constants else "tensor"
            return _Code(f"opreg.{make}({x.code()}{f', layout={str(self.layout)!r}' * layout})")

        yield "inputs = ["
        for name, x in zip(
            self.op.inputs, self.op.regroup(self.mapped(argument).inputs), strict=True
        ):
            yield f"    {as_code(x)},  # {name}"
        yield "]"
        attrs = (f"{name}={as_code(value)}" for name, value in self.non_default_attrs.items())
        yield f"attrs = dict({', '.join(attrs)})"


class _Code(str):
    def __repr__(self) -> str:
        return str.__str__(self)


def as_code(value: Any) -> str:
    """As `repr`, for a reader who has imported only `np` and `opreg`."""
    if isinstance(value, np.dtype):
        return "opreg.bfloat16" if value == bfloat16 else f"np.{value.name}"
    if isinstance(value, np.ndarray | np.generic):
        return f"np.array({as_code(value.tolist())}, {as_code(value.dtype)})"
    if isinstance(value, list | tuple):
        items = [_Code(as_code(item)) for item in value]
        return repr(items if isinstance(value, list) else tuple(items))
    if isinstance(value, float) and not np.isfinite(value):
        return repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    return repr(value)
