"""What goes in, what comes out, and what constants promise."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch

import opreg
from opreg import ops
from opreg.devices import host_memory
from opreg.ops.sampling import values


def test_suitable_memory_is_shared_both_ways():
    array, tensor = np.ones((2, 3, 4, 5), "f"), torch.ones(2, 3, 4, 5)
    assert np.shares_memory(opreg.tensor(array).numpy(), array)
    assert torch.from_dlpack(opreg.tensor(tensor)).data_ptr() == tensor.data_ptr()
    last = tensor.contiguous(memory_format=torch.channels_last)
    assert opreg.tensor(last).layout == "NHWC"
    assert opreg.tensor(last)._array.ctypes.data == last.data_ptr()


def test_bfloat16_survives_a_round_trip_to_torch():
    original = torch.tensor([1.5, -3e38, 1e-30]).bfloat16()
    ours = opreg.tensor(original)
    assert ours.dtype == opreg.bfloat16
    assert torch.equal(torch.from_dlpack(ours), original)


def test_lazy_torch_views_are_resolved():
    z = torch.tensor([1 + 2j])
    assert opreg.tensor(z.conj()).numpy() == 1 - 2j
    assert opreg.tensor(z.conj().imag).numpy() == -2


def test_a_gradient_is_never_dropped_silently():
    parameter = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="requires grad"):
        ops.relu(parameter)
    with torch.no_grad():
        assert ops.relu(parameter).numpy().tolist() == [1, 1]
    assert opreg.constant(parameter).numpy().tolist() == [1, 1]


@pytest.mark.parametrize("bad", ["text", [[1], [1, 2]], object(), np.ma.array([1.0]), {"a": 1}])
def test_what_is_no_array_of_numbers_is_refused(bad):
    with pytest.raises(opreg.OpregError):
        ops.relu(bad)


def test_operators_and_python_scalars():
    t, a = opreg.tensor(np.float16([[1, 2]])), np.float16([[3], [4]])
    assert ((2 - t) * 3 / 2 + t).numpy().tolist() == [[2.5, 2]]
    assert (t + 1e-3).dtype == np.float16
    assert (t @ a).numpy().tolist() == [[11]]
    assert isinstance(a @ t, opreg.Tensor)
    assert (opreg.tensor(a, dtype="bfloat16") * 0.5).dtype == opreg.bfloat16
    assert ops.add(np.int32([1]), 0.5).numpy().tolist() == [1.5]
    assert ops.add(np.float32([1]), np.float64(1)).dtype == np.float64
    with pytest.raises(ValueError, match="does not fit in int32"):
        ops.add(np.int32([1]), 2**40)


@pytest.mark.parametrize("make", [opreg.tensor, opreg.constant])
@pytest.mark.parametrize("clone", [lambda t: pickle.loads(pickle.dumps(t)), copy.deepcopy])
def test_pickling(make, clone, rng):
    original = make(values(rng, "bfloat16", 1, 9, 2, 2), layout="nChw8c")
    twin = clone(original)
    assert twin.spec == original.spec
    assert twin.numpy().tobytes() == original.numpy().tobytes()


def test_repr_and_array_protocol():
    blocked = opreg.tensor(np.ones((1, 2, 1, 2), "f"), layout="nChw8c")
    assert "shape=(1, 2, 1, 2), dtype=float32, device=cpu, layout=nChw8c" in repr(blocked)
    with pytest.raises(ValueError, match="needs a copy"):
        np.asarray(blocked, copy=False)
    assert not hasattr(blocked, "__cuda_array_interface__")


def test_every_read_shows_in_the_trace():
    t = opreg.tensor(np.ones(1))
    with opreg.trace() as trace:
        t.numpy(), np.asarray(t), np.from_dlpack(t), float(t), repr(t), pickle.dumps(t)
    assert len(trace.reads) == 6


@pytest.mark.parametrize("shape", [(3,), (1, 3, 1, 1), ()])
def test_nothing_can_write_to_a_constant(shape):
    source = np.ones(shape, "f")
    constant = opreg.constant(source, layout="NHWC" if len(shape) == 4 else None)
    source[...] = 0
    torch.from_dlpack(constant).zero_()
    torch.from_numpy(constant.numpy()).zero_()
    torch.from_dlpack(constant.to(layout="PLAIN")).zero_()
    np.asarray(constant)[...] = 0
    ops.reshape(constant, shape, backend="reference").numpy()[...] = 0
    assert (constant.numpy() == 1).all()


def test_derived_forms_are_cached_on_constants_alone_and_die_with_them(registry):
    made = []

    def double(array):
        made.append(weakref.ref(result := array * 2))
        return result

    @registry.register_kernel("add", "cpu", priority=9, args={"y": opreg.Arg("float64")})
    def twice_y(ctx, x, y):
        return (x + ctx.derived("y", lambda y: double(y))).astype(x.dtype)

    x, constant = np.ones(2, "f"), opreg.constant(np.ones(2, "f"))
    with opreg.trace() as trace:
        for _ in range(3):
            assert registry.dispatch("add", x, constant).numpy().tolist() == [3, 3]
    assert [step.kind for step in trace.transforms] == ["cast", "derive"]
    for value in (2, 3):
        x[:] = value
        assert registry.dispatch("add", x, x).numpy().tolist() == [3 * value] * 2
    del constant
    gc.collect()
    assert [reference() for reference in made] == [None] * 3


def test_comparisons_and_other_ufuncs_read_the_values():
    array = np.float32([1, 2])
    t = opreg.tensor(array.copy())
    assert (t == array).all() and (array == t).all() and (t > 1).tolist() == [False, True]
    array += t
    assert array.tolist() == np.abs(t + t).tolist() == [2, 4]


def test_a_derived_form_belongs_to_one_data_format_and_any_equal_recipe(registry, rng):
    @registry.register_kernel("pool2d", "cpu", priority=9)
    def doubled(ctx, x, **attrs):
        factor, shape = len(x) + 1.0, tuple(x.shape)
        return ctx.derived("x", lambda x: factor * x.reshape(shape)).copy()

    constant = opreg.constant(values(rng, "f", 1, 3, 3, 3))
    with opreg.trace() as trace:
        for data_format in ("NCHW", "NHWC") * 2:
            out = registry.dispatch("pool2d", constant, 1, data_format=data_format)
            np.testing.assert_array_equal(out, 2 * constant.numpy())
    assert [step.kind for step in trace.transforms].count("derive") == 2


def test_a_constants_forms_are_bounded(registry):
    @registry.register_kernel("leaky_relu", "cpu", priority=9)
    def scaled(ctx, x, *, negative_slope):
        return ctx.derived("x", lambda x: x * negative_slope).copy()

    constant = opreg.constant(np.ones(1))
    for slope in range(50):
        assert float(registry.dispatch("leaky_relu", constant, slope)) == slope
    assert len(constant._forms) <= 8


def test_host_memory_is_recycled_only_once_every_view_is_gone():
    shape, dtype = (50_001,), np.dtype("f")
    first = host_memory.empty(shape, dtype)
    address, view = first.ctypes.data, torch.from_numpy(first[5:].reshape(2, -1).T)
    assert address % 64 == 0
    del first
    second = host_memory.empty(shape, dtype)
    assert second.ctypes.data != address
    del view
    with host_memory.lasting():
        assert host_memory.empty(shape, dtype).ctypes.data != address
    assert host_memory.empty(shape, dtype).ctypes.data == address
