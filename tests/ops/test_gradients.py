"""Every gradient, as torch's autograd runs it, against torch's finite differences."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import opreg.torch
from opreg import ops

DIFFERENTIABLE = [name for name in ops.__all__ if callable(getattr(ops, name).op.gradient)]


def is_smooth_at(x):
    return x.size and np.isfinite(x).all() and np.unique(x).size == x.size


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_under_torch(name, rng):
    function, checked = opreg.torch.wrap(name), 0
    for sample in getattr(ops, name).op.samples(rng, np.dtype("float64")):
        arrays = [x for x in sample.inputs if isinstance(x, np.ndarray) and x.dtype == np.float64]
        if not all(map(is_smooth_at, arrays)):
            continue
        if sample.attrs.get("reduction") in ("mul", "max", "min"):
            continue
        inputs = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in sample.inputs]
        for x in inputs:
            if getattr(x, "dtype", None) == torch.float64:
                x.requires_grad_()

        def finite_part(*inputs, attrs=sample.attrs):
            results = function(*inputs, **attrs, backend="reference")
            results = results if isinstance(results, tuple) else (results,)
            return tuple(x.nan_to_num(0, 0, 0) for x in results if x.is_floating_point())

        checked += torch.autograd.gradcheck(finite_part, inputs, fast_mode=True)
    assert checked


def test_the_manual_lists_every_op_and_marks_those_with_a_gradient():
    manual = (Path(__file__).parents[2] / "docs/ops.md").read_text()
    table = manual.partition("| Family |")[2].partition("\n\n")[0]
    listed = {name: bool(bold) for bold, name in re.findall(r"(\*\*)?`(\w+)`", table)}
    names = [name for name in ops.__all__ if not name.endswith("_grad")]
    assert listed == {name: bool(getattr(ops, name).op.gradient) for name in names}
