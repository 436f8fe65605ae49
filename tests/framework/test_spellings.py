"""Paddle's spellings work, or the error names ours."""

import enum

import numpy as np
import pytest

import opreg
from opreg import ops

X = np.ones((1, 1, 2, 2), np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "theirs", "ours"),
    [
        ("conv2d", 2, "stride", "strides"),
        ("conv2d", 2, "weight", "filter"),
        ("layer_norm", 1, "weight", "scale"),
        ("reduce_sum", 1, "keepdim", "keepdims"),
        ("reduce_sum", 1, "dim", "axes"),
        ("softmax", 1, "dim", "axis"),
        ("tile", 2, "repeat_times", "repeats"),
    ],
)
def test_an_argument(op, inputs, theirs, ours):
    for call in (getattr(ops, op), lambda *args, **named: opreg.dispatch(op, *args, **named)):
        with pytest.raises(opreg.InvalidTypeError, match=f"'{theirs}'; did you mean '{ours}'"):
            call(*[X] * inputs, **{theirs: 1})


@pytest.mark.parametrize(
    "pair",
    [
        "elementwise_add:add",
        "elementwise_mul:multiply",
        "elementwise_max:maximum",
        "matmul_v2:matmul",
        "transpose2:transpose",
        "sum:reduce_sum",
        "hardswish:hard_swish",
        "lookup_table_v2:embedding",
    ],
)
def test_an_op(pair):
    theirs, ours = pair.split(":")
    with pytest.raises(opreg.UnknownNameError, match=f"did you mean '{ours}'"):
        opreg.dispatch(theirs, X)


@pytest.mark.parametrize("dtype", ["FP16", "paddle.float16", enum.Enum("VarType", "FP16").FP16])
def test_a_dtype(dtype):
    assert ops.cast(X, dtype).dtype == opreg.tensor(X, dtype=dtype).dtype == np.float16
