"""What the kernels of int8 layers share: their geometry, their small terms and their `run`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg import Context, Spec
from opreg.codegen import Code, Launch, Number
from opreg.ops.windows import WindowAxis

DType = np.dtype[Any]
Scratch = Callable[[int], np.ndarray]  # gives that many bytes


class Images(NamedTuple):
    """In NHWC. A matrix is an image that is one pixel wide."""

    batch: int
    down: WindowAxis
    across: WindowAxis
    channels: int  # of a group
    groups: int


class Term(NamedTuple):
    """One value, or one for each column. If it is absent, it has no dtype and reads as 0."""

    dtype: DType | None = None
    varies: bool = False

    @classmethod
    def of(cls, spec: Spec | None) -> "Term":
        return cls(spec.dtype, spec.size > 1) if spec else cls()

    def __bool__(self) -> bool:
        return self.dtype is not None


class Reader:
    """Declares the array of a term."""

    def __init__(self, code: Code, term: Term) -> None:
        self._code, self._varies = code, term.varies
        self._array = code.array(term.dtype) if term else None

    def __call__(self, dtype: Any, column: Number = 0, mask: Number = None) -> Number:
        if not self._array:
            return self._code.constant(0, dtype)
        return (self._array.load(column, mask) if self._varies else self._array[0]).astype(dtype)


class Launches:
    """A `run`. It is bound for replay only if the inputs that it packs are constants."""

    packs_constants = True

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[tuple[Launch, Sequence[Any]]]:
        """Each with its arrays, of which the absent ones are passed over."""
        raise NotImplementedError

    def __call__(self, ctx: Context, *inputs: Any) -> np.ndarray:
        out = ctx.output()
        for launch, arrays in self.launches(ctx, lambda n: ctx.empty(n, np.uint8), inputs, out):
            launch(*_present(arrays))
        return out

    def for_replay(self, ctx: Context, scratch: Scratch, *inputs: Any) -> list[Any] | None:
        if not self.packs_constants:
            return None
        launches = self.launches(ctx, scratch, inputs, ctx.output())
        return [launch.bound(*_present(arrays)) for launch, arrays in launches]


def _present(arrays: Sequence[Any]) -> list[np.ndarray]:
    return [each for each in arrays if each is not None]
