"""What the registrations of the built-in kernels share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import opreg
from opreg import Context, Spec
from opreg.op import F

Run = Callable[..., Any]

IMAGE_LAYOUTS = ("NCHW", "NHWC")


def kernel(*ops: str, **options: Any) -> Callable[[F], F]:
    """Register a function that prepares launches, for each of `ops`."""

    def register(function: F) -> F:
        for op in ops:
            opreg.register_kernel(op, "cuda", prepares=True, capturable=True, **options)(function)
        return function

    return register


def prepare(ctx: Context, body: Any, count: int, *arguments: Any, together: int = 1) -> Run:
    """`KernelDevice.prepare_launch` on the device of a call."""
    device: Any = ctx.device
    return device.prepare_launch(body, count, *arguments, together=together)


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

    return run if len(ctx.outputs) == 1 else run_with_indices


def raw(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype through which elements of this size are copied bit for bit."""
    return np.dtype(f"u{dtype.itemsize}" if dtype.itemsize < 16 else "complex128")


def dtypes_of(*specs: Spec | None) -> list[np.dtype[Any] | None]:
    return [spec.dtype if spec else None for spec in specs]
