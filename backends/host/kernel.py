"""What the shared kernels have in common: their table, and the `run` that they prepare."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from opreg import Arg, Context, HostDevice, Key, Spec, register_kernel
from opreg.cache import cached_property
from opreg.codegen import Function, Threads
from opreg.dtypes import is_inexact, sum_dtype
from opreg.layouts import Shape, strides_of
from opreg.op import F

PLAIN, AS_IT_LIES = Arg(layout="PLAIN"), Arg(layout="ELEMENTWISE")

Call = Callable[[], Any]
Step = Callable[[np.ndarray], np.ndarray]
Scratch = Callable[[int], np.ndarray]  # gives that many bytes
Stage = tuple[Any, ...]  # a launch, and its arrays

allocate, _BYTE = HostDevice().empty, np.dtype(np.uint8)


class ThreadedHost(HostDevice):
    @property
    def threads(self) -> Threads:
        raise NotImplementedError

    @property
    def thread_count(self) -> int:
        """Of a call that is made here and now."""
        raise NotImplementedError


class _Entry(NamedTuple):
    op: str
    name: str
    layout: str
    dtypes: Sequence[str]
    function: Callable[..., Any]
    settings: dict[str, Any]


_table: list[_Entry] = []


def kernel(
    op: Any, name: str, layout: str = "BROADCAST", dtypes: Sequence[str] = (), **settings: Any
) -> Callable[[F], F]:
    """As `register_kernel`. By default it prepares, and takes any layout that has no blocks."""

    def add(function: F) -> F:
        defaults = {"prepares": True, "args": unblocked}
        entry = op.op.name, name, layout, dtypes or op.op.dtypes, function, defaults | settings
        _table.append(_Entry(*entry))
        return function

    return add


def register(backend: str, dtypes: Collection[str]) -> None:
    for op, name, layout, own_dtypes, function, settings in _table:
        taken = [dtype for dtype in own_dtypes if dtype in dtypes]
        register_kernel(op, backend, layout, taken, name=name, **settings)(function)


def unblocked(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    return PLAIN if spec.layout.blocks else None


def ends_with(spec: Spec, count: int) -> bool:
    """Whether its last `count` axes lie innermost and in order, as in a plain array."""
    order = spec.layout.order
    if not order:
        return True
    last = [axis for axis in range(spec.ndim - count, spec.ndim) if spec.shape[axis] != 1]
    lying = [axis for axis in order if spec.shape[axis] != 1]
    return not spec.layout.blocks and lying[len(lying) - len(last) :] == last


def threads_of(ctx: Context) -> Threads:
    return cast(ThreadedHost, ctx.device).threads


def thread_count_of(ctx: Context) -> int:
    return cast(ThreadedHost, ctx.device).thread_count


def strides(spec: Spec) -> Shape:
    return strides_of(spec.shape, spec.layout)


def in_sum_dtype(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """The `args` of a kernel that has all its floats in the dtype in which it sums."""
    return Arg(dtype=sum_dtype(key.dtype)) if is_inexact(spec.dtype) else None


def dtype_of(spec: Spec | None) -> np.dtype[Any] | None:
    return spec and spec.dtype


class Run:
    """One launch, which takes the inputs that are present and then the output."""

    def __init__(self, ctx: Context, function: Function, tasks: int, work: int, *numbers: Any):
        self.launch = function.prepare(threads_of(ctx), tasks, work, *numbers)

    def arrays(self, *inputs: Any) -> list[np.ndarray]:
        return [each for each in inputs if each is not None]

    def __call__(self, ctx: Context, *inputs: Any) -> np.ndarray:
        self.launch(*self.arrays(*inputs), out := ctx.output())
        return out

    def for_replay(self, ctx: Context, scratch: Any, *inputs: Any) -> Callable[[], Any]:
        return self.launch.bound(*self.arrays(*inputs), ctx.output())


class Stages:
    """A `run` of several launches, which may leave each other things in scratch memory."""

    def stages(self, ctx: Context, scratch: Scratch, out: np.ndarray, *inputs: Any) -> list[Stage]:
        raise NotImplementedError

    def __call__(self, ctx: Context, *inputs: Any) -> np.ndarray:
        out = ctx.output()
        for launch, *arrays in self.stages(ctx, fresh_scratch, out, *inputs):
            launch(*arrays)
        return out

    def for_replay(self, ctx: Context, scratch: Scratch, *inputs: Any) -> list[Callable[[], Any]]:
        stages = self.stages(ctx, scratch, ctx.output(), *inputs)
        return [launch.bound(*arrays) for launch, *arrays in stages]


def fresh_scratch(size: int) -> np.ndarray:
    return allocate((size,), _BYTE)


@dataclass(frozen=True)
class Chain:
    """Equal chains compare equal, so plans of different shapes share a constant's packed form."""

    steps: tuple[Step, ...]

    @cached_property
    def _hash(self) -> int:
        return hash(self.steps)

    def __hash__(self) -> int:
        return self._hash

    def __call__(self, array: np.ndarray) -> np.ndarray:
        for step in self.steps:
            array = step(array)
        return array


class CheckedRun(Run):
    """Its code passes over an index that is out of range, and says so in one more array."""

    def refuse(self, *inputs: Any) -> None:
        """Raise the error that names the index."""
        raise NotImplementedError

    def __call__(self, ctx: Context, *inputs: Any) -> np.ndarray:
        self.launch(*self.arrays(*inputs), out := ctx.output(), fault := np.zeros(1, bool))
        if fault[0]:
            self.refuse(*inputs)
        return out

    def for_replay(self, ctx: Context, scratch: Any, *inputs: Any) -> Callable[[], Any]:
        fault = np.zeros(1, bool)
        launch = self.launch.bound(*self.arrays(*inputs), ctx.output(), fault)

        def checked() -> None:
            launch()
            if fault[0]:
                fault[0] = False
                self.refuse(*inputs)

        return checked
