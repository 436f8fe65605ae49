"""What the registrations of the built-in kernels share."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

import opreg
from opreg import Arg, Context, Declined, Key, Spec
from opreg.backends.cuda.faults import REPORT
from opreg.backends.cuda.language import Config
from opreg.backends.cuda.language.arguments import NARROW
from opreg.layouts import PLAIN
from opreg.op import F

Run = Callable[..., Any]

IMAGE_LAYOUTS = ("NCHW", "NHWC")
PLAIN_OR_NHWC = ("PLAIN", "NHWC")
ANY_ORDER = ("ELEMENTWISE", "PLAIN")  # the second is for what `refuse_blocks` turns away
AS_THE_INPUT = ("BROADCAST", "PLAIN")  # the same, for a result of another shape

BUSY_THREADS = 1 << 17  # about what it takes to keep a large GPU's memory busy
MOST_PREFETCHED = 16 << 20  # bytes, well within the cache
KEPT_SHARED = 11 << 10  # the bytes of a block's shared memory that sums and the driver take


def kernel(*ops: str, **options: Any) -> Callable[[F], F]:
    """Register a function that prepares launches, for each of `ops`."""

    def register(function: F) -> F:
        for op in ops:
            opreg.register_kernel(op, "cuda", prepares=True, capturable=True, **options)(function)
        return function

    return register


def prepare(ctx: Context, body: Any, count: int, *arguments: Any, **options: Any) -> Run:
    """`KernelDevice.prepare_launch` on the device of a call."""
    device: Any = ctx.device
    return device.prepare_launch(body, count, *arguments, **options)


def narrowed(ctx: Context, count: int = 0, config: Config | None = None) -> Config:
    """For a kernel of `count` items, none of whose offsets goes far past the call's arrays."""
    specs = (*present(ctx.inputs), *ctx.outputs)
    is_narrow = max(count, *(prod(spec.physical_shape) for spec in specs)) < NARROW
    return (config or Config())._replace(is_narrow=is_narrow)


def prefetching(config: Config, weight_bytes: int) -> Config:
    """For a kernel whose second array holds weights, which are seldom still in the cache."""
    return config._replace(prefetched_bytes=weight_bytes if weight_bytes <= MOST_PREFETCHED else 1)


def options_for(ctx: Context, count: int, team: int) -> dict[str, Any]:
    """Those of a launch whose teams only stream through memory, which takes many threads."""
    return {"together": int(team), "config": narrowed(ctx, count, Config(blocks=4))}


def room_to_stage(ctx: Context) -> int:
    """The bytes that a block may copy to shared memory, if another is to work while it waits."""
    device: Any = ctx.device
    return device.shared_bytes // 2 - KEPT_SHARED if device.capability >= (8, 0) else 0


def prepare_checked(ctx: Context, body: Any, count: int, *arguments: Any, **options: Any) -> Run:
    """`prepare` for a kernel that checks indices, and whose first pointer is its report."""
    device: Any = ctx.device
    return device.checked(prepare(ctx, body, count, REPORT, *arguments, **options))


def as_they_lie(*names: str) -> Callable[..., Arg | None]:
    """The `args` of a kernel that takes these inputs with their axes in any order."""

    def rule(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
        return Arg(layout=PLAIN if spec.layout.blocks else spec.layout) if name in names else None

    return rule


def in_memory(spec: Spec) -> list[int]:
    """The axes of a spec without blocks, outermost first."""
    return list(spec.layout.order or range(spec.ndim))


def refuse_blocks(spec: Spec) -> None:
    if spec.layout.blocks:
        raise Declined(f"takes no layout with blocks, such as {spec.layout}")


def runner(ctx: Context, launch: Run, *, unread: int = 0, tables: Sequence[np.ndarray] = ()) -> Run:
    """The `run` that launches once on the inputs after the first `unread`, `tables` and outputs."""
    uploaded = [ctx.device.copy_in(table) for table in tables]

    def run(ctx: Context, *inputs: Any) -> Any:
        out = ctx.output()
        launch(*inputs[unread:], *uploaded, out)
        return out

    def run_with_indices(ctx: Context, *inputs: Any) -> Any:
        outputs = ctx.output(0), ctx.output(1)
        launch(*inputs[unread:], *uploaded, *outputs)
        return outputs

    if len(ctx.outputs) > 1:
        return run_with_indices
    if hasattr(launch, "maker_of") and not unread and not tables and all(ctx.inputs):
        vars(run)["for_call"] = launch.maker_of(ctx.outputs[0], len(ctx.inputs))
    return run


def raw(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype through which elements of this size are copied bit for bit."""
    return np.dtype(f"u{dtype.itemsize}" if dtype.itemsize < 16 else "complex128")


def dtypes_of(*specs: Spec | None) -> list[np.dtype[Any] | None]:
    return [spec.dtype if spec else None for spec in specs]


def present(inputs: Sequence[Any]) -> list[Any]:
    """The arrays among a kernel's inputs, some of which are absent or lists."""
    lists = (each if type(each) in (list, tuple) else [each] for each in inputs)
    return [array for each in lists for array in each if array is not None]


def runner_of_present(launch: Run) -> Run:
    """The `run` that launches once on the arrays that are `present`, and the output."""

    def run(ctx: Context, *inputs: Any) -> Any:
        out = ctx.output()
        launch(*present(inputs), out)
        return out

    return run
