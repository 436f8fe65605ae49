"""Tests that `test_without_gpu` runs in a process of their own, under NUMBA_ENABLE_CUDASIM=1."""

import runpy
import sys

import numpy as np
import pytest
from numba import cuda

import opreg
from opreg import ops
from tests.cuda.cases import FAMILIES, Case, cases, check_layouts

sys.setswitchinterval(1e-5)  # the simulator polls its threads at every barrier

OPS = sorted({kernel.op for kernel in opreg.kernels(backend="cuda")})
SAMPLES_PER_OP, MOST_ELEMENTS = 6, 500


@pytest.mark.parametrize("family", FAMILIES)
def test_vector_paths_match_the_reference(family):
    for case in cases(family):
        case.check()


@pytest.mark.parametrize("op", OPS)
def test_small_samples_match_the_reference(op):
    rng = np.random.default_rng(0)
    samples = getattr(ops, op).op.samples(rng, np.dtype(np.float32))
    calls = [Case(op, sample.inputs, sample.attrs) for sample in samples]
    small = [
        call
        for call in calls
        if sum(
            np.size(x) for x in (*call.run("reference"), *getattr(ops, op).op.flatten(call.inputs))
        )
        <= MOST_ELEMENTS
    ]
    assert small
    for at in rng.permutation(len(small))[:SAMPLES_PER_OP]:
        small[at].check()


def test_every_op_has_a_kernel():
    assert set(OPS) == set(ops.__all__) - {"conv2d_xpu"}


@pytest.mark.parametrize(("dtype", "shape"), [("float16", (2, 17, 2, 4)), ("int8", (1, 3, 3, 1))])
def test_layouts(dtype, shape):
    check_layouts(dtype, shape)


@pytest.mark.parametrize("op", ["top_pool_grad", "right_pool_grad"])
@pytest.mark.parametrize("index", [-1, 4, 2**31 - 1])
def test_an_index_out_of_range_is_dropped(op, index):
    x = np.ones((1, 1, 4, 4), np.float32)
    grad = opreg.dispatch(op, x, np.full(x.shape, index, np.int32), x, backend="cuda")
    assert not grad.numpy().any()


def test_the_libraries_decline_with_a_reason():
    x = np.ones((2, 2), np.float32)
    (rejection,) = opreg.explain("matmul", x, x, backend="cuda").rejected
    assert (rejection.kernel.name, rejection.reason) == ("cublas", "cannot be simulated")


def test_numbas_own_launch_takes_a_constant():
    registry = opreg.Registry()
    first = registry.define_op(lambda x: x[:1])

    @cuda.jit
    def copy_first(x, out):
        out[0] = x[0]

    @registry.register_kernel(first, "cuda")
    def by_numba(ctx, x):
        copy_first[1, 1, ctx.stream](x, out := ctx.empty(1, x.dtype))
        return out

    for device in ("cpu", "cuda"):
        assert first(opreg.constant([3.0, 4.0], device), backend="cuda").numpy().tolist() == [3]


def test_the_example_runs(capsys):
    runpy.run_path("examples/cuda_kernel.py", run_name="__main__")
    assert "agrees with the reference" in capsys.readouterr().out
