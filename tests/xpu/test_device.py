import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.backends import xpu

X = np.linspace(-1, 1, 256, dtype=np.float32).reshape(1, 4, 8, 8)  # 1,024 bytes
FILTER, ONE = np.ones((4, 4, 1, 1), np.int16), np.ones(1, np.float32)  # 32 and 4


@pytest.fixture(autouse=True, scope="module")
def no_garbage():
    gc.collect()


@pytest.fixture(autouse=True)
def base():
    """What other tests' constants hold. Each test here must leave just that."""
    xpu.reset_statistics()
    held = xpu.statistics().bytes_in_use
    yield held
    assert (xpu.statistics().bytes_in_use, xpu.statistics().l3_bytes_in_use) == (held, 0)


def limits(**options):
    return opreg.options(backends={"xpu": {"options": options}})


def test_memory_is_held_until_the_last_reference_goes(base):
    first, second = opreg.tensor(X, device="xpu"), opreg.tensor(X, device="xpu")
    del first
    now = xpu.statistics()
    assert (now.bytes_in_use - base, now.peak_bytes - base) == (1024, 2048)
    xpu.reset_statistics()
    assert xpu.statistics() == xpu.Statistics(bytes_in_use=base + 1024, peak_bytes=base + 1024)
    assert now.peak_bytes - base == 2048
    assert second.device == "xpu"


@pytest.mark.parametrize(
    "read", [opreg.Tensor.numpy, np.asarray, np.from_dlpack, lambda t: t.to("cpu").numpy()]
)
def test_every_read_is_a_counted_copy(read):
    source = X.copy()
    tensor = opreg.tensor(source, device="xpu")
    source[...] = 0
    first = read(tensor)
    np.testing.assert_array_equal(first, X)
    assert not np.shares_memory(first, read(tensor))
    assert (xpu.statistics().bytes_copied_in, xpu.statistics().bytes_copied_out) == (1024, 2048)


def test_the_host_cannot_read_a_device_array():
    array = opreg.tensor(X, device="xpu").device.copy_in(X)
    for read in (np.asarray, memoryview, list):
        with pytest.raises(TypeError):
            read(array)


def test_results_stay_on_the_device():
    x = opreg.tensor(X, device="xpu", layout="nChw8c")
    y = ops.reshape(ops.pool2d(ops.relu(x) + x, 2, 2), -1).to(dtype="float16")
    assert (xpu.statistics().bytes_copied_in, xpu.statistics().bytes_copied_out) == (1024, 0)
    assert pickle.loads(pickle.dumps(y)).device == "xpu"


def test_a_constant_is_copied_and_quantised_once(base):
    w = opreg.constant(FILTER, dtype="float32")
    for _ in range(3):
        ops.conv2d(X, w, backend="xpu")
    assert xpu.statistics().bytes_copied_in == 3 * 1024 + 64
    assert xpu.statistics().bytes_in_use == base + 64 + 32


def test_the_capacity_in_force_binds_new_tensors(base):
    with limits(memory_bytes=base + 2047):
        held = opreg.tensor(X, device="xpu")
        with pytest.raises(opreg.OutOfMemoryError, match=r"1,024 bytes.*memory_bytes"):
            opreg.tensor(X, device="xpu")
    assert (held + opreg.tensor(X, device="xpu")).device == "xpu"
    with limits(memory_bytes=base + 2047), pytest.raises(MemoryError):
        ops.relu(held)


def test_the_capacity_comes_from_a_file(tmp_path):
    path, registry = tmp_path / "small.yaml", opreg.Registry()
    registry.dispatch("relu", X, backend="xpu")
    path.write_text("version: 1\nbackends: {xpu: {options: {memory_bytes: 1000}}}")
    registry.load_config(path)
    with pytest.raises(opreg.OutOfMemoryError, match="of 1,000"):
        registry.dispatch("relu", X, backend="xpu")


@pytest.mark.parametrize("room", [0, 1024, 1060, 2084, 2108, 2619])
def test_running_out_at_any_step_leaks_nothing(room, base):
    with limits(memory_bytes=base + room, l3_bytes=0), pytest.raises(opreg.OutOfMemoryError):
        ops.conv2d_xpu(X, None, FILTER, ONE, backend="xpu")
    assert xpu.statistics().bytes_in_use == base
    with limits(memory_bytes=base + 2620, l3_bytes=0):
        ops.conv2d_xpu(X, None, FILTER, ONE, backend="xpu")
    assert xpu.statistics().peak_bytes == base + 2620


@pytest.mark.parametrize(
    ("l3_bytes", "in_l3", "spills", "spilled"),
    [(1536, 1536, 0, 0), (1535, 512, 1, 1024), (511, 0, 2, 1536)],
)
def test_scratch_spills_and_is_freed(l3_bytes, in_l3, spills, spilled, base):
    """The scratch is x in int16, and the branch, which is not of the output's type."""
    call = {"branch": X, "out_dtype": "float16"}
    with limits(l3_bytes=l3_bytes):
        out, out_max = ops.conv2d_xpu(X, None, FILTER, ONE, **call, backend="xpu")
    now = xpu.statistics()
    assert (now.l3_peak_bytes, now.spills, now.spilled_bytes) == (in_l3, spills, spilled)
    assert (now.l3_bytes_in_use, now.bytes_in_use - base) == (0, 2 * out.size + 4 * out_max.size)
    want, _ = ops.conv2d_xpu(X, None, FILTER, ONE, **call, backend="reference")
    np.testing.assert_array_equal(out.numpy(), want.numpy())


def test_scratch_is_freed_while_an_error_is_still_held():
    with pytest.raises(ValueError) as raised:
        ops.conv2d_xpu(X * np.nan, None, FILTER, ONE, backend="xpu")
    assert (xpu.statistics().l3_peak_bytes, xpu.statistics().l3_bytes_in_use) == (512, 0)
    del raised


def test_threads_share_the_books():
    def convolve(_):
        return ops.conv2d_xpu(X, None, FILTER, ONE, backend="xpu")[0].numpy().tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(convolve, range(100)))) == 1
    assert xpu.statistics().bytes_copied_in == 100 * 1060
    assert xpu.statistics().bytes_copied_out == 100 * 1024


def test_a_users_kernel_neither_aliases_its_input_nor_returns_host_memory(base):
    registry = opreg.Registry()
    registry.register_kernel("relu", "xpu", name="same")(lambda ctx, x: x.reshape(x.shape))
    registry.register_kernel("relu", "xpu", name="host")(lambda ctx, x: ctx.device.copy_out(x))
    x = opreg.tensor(X, device="xpu")
    y = registry.dispatch("relu", x, backend="xpu", kernel="same")
    assert xpu.statistics().bytes_in_use == base + 4 * (x.size + y.size)
    with pytest.raises(opreg.KernelResultError, match="device memory"):
        registry.dispatch("relu", x, backend="xpu", kernel="host")


def test_there_is_one_device():
    assert opreg.tensor(X, device="xpu:0").device == "xpu"
    with pytest.raises(opreg.InvalidArgumentError, match="xpu:1"):
        opreg.tensor(X, device="xpu:1")
