"""Defining ops, registering kernels and backends, and what kernels are handed."""

import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import opreg
from opreg import Arg, Spec, ops

ONES = np.ones(3, "f")


@pytest.fixture
def axpy(registry):
    @registry.define_op
    def axpy(x, y, *, alpha=1.0):
        """Scale and add."""
        return alpha * x + y

    return axpy


def test_an_op_is_its_own_reference_until_a_kernel_is_registered(registry, axpy):
    assert axpy(ONES, ONES, alpha=2).numpy().tolist() == [3, 3, 3]
    assert axpy.__doc__ == "Scale and add."
    assert (
        str(inspect.signature(axpy)) == "(x, y, *, alpha=1.0, backend=None, kernel=None, out=None)"
    )

    @registry.register_kernel("axpy", backend="cpu", dtypes=["float32"], priority=10)
    def axpy_fast(ctx, x, y, *, alpha):
        out = ctx.empty(x.shape, x.dtype)
        out[:] = alpha * x + y
        return out

    with opreg.trace() as trace:
        axpy(ONES, ONES), axpy(ONES.astype("d"), 1)
    assert [call.kernel for call in trace.calls] == ["axpy_fast", "reference"]


def test_several_outputs_data_dependent_sizes_and_the_callers_type(registry):
    def specs(x, threshold):
        return Spec((None,), x.dtype), Spec((), np.int64)

    @registry.define_op("lib::above", inputs=["x"], infer=specs, returns="like_input")
    def above(x, threshold=0):
        return x[x > threshold], (x > threshold).sum()

    kept, count = above(torch.tensor([1.0, 5, 7]), 2)
    assert torch.equal(kept, torch.tensor([5.0, 7]))
    assert count == 2
    assert type(registry.dispatch("lib::above", ONES)[0]) is np.ndarray
    assert above(opreg.tensor(ONES), 9)[0].shape == (0,)


def test_a_preparing_kernel_sees_specs_once_per_plan(registry):
    prepared = []

    @registry.register_kernel(
        "conv2d", "cpu", "nChw16c", ["float32"], priority=9, prepares=True,
        args={"filter": Arg(layout="PLAIN")},
    )  # fmt: skip
    def shapes(ctx, input, filter, *, strides, **attrs):
        prepared.append((input.shape, input.layout, filter.layout, strides, attrs["paddings"]))

        def run(ctx, input, filter):
            assert (input.shape[1:], filter.shape) == ((1, 4, 4, 16), (17, 3, 1, 1))
            out = ctx.output()
            out[:] = 1
            return out

        return run

    for batch in (1, 1, 2, 1):
        x, filter = np.ones((batch, 3, 4, 4), "f"), np.ones((17, 3, 1, 1), "f")
        out = registry.dispatch("conv2d", x, filter, [2, 1], 1, backend="cpu")
        registry.dispatch("relu", ONES, backend="xpu")  # loading a backend keeps the plans
        assert (out.shape, out._array.sum()) == ((batch, 17, 3, 6), out.size)
    assert prepared == [((n, 3, 4, 4), "nChw16c", "NCHW", (2, 1), (1, 1, 1, 1)) for n in (1, 2)]


def test_args_as_a_function_and_outputs_cast_back(registry):
    def widen(name, spec, attrs, key):
        assert (key.op, key.dtype) == ("tanh", np.float16)
        return Arg(dtype="float64")

    @registry.register_kernel("tanh", "cpu", dtypes=["float16"], priority=9, args=widen)
    def precise(ctx, x):
        assert x.dtype == np.float64
        return np.tanh(x, out=ctx.output())

    assert registry.dispatch("tanh", np.float16([1])).numpy() == np.tanh(np.float16(1))


def test_elementwise_kernels_keep_the_layout_of_an_op_without_a_shape_rule(registry, axpy):
    registry.register_kernel("axpy", "cpu", "ELEMENTWISE")(lambda ctx, x, y, alpha: x + y + 1)
    image = np.ones((1, 3, 2, 2), "f")
    out = axpy(image, opreg.tensor(image, layout="nChw8c"))
    assert (out.layout, out.shape, out._array.sum()) == ("nChw8c", image.shape, 3 * image.size)
    assert "differ" in registry.explain("axpy", image, 1.0).rejected[0].reason


def test_attributes_that_compare_equal_get_plans_of_their_own(registry):
    describe = registry.define_op("describe")(lambda x, *, value: np.array(len(repr(value))))
    for value in (1, 1.0, True, 0.0, -0.0, (1,), (True,), "1", None, np.float32(1), {"a": 1}):
        assert int(describe(ONES, value=value)) == len(repr(value))
    mutable = [1]
    describe(ONES, value=mutable)
    mutable.append(2)
    assert int(describe(ONES, value=[1])) == len("[1]")
    with pytest.raises(TypeError, match="attribute cannot be a key"):
        describe(ONES, value={1})


@pytest.mark.parametrize("result", [None, np.ones(4, "f"), np.ones(3), (ONES, ONES)])
def test_a_wrong_result_names_the_kernel(registry, result):
    registry.register_kernel("relu", "cpu", name="sloppy", priority=9)(lambda ctx, x: result)
    with pytest.raises(opreg.KernelResultError, match=r"sloppy.*expected float32\[3\]"):
        registry.dispatch("relu", ONES)


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[::-1], lambda x: x.view()])
def test_outputs_never_alias_inputs(registry, alias):
    registry.register_kernel("relu", "cpu", priority=9)(lambda ctx, x: alias(x))
    big = ops.add(np.ones(10**5, "f"), np.ones(10**5, "f"))
    for x in (ONES, big):
        assert not np.shares_memory(registry.dispatch("relu", x).numpy(), np.asarray(x))


