"""A device that declares its dtypes gets every tensor in one of them."""

import numpy as np
import pytest
from toy_device import ToyDevice

import opreg
from opreg.dtypes import ALL, stand_in
from opreg.testing import check_kernel


class HalfDevice(ToyDevice):
    dtypes = ("float16", "int32")

    def empty(self, shape, dtype):
        assert dtype.name in self.dtypes
        return super().empty(shape, dtype)

    def copy_in(self, host):
        assert host.dtype.name in self.dtypes
        return super().copy_in(host)


@pytest.fixture
def chip(registry):
    device = HalfDevice("half")

    class Half(opreg.Backend):
        fallback = ("cpu",)

        def device(self, options, index=None):
            return device

    registry.register_backend(Half, "half")
    for op in ("add", "tanh", "greater"):

        @registry.register_kernel(op, "half", dtypes=["float16"], capturable=True)
        def ufunc(ctx, *inputs, function=getattr(np, op)):  # noqa: B008
            device.queue(function, *inputs, out := ctx.output())
            return out

    return device


@pytest.mark.parametrize(
    ("dtype", "offered", "held"),
    [
        ("float32", "float16 int8", "float16"),
        ("float16", "bfloat16 float32 float64", "float32"),
        ("int64", "uint32 int32 int8", "int32"),
        ("uint8", "int8 int16 int32", "int16"),
        ("bool", "float16 int16", "int16"),
        ("bool", "bfloat16", "bfloat16"),
        ("int8", "float32", "None"),
    ],
)
def test_the_stand_in(dtype, offered, held):
    assert str(stand_in(np.dtype(dtype), tuple(offered.split()))) == held


@pytest.mark.parametrize("dtype", [name for name in ALL if "complex" not in name])
def test_a_tensor_keeps_its_dtype_and_values(registry, chip, dtype):
    values = np.arange(24).reshape(1, 2, 3, 4).astype(dtype)
    there = registry.tensor(values, "half").to(layout="nChw8c")
    assert there.dtype == there.numpy().dtype == dtype
    assert np.array_equal(there.numpy(), values)
    for other in ("bool", "float32", "int64"):
        assert np.array_equal(np.from_dlpack(found := there.to(dtype=other)), values.astype(other))
        assert np.from_dlpack(found).dtype == other


def test_values_that_do_not_fit(registry, chip):
    found = registry.tensor(np.float32([1e9, -3e38, np.inf, np.nan]), "half").numpy()
    np.testing.assert_array_equal(found, [65504, -65504, np.inf, np.nan])
    with pytest.raises(opreg.InvalidArgumentError, match=f"as int32, and got {2**31}"):
        registry.tensor(np.int64([0, 2**31]), "half")
    with pytest.raises(opreg.InvalidTypeError, match="no dtype to hold complex64"):
        registry.tensor(np.complex64([1]), "half")
    with registry.options(fallback="allow"):
        cast = registry.dispatch("cast", np.float32([2]), "complex64", backend="half")
    assert (cast.device, cast.numpy()) == ("cpu", 2)


def test_a_model_is_converted_only_at_the_edge(registry, chip, rng):
    bias = opreg.constant(rng.standard_normal(5, np.float32))

    def model(x):
        y = registry.dispatch("tanh", registry.dispatch("add", x, bias))
        return registry.dispatch("add", y, 1.5), registry.dispatch("greater", y, 0)

    replayed, x = registry.capture(model), rng.standard_normal((3, 5), np.float32)
    with registry.use("half"):
        for _ in range(4):
            sums, signs = replayed(x := x + 0.25)
            want = np.tanh(x.astype("e") + bias.numpy().astype("e"))
            assert (sums.dtype, signs.dtype, sums.device) == (np.float32, bool, "half")
            assert np.array_equal(sums.numpy(), want + np.float16(1.5))
            assert np.array_equal(signs.numpy(), want > 0)
        assert chip.counts["graphs"]
        with opreg.trace() as trace:
            out = registry.dispatch("tanh", registry.dispatch("tanh", x), out=np.empty_like(x))
    assert np.array_equal(out, np.tanh(np.tanh(x.astype("e"))))
    changes = ["float32 -> float16", "cpu -> half", "half -> cpu", "float16 -> float32"]
    assert [transform.change for transform in trace.transforms[:4]] == changes


def test_the_tools_know_what_the_device_holds(registry, chip, rng):
    def model(x):
        return registry.dispatch("exp", registry.dispatch("tanh", x))

    x = rng.standard_normal(50, np.float32)
    (missing,) = registry.coverage(model, x, backend="half").missing
    assert "dtypes=['float16']" in missing.stub
    assert check_kernel(
        "tanh", "half", registry=registry, samples=registry.record(model, x)["tanh"]
    )

    @registry.register_kernel("exp", "half")
    def wrong(ctx, x):
        return chip.copy_in(np.exp(x.memory) + np.float16(0.1))

    compared = registry.compare(model, x, backends=("cpu", "half")).calls
    assert [call.verdict for call in compared] == ["lower precision", "fault"]
    there = registry.tensor(x, "half")
    assert not registry.bench("tanh", there, backend="half")[0].problem


def test_decompositions_see_the_dtypes_of_tensors_and_not_of_arrays(registry, chip, rng):
    for op in registry.kernels(backend="reference"):
        if not registry.dispatcher.op(op.op).decompose and not registry.kernels(op.op, "half"):

            @registry.register_kernel(op.op, "half")
            def stand_in_kernel(ctx, *inputs, op=op.op, **attrs):
                arrays = [x and x.memory for x in inputs]
                result = registry.dispatch(op, *arrays, backend="reference", **attrs).numpy()
                return chip.copy_in(result.astype(ctx.outputs[0].dtype))

    x, weight = rng.standard_normal((1, 2, 4, 4), np.float32), np.eye(4, dtype=np.float32)

    def model(x):
        y = registry.dispatch("linear", registry.dispatch("layer_norm", x), weight, weight[0])
        return registry.dispatch("attention", y, y, y, weight)

    assert registry.coverage(model, x, backend="half").is_complete
    compared = registry.compare(model, x, backends=("reference", "half"))
    assert [call.verdict for call in compared.calls] == ["lower precision"] * 3


def test_saturation_is_no_fault_but_overflow_is(registry, chip):
    def verdict(x, y):
        def model():
            return registry.dispatch("add", np.float32([x, 1]), np.float32([y, 1]))

        with np.errstate(over="ignore"):
            return registry.compare(model, backends=("cpu", "half")).calls[0].verdict

    assert verdict(-3e38, 0) == "lower precision"  # as in an attention mask
    assert verdict(6e4, 6e4) == "fault"


def test_a_kernel_for_a_dtype_that_the_device_lacks(registry, chip):
    registry.register_kernel("relu", "half", dtypes=["float32"], name="wide")(lambda ctx, x: x)
    with pytest.raises(AssertionError, match="takes float32, and half holds no array in that"):
        check_kernel("relu", "half", registry=registry)


def test_a_fallback_says_why_a_part_declined(registry, chip):
    @registry.register_kernel(
        "matmul", "half", supports=lambda *_, **__: "is picky", params={"tile": (1, 2)}
    )
    def tiled(ctx, x, y, **attrs): ...

    x = np.ones((2, 2), np.float32)
    assert registry.explain("matmul", x, x, backend="half").fallback.reason == "tiled is picky"
    reason = registry.explain("linear", x, x, backend="half").fallback.reason
    assert reason.endswith("needs matmul on half, where tiled is picky")
