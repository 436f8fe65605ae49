"""The `run` of one elementwise op."""

from collections.abc import Callable, Sequence
from contextvars import Context as Variables

import numpy as np

from opreg import Context, Spec
from opreg.codegen import Elementwise, Threads
from opreg.op import Attrs, Op, expression_of

ARITHMETIC = ("add", "subtract", "multiply", "divide")

# `SILENT.copy().run(ufunc, ...)` does what `np.errstate(all="ignore")` does, but sooner.
SILENT = Variables()
SILENT.run(np.seterr, all="ignore")

_TINY = 1 << 10  # up to here, a call of NumPy is cheaper than a launch


def elementwise(
    op: Op, attrs: Attrs, inputs: Sequence[Spec], out: Spec, threads: Threads
) -> Callable[..., np.ndarray]:
    loop = Elementwise(expression_of(op, attrs), inputs, out, threads)
    is_tiny = out.size <= _TINY and all(spec.layout.is_plain for spec in (*inputs, out))
    if not (is_tiny and op.name in ARITHMETIC):
        return loop
    silent, ufunc = SILENT.copy, op.formula
    assert ufunc

    def by_numpy(ctx: Context, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Arithmetic is correctly rounded, so NumPy gives the loop's values."""
        return silent().run(ufunc, x, y)

    vars(by_numpy)["for_replay"] = loop.for_replay
    if out.shape and inputs[0].dtype == inputs[1].dtype == out.dtype:
        vars(by_numpy)["for_call"] = lambda x, y: silent().run(ufunc, x, y)
    return by_numpy