def test_registering_again_replaces_and_a_namesake_is_refused(registry):
    for value, dtype in ((1, "float32"), (2, "float32"), (3, "float64")):
        cell = f"@register(dtypes=[{dtype!r}])\ndef cell(ctx, x): return x * {value}"
        register = partial(registry.register_kernel, "relu", "cpu", priority=9)
        exec(compile(cell, "notebook", "exec"), {"register": register})
        assert float(registry.dispatch("relu", np.ones(1, dtype))) == value
    assert [kernel.name for kernel in registry.kernels("relu")].count("cell") == 1
    with pytest.raises(opreg.RegistrationError, match=r"notebook:1 .*test_registration.py:\d+"):

        @registry.register_kernel("relu", "cpu", name="cell")
        def other(ctx, x): ...


def test_namesakes_with_other_keys_add_up(registry):
    @registry.register_kernel("relu", "cpu", dtypes=["float32"])
    def _(ctx, x): ...
    @registry.register_kernel("relu", "cpu", dtypes=["float64"])
    def _(ctx, x): ...

    assert [kernel.name for kernel in registry.kernels("relu")].count("_") == 2


def test_neither_twin_outputs_nor_an_idle_decomposition_alias(registry):
    first, second = registry.define_op("twins")(lambda x: (y := x + 1, y))(ONES)
    assert not np.shares_memory(first.numpy(), second.numpy())
    same = registry.define_op("same", decompose=lambda call, x: x)(lambda x: x)
    assert not np.shares_memory(same(ONES).numpy(), ONES)


@pytest.mark.parametrize("loaded", [False, True])
def test_a_kernel_may_have_the_name_of_a_built_in(registry, loaded):
    if loaded:
        registry.kernels(backend="xpu")
    (name,) = {kernel.name for kernel in opreg.kernels("relu", "xpu")}
    key = {"layout": "ELEMENTWISE", "dtypes": ["float32"], "name": name}
    mine = registry.register_kernel("relu", "xpu", **key)(lambda ctx, x: x)
    assert registry.explain("relu", ONES, backend="xpu").kernel.function is mine
    assert registry.explain("relu", ONES.astype("e"), backend="xpu").kernel.backend == "xpu"


def test_threads_that_load_backends_at_once_lose_no_kernel():
    want, interval = sorted(map(repr, opreg.Registry().kernels())), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for registry in [opreg.Registry() for _ in range(3)]:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(partial(registry.kernels, None), ["onednn", "cpu", "xpu", "cpu"]))
            assert sorted(map(repr, registry.kernels())) == want
    finally:
        sys.setswitchinterval(interval)


def test_a_reference_cannot_write_to_the_callers_array(registry):
    with pytest.raises(ValueError, match="read-only"):
        registry.define_op("bump")(lambda x: np.add(x, 1, out=x))(ONES)


def test_a_misspelt_keyword():
    with pytest.raises(opreg.InvalidTypeError, match="did you mean 'axis'"):
        opreg.dispatch("softmax", ONES, axsi=0)


def test_the_closures_of_one_factory_add_up(registry):
    for dtype in ("float32", "float64"):
        registry.register_kernel("relu", "cpu", dtypes=[dtype], name="made")(lambda ctx, x: x)
    assert [kernel.name for kernel in registry.kernels("relu")].count("made") == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": "reul"}, "did you mean 'relu'"),
        ({"backend": "onedn"}, "did you mean 'onednn'"),
        ({"layout": "NWHC"}, "unknown layout"),
        ({"dtypes": ["flaot32"]}, "did you mean 'float32'"),
        ({"dtypes": []}, "at least one"),
        ({"op": "leaky_relu"}, r"\(ctx, x, \*, negative_slope\)"),
        ({"op": "add"}, r"\(ctx, x, y\)"),
        ({"supports": lambda x: None}, "supports of"),
        ({"args": {"y": Arg()}}, "unknown argument 'y'"),
    ],
)
def test_a_registration_is_checked_at_once(registry, change, message):
    with pytest.raises(opreg.OpregError, match=message):
        registry.register_kernel(**{"op": "relu", "backend": "cpu"} | change)(lambda ctx, x: x)


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("mine", lambda x, *, backend: x, "reserved"),
        ("mine", lambda x, out: x, "reserved"),
        ("mine", lambda *xs: xs, "a name of its own"),
        ("relu", lambda x: x, "activation.py"),
    ],
)
def test_a_definition_is_checked_at_once(registry, name, function, message):
    with pytest.raises(opreg.RegistrationError, match=message):
        registry.define_op(name)(function)


def test_registries_are_independent(registry, axpy):
    registry.register_kernel("relu", "cpu", name="mine", priority=9)(lambda ctx, x: -x)
    for other in (opreg, opreg.Registry()):
        with registry.use("reference"), registry.options(check_nan_inf=True):
            assert other.explain("relu", ONES).kernel.name not in ("mine", "reference")
            other.dispatch("relu", ONES * np.inf)
        with pytest.raises(opreg.UnknownNameError):
            other.dispatch("axpy", ONES, ONES)
    assert set(registry.kernels("conv2d")) == set(opreg.kernels("conv2d"))


def test_a_backend_name_is_taken_once(registry):
    class Mine(opreg.Backend):
        name = "CPU"

    with pytest.raises(opreg.RegistrationError, match="already"):
        registry.register_backend(Mine)
