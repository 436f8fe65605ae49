"""What the reference makes of a trial, and how far a right kernel may be from it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opreg.cache import cached_property
from opreg.dispatching.backend_table import REFERENCE
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.plan import Plan
from opreg.dtypes import as_dtype, is_inexact
from opreg.kernel.context import Context
from opreg.tensors.core import as_tensor, outputs_of
from opreg.tensors.operands import arrays_of
from opreg.testing.trials import Trial
from opreg.tools.closeness import Tolerances, mismatch

_DIRECTIONS = 6
_HAIR = 1e-15  # a relative change that moves a result only where it jumps
_FEW = 16  # results, among which the largest may be small by chance


class Expected:
    """Raises whatever the reference raises. If `spreads_nan`, a kernel must pass NaN on alike."""

    def __init__(self, dispatcher: Dispatcher, trial: Trial, spreads_nan: bool = True) -> None:
        op, self._trial, self._spreads_nan = trial.op, trial, spreads_nan
        self._operands = trial.mapped(lambda _, x: as_tensor(x.values())).inputs
        attrs = tuple(trial.attrs.values())
        selection = dispatcher.select(op, op.regroup(self._operands), attrs, REFERENCE, None)
        self._plan = Plan(dispatcher, selection, self._operands)
        self.dtype = selection.call.dtype  # that of the key
        start = time.thread_time()
        self.outputs = [tensor.numpy() for tensor in outputs_of(self._plan.run_on(self._operands))]
        self.seconds = time.thread_time() - start

    def mismatch(
        self, index: int, got: np.ndarray, tolerances: Tolerances | None, *, is_strict: bool
    ) -> str | None:
        problem = mismatch(got, self.outputs[index], tolerances)
        if is_strict or not problem:
            return problem
        slack = np.where(self._is_undefined(index), np.inf, self._rounding[index])
        # A caller's `atol` was chosen for the samples' values, and must not shrink with tiny ones.
        given = {as_dtype(dtype): atol for dtype, (_, atol) in (tolerances or {}).items()}
        if not self._trial.is_sample and is_inexact(got.dtype):
            slack = slack + given.get(got.dtype, 0)
        return mismatch(got, self.outputs[index], tolerances, slack)

    @cached_property
    def _arrays(self) -> list[Any]:
        arrays = arrays_of(self._operands)
        self._plan.convert(self._operands, arrays)
        return arrays

    @cached_property
    def _floats(self) -> list[np.ndarray]:
        return [x for x in self._arrays if x is not None and is_inexact(x.dtype)]

    def _is_undefined(self, index: int) -> Any:
        """A sample says what is defined. Elsewhere NaN and overflow depend on the formula."""
        want = self.outputs[index]
        if self._trial.is_sample or want.dtype == bool:
            return False
        if is_inexact(want.dtype):
            if all(np.isfinite(x).all() for x in self._floats):
                return ~np.isfinite(2 * want)
            is_passed_on = self._spreads_nan and any(np.isnan(x).any() for x in self._floats)
            return np.isnan(want) & (not is_passed_on)
        if len(self._floats) != 1 or self._floats[0].shape != want.shape or len(self.outputs) > 1:
            return False
        x, limits = self._floats[0].real.astype(np.float64), np.iinfo(want.dtype)
        return ~((x >= limits.min) & (x < limits.max))  # C does not define such a cast

    @cached_property
    def _rounding(self) -> list[Any]:
        """Per output, the error that rounding explains. Few calls need it, so it may be slow."""
        for precision in (np.float64, np.float32) if self._floats else ():
            with suppress(Exception):  # a reference may be particular about its dtypes
                return self._sensitivity(precision)
        return [0] * len(self.outputs)

    def _sensitivity(self, precision: Any) -> list[Any]:
        """How far the results move when the inputs are off by as much as a long sum rounds.

        That is what another order of summation, Winograd's method or a folded constant amount to.
        """
        is_double = all(x.real.dtype == np.float64 for x in self._floats)
        unit = 2.0**-53 if is_double else 2.0**-24
        error = 8 * unit * min(np.sqrt(max(x.size for x in self._floats)), 40)
        exact = self._perturbed(precision, 0, 0)

        def spread(share: float) -> list[Any]:
            runs = [self._perturbed(precision, share * (-1) ** n, n) for n in range(_DIRECTIONS)]
            return [
                np.nan_to_num(np.abs(np.array(moved) - still), posinf=0).max(axis=0)
                for still, *moved in zip(exact, *runs, strict=True)
            ]

        largest = min(1, max(np.nan_to_num(np.abs(x).astype(float)).max() for x in self._floats))
        slacks = []
        for want, still, moved, jumps in zip(
            self.outputs, exact, spread(error), spread(_HAIR), strict=True
        ):
            # Right on a jump, such as a tie for a maximum, the reference has the last word.
            slack = np.where(jumps > np.maximum(moved / 2, 1e-9 * np.abs(still)), 0, moved)
            if is_inexact(want.dtype):
                slack = 3 * slack + 2 * np.quantile(slack, 0.9, method="lower")
                slack = slack + (want.size < _FEW) * 8 * unit * largest
                own_error = np.abs(want - still) - np.abs(still.astype(want.dtype) - still)
                slack = slack + np.nan_to_num(own_error, posinf=0)
            slacks.append(slack)
        return slacks

    def _perturbed(self, precision: Any, share: float, direction: int) -> Sequence[np.ndarray]:
        """Directions 0 and 1 scale all values alike, and the others each at random."""
        rng, call = np.random.default_rng(direction), self._plan.call

        def moved(x: Any) -> Any:
            if x is None or not is_inexact(x.dtype):
                return x
            signs = rng.choice([-1, 1], x.shape) * rng.uniform(0.5, 1, x.shape)
            wide = x.astype(np.complex128 if x.dtype.kind == "c" else precision)
            return np.asarray(wide * (1 + share * (signs if direction > 1 else 1)), wide.dtype)

        arrays = list(map(moved, self._arrays))
        returned = self._plan.launch(Context(self._plan.site, self._operands, arrays), *arrays)
        results = []
        for index, result in enumerate(
            returned if isinstance(returned, list) else outputs_of(returned)
        ):
            is_last = call.channels_last and call.op.output_name(index) in call.op.images
            array = np.moveaxis(result, call.op.channel_axis, -1) if is_last else np.asarray(result)
            results.append(array.astype(complex if array.dtype.kind == "c" else float))
        return results
