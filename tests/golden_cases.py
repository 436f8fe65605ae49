"""Running the cases that were recorded from Paddle."""

import json
from pathlib import Path

import numpy as np
import pytest

import opreg

FOLDER = Path(__file__).with_name("golden")
CASES = json.loads((FOLDER / "cases.json").read_text())

each_golden_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])


def arrays(case, role):
    with np.load(FOLDER / f"{case['op']}.npz") as stored:
        return [stored[f"{case['case']}/{name}"] for name in case[role]]


def check_golden(case, backend):
    result = opreg.dispatch(case["op"], *arrays(case, "inputs"), **case["attrs"], backend=backend)
    results = result if isinstance(result, tuple) else [result]
    for got, want in zip(results, arrays(case, "outputs"), strict=True):
        np.testing.assert_allclose(got.numpy(), want, case["rtol"], case["atol"], strict=True)
