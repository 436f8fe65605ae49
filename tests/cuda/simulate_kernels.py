"""Tests that `test_without_gpu` runs in a process of their own, under NUMBA_ENABLE_CUDASIM=1."""

import re
import runpy
import sys

import numpy as np
import pytest
from numba import cuda

import opreg
from opreg import ops
from opreg.backends.cuda import bands, copying, elementwise, formulas, group_slabs
from opreg.ops.sampling import values
from tests.cuda.cases import (
    DECOMPOSED,
    ELEMENTWISE,
    FAMILIES,
    ON_THE_HOST,
    Case,
    cases,
    check_extremes,
    check_layouts,
    lying,
)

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
    dtype = np.dtype(
        next(x for x in ("float32", "int32", "int8") if x in getattr(ops, op).op.dtypes)
    )
    samples = getattr(ops, op).op.samples(rng, dtype)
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


@pytest.mark.parametrize("op", ELEMENTWISE, ids=lambda op: op.name)
def test_extreme_values_match_the_reference(op):
    for dtype in {"float32", "int8"}.intersection(op.dtypes):
        check_extremes(op, dtype)


def test_what_vectors_leave_over_is_computed_too(monkeypatch, rng):
    monkeypatch.setattr(elementwise, "FEWEST_IN_TWO_LAUNCHES", 1)
    Case("subtract", (values(rng, "float16", 3, 7), values(rng, "float16", 7))).check()


def test_a_thread_may_move_several_words(monkeypatch, rng):
    monkeypatch.setattr(copying, "BUSY_THREADS", 1)
    x = values(rng, "float16", 3, 7)
    Case("concat", ([x, x[:, :2]],), {"axis": 1}).check()
    Case("slice", (x,), {"starts": (0, 6), "stops": (3, 1), "steps": (1, -1)}).check()


@pytest.mark.parametrize(
    ("x", "filter", "paddings", "processors"),
    [
        ((3, 16, 3, 50), (16, 2, 2, 3), (1, 0, 1, 1), 2),
        ((5, 8, 3, 14), (8, 1, 5, 2), (2, 2, 1, 0), 1),
        ((3, 8, 2, 30), (8, 1, 6, 3), (4, 3, 1, 1), 2),
    ],
)
def test_a_strip_may_begin_within_a_band_or_at_its_top(
    x, filter, paddings, processors, monkeypatch, rng
):
    monkeypatch.setattr(bands, "PROCESSORS", processors)
    inputs = (values(rng, "float16", *shape) for shape in (x, filter, filter[:1]))
    attrs = {"paddings": paddings, "groups": x[1] // filter[1]}
    Case("fused_conv2d", (*inputs,), attrs, "banded").check()


def test_a_cluster_holds_a_slab_in_unequal_parts(monkeypatch, rng):
    monkeypatch.setattr(group_slabs, "QUICK_BYTES", 200)
    x = lying(values(rng, "float32", 2, 12, 7, 5) + 30, 0, 2, 3, 1)
    Case("group_norm", (x, *values(rng, "float32", 2, 12)), {"groups": 6}, "slabs").check()


def test_no_name_of_a_users_reaches_the_code(monkeypatch):
    registry, texts, defined = opreg.Registry(), [], formulas.defined
    monkeypatch.setattr(formulas, "defined", lambda *text: texts.append(text) or defined(*text))

    @registry.define_elementwise
    def unheard_of(x, *, telltale=2.0):
        return x * telltale

    for factor in (3.0, 4.0):
        assert unheard_of([1.0], telltale=factor, backend="cuda").numpy() == factor
    (text,) = map(str, set(texts))
    assert "unheard_of" not in text and "telltale" not in text


def test_every_op_has_a_kernel():
    assert set(OPS) == set(ops.__all__) - ON_THE_HOST - DECOMPOSED


@pytest.mark.parametrize(("dtype", "shape"), [("float16", (2, 17, 2, 4)), ("int8", (1, 3, 3, 1))])
def test_layouts(dtype, shape):
    check_layouts(dtype, shape)


@pytest.mark.parametrize("op", ["top_pool_grad", "right_pool_grad"])
@pytest.mark.parametrize("index", [-1, 4, 2**31 - 1])
def test_an_index_out_of_range_is_dropped(op, index):
    x = np.ones((1, 1, 4, 4), np.float32)
    grad = opreg.dispatch(op, x, np.full(x.shape, index, np.int32), x, backend="cuda")
    assert not grad.numpy().any()


@pytest.mark.parametrize("index", [-5, 5, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    x, bad = np.ones((1, 1, 4, 4), np.float32), np.array([[[[index]]]])
    for case in (
        Case("gather", (x, bad), {"axis": 2}),
        Case("embedding", (bad, x[0, 0])),
        Case("scatter_elements", (x, bad, x[..., :1, :1]), {"axis": 3}),
        Case("update_slice", (x, x, bad.reshape(())), {"axis": 3}),
        Case("attention", (x, x, x, None, bad.ravel())),
    ):
        with pytest.raises(opreg.InvalidArgumentError) as expected:
            case.run("reference")
        with pytest.raises(opreg.InvalidArgumentError, match=re.escape(str(expected.value))):
            case.run()


def test_the_libraries_decline_with_a_reason():
    x = np.ones((2, 2), np.float32)
    rejected = opreg.explain("matmul", x, x, backend="cuda").rejected
    assert {each.kernel.name: each.reason for each in rejected}["cublas"] == "cannot be simulated"


@pytest.mark.parametrize(
    ("x", "filter", "stride", "kernel"),
    [
        ((8, 3, 224, 224), (64, 3, 7, 7), 2, "first_layer"),
        ((8, 4, 64, 64), (32, 4, 3, 3), 1, "first_layer"),
        ((8, 3, 224, 224), (96, 3, 4, 4), 4, "light"),
        ((64, 96, 56, 56), (96, 1, 7, 7), 1, "heavy"),
        ((64, 96, 56, 56), (96, 1, 7, 7), 2, "heavy"),
        ((64, 96, 112, 112), (96, 1, 3, 3), 2, "grouped"),
        ((64, 96, 28, 28), (96, 8, 3, 3), 1, "heavy"),
        ((1, 96, 56, 56), (96, 1, 7, 7), 1, "grouped"),
    ],
)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_thin_layer_gets_the_kernel_that_is_meant_for_it(x, filter, stride, kernel, layout):
    image = opreg.tensor(np.zeros(x, "e"), layout=layout)
    attrs = {"strides": stride, "groups": x[1] // filter[1], "backend": "cuda"}
    weights = opreg.constant(np.zeros(filter, "e"))
    assert opreg.explain("conv2d", image, weights, **attrs).kernel.name == kernel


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
