"""Memory, streams, graphs and other libraries' arrays, on a real GPU."""

import contextvars
import gc
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from processes import run_python

import opreg
from opreg import ops
from opreg.backends import cuda as backend
from opreg.testing import assert_close

pytestmark = pytest.mark.usefixtures("device")

STALL = 200_000_000  # cycles: long enough for the host to run ahead of a stream
SIZE = 1 << 20


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "int64", "float16", "bfloat16", "float32", "complex128"]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4, 5)])
def test_torch_tensors_make_the_round_trip_without_a_copy(torch, dtype, shape):
    x = (4 * torch.randn(shape, device="cuda")).to(getattr(torch, dtype))
    tensor = opreg.tensor(x)
    back = torch.from_dlpack(tensor)
    assert (tensor.device, tensor.dtype.name) == ("cuda:0", dtype)
    assert back.dtype == x.dtype and torch.equal(back, x)
    assert back.data_ptr() == x.data_ptr() or not x.numel()


def test_strided_torch_tensors(torch):
    x = torch.randn(4, 6, 5, 8, device="cuda")
    last = x.contiguous(memory_format=torch.channels_last)
    assert opreg.tensor(last).layout == "NHWC"
    for view in (
        last,
        x.permute(3, 1, 0, 2),
        x[:, ::2],
        x.flatten()[1:],
        x[:1].expand(3, -1, -1, -1),
    ):
        assert torch.equal(torch.from_dlpack(ops.relu(view)), view.relu())


def test_cupy_arrays_by_both_protocols():
    cupy = pytest.importorskip("cupy")
    x = cupy.arange(-12, 12, dtype=cupy.float32).reshape(4, 6)
    for view in (x, x[::-1, ::-2]):
        by_interface = SimpleNamespace(
            __cuda_array_interface__=view.__cuda_array_interface__, shape=view.shape
        )
        for given in (view, by_interface):
            out = ops.relu(given)
            taken, shared = cupy.from_dlpack(out), cupy.asarray(out)
            assert taken.data.ptr == shared.data.ptr
            np.testing.assert_array_equal(taken.get(), np.maximum(view.get(), 0))
    np.testing.assert_array_equal(np.from_dlpack(ops.relu(x), device="cpu"), x.get().clip(0))


def test_an_input_that_a_side_stream_is_still_writing(torch):
    x = torch.zeros(SIZE, device="cuda")
    ops.relu(x).numpy()
    x.add_(1).fill_(0)  # loading a kernel would synchronise
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL)
        out = ops.relu(x.fill_(7))
    assert (out.numpy() == 7).all()


def test_a_cupy_side_stream_through_the_array_interface(torch):
    cupy = pytest.importorskip("cupy")
    x, stream = cupy.zeros(SIZE, cupy.float32), cupy.cuda.Stream(non_blocking=True)
    x.fill(1), ops.relu(x).numpy()
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        torch.cuda._sleep(STALL)
        x.fill(7)
        given = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__, shape=x.shape)
    assert (ops.relu(given).numpy() == 7).all()


def test_results_cross_streams_in_order(torch):
    x, side = opreg.tensor(np.full(SIZE, 3, np.float32), device="cuda"), torch.cuda.Stream()
    (x + x).numpy(), (x * x).numpy()
    with torch.cuda.stream(side), backend.use_stream(side):
        torch.cuda._sleep(STALL)
        doubled = x + x
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (torch.from_dlpack(doubled) == 6).all()
    with torch.cuda.stream(side), backend.use_stream(side):
        torch.cuda._sleep(STALL)
        squared = x * x
    del x
    opreg.tensor(np.zeros(SIZE, np.float32), device="cuda")  # where x was
    assert ((squared + squared).numpy() == 18).all()


def test_a_borrowed_input_outlives_the_kernel_that_reads_it(torch):
    ops.relu(torch.ones(SIZE, device="cuda")).numpy()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.full((SIZE,), 5.0, device="cuda")
    torch.cuda._sleep(STALL)
    with torch.cuda.stream(side):
        out = ops.relu(x)
        del x
        torch.zeros(SIZE, device="cuda")
    assert (out.numpy() == 5).all()


def test_an_exported_result_outlives_the_kernel_that_reads_it(torch):
    x = opreg.tensor(np.full(SIZE, 2, np.float32), device="cuda")
    (x + x).numpy(), (x - x).numpy(), torch.ones(SIZE, device="cuda").clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        taken = torch.from_dlpack(x + x)
        torch.cuda._sleep(STALL)
        copy = taken.clone()
        del taken
        x - x
        assert (copy == 4).all()


def test_running_out_of_memory_is_a_clear_error_and_the_next_call_works():
    x = opreg.tensor(np.ones((1, 1, 2, 2), np.float32), device="cuda")
    with pytest.raises(opreg.OutOfMemoryError, match=r"cuda:0 is out of memory: 1024.00 GiB"):
        ops.nearest_interp(x, 2**19)
    assert (ops.relu(x).numpy() == 1).all()


def test_memory_levels_off_over_many_sizes(device):
    for size in range(1, 1000):
        device.empty((100_000 * size,), np.dtype(np.uint8))
    assert device.current.stream.spare_bytes <= device.gpu.memory_bytes // 32


def test_threads(either_library):
    rng = np.random.default_rng(0)
    images = rng.standard_normal((4, 2, 8, 9, 9), np.float32)
    filter = opreg.constant(rng.standard_normal((8, 8, 3, 3), np.float32))

    def work(x, backend="cuda"):
        with (
            opreg.use(backend),
            opreg.options(backends={"cuda": {"options": {"cudnn": either_library}}}),
        ):
            for _ in range(20):
                out = ops.relu(ops.conv2d(x, filter))
            return ops.matmul(out, out, transpose_y=True).numpy()

    with ThreadPoolExecutor(4) as pool:
        for x, got in zip(images, pool.map(work, images), strict=True):
            assert_close(got, work(x, "reference"))


def test_beside_other_gpus_no_call_needs_or_leaves_a_current_context():
    run_python("""
        import numpy as np, opreg
        from cuda.bindings import driver
        from opreg.backends.cuda.runtime.driver import Gpu
        Gpu.is_alone = property(lambda gpu: False, lambda gpu, value: None)
        x = opreg.tensor(np.ones((1, 8, 8, 8), np.float32), device="cuda")
        step = opreg.capture(lambda x: opreg.dispatch("conv2d", x @ x, x) + 1)
        assert [step(x).numpy().item() for _ in range(3)] == [4097] * 3
        assert not int(driver.cuCtxGetCurrent()[1])
    """)


def test_capture_from_two_threads_leaves_earlier_results_alone(either_library):
    rng = np.random.default_rng(0)
    filter = opreg.constant(rng.standard_normal((8, 8, 3, 3)) / 8, dtype="float16")
    images = rng.standard_normal((8, 2, 8, 9, 9)).astype(np.float16)

    def model(x):
        for _ in range(3):
            x = ops.fused_conv2d(x, filter, None, x, paddings=1, activation="relu")
        return ops.pool2d(x, 2) * 0.5

    captured, context = opreg.capture(model), contextvars.copy_context()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: context.copy().run(captured, x), images))
    for x, got in zip(images, results, strict=True):
        np.testing.assert_array_equal(got, model(x))


def test_a_recorded_graph_replays_on_new_values(torch, device, either_library):
    x = torch.randn(2, 16, 12, 12, device="cuda", dtype=torch.float16)
    rng, given, results = np.random.default_rng(0), opreg.tensor(x), []
    filter = opreg.constant(rng.standard_normal((16, 16, 3, 3)) / 12, dtype="float16")
    weight, bias = opreg.constant(np.eye(12), dtype="float16"), opreg.constant(np.ones(12, "f4"))

    def model():
        y = given
        for _ in range(3):
            y = ops.fused_conv2d(y, filter, None, y, paddings=1, activation="relu")
        results[:] = [ops.linear(y, weight, bias)]

    model()
    replay = device.record(model)
    (out,) = results
    for stream in (0, torch.cuda.Stream(), 0):
        x.normal_(), torch.cuda.synchronize(), gc.collect()
        model()
        with backend.use_stream(stream):
            replay()
            np.testing.assert_array_equal(out, results[0])


def test_a_recording_that_reads_values_fails_cleanly(device):
    x = ops.relu(np.ones(3, np.float32))
    with pytest.raises(opreg.OpregError, match="being recorded"):
        device.record(lambda: ops.relu(x).numpy())
    assert (ops.relu(x).numpy() == 1).all()


def test_a_users_kernel_by_either_launch(torch):
    from numba import cuda

    @cuda.jit
    def scale_rows(x, factor, out):
        row, column = cuda.grid(2)
        if row < x.shape[0] and column < x.shape[1]:
            out[row, column] = x[row, column] * factor + x.size

    registry = opreg.Registry()
    op = registry.define_op(lambda x: 2.5 * x + x.size)

    @registry.register_kernel(op, "cuda")
    def quick(ctx, x):
        out = ctx.empty(x.shape, x.dtype)
        backend.launch(ctx, scale_rows, (2, 2), (4, 4), x, 2.5, out)
        return out

    @registry.register_kernel(op, "cuda")
    def by_numba(ctx, x):
        out = ctx.empty(x.shape, x.dtype)
        scale_rows[(2, 2), (4, 4), ctx.stream](x, 2.5, out)
        return out

    for kernel in ("quick", "by_numba"):
        for dtype, stream in ((np.float32, 0), (np.float64, torch.cuda.Stream())):
            x = np.arange(35, dtype=dtype).reshape(5, 7)
            with backend.use_stream(stream):
                assert_close(op(x, backend="cuda", kernel=kernel), 2.5 * x + 35)


def test_bad_launches_and_devices_are_refused(device):
    ctx = SimpleNamespace(device=device)
    with pytest.raises(opreg.InvalidTypeError, match="arrays on the GPU and numbers"):
        backend.launch(ctx, None, 1, 1, np.ones(3))
    with pytest.raises(opreg.InvalidTypeError, match=r"@cuda\.jit"):
        backend.launch(ctx, print, 1, 1)
    with pytest.raises(opreg.InvalidTypeError, match="a CUDA stream"), backend.use_stream("side"):
        pass
    with pytest.raises(opreg.InvalidArgumentError, match="cuda:99"):
        ops.relu([1.0], backend="cuda:99")


def test_the_example_runs(capsys):
    runpy.run_path("examples/cuda_kernel.py", run_name="__main__")
    assert "agrees with the reference" in capsys.readouterr().out


def test_the_disk_cache_spares_a_compile_and_survives_damage(tmp_path):
    script = """
import os, opreg
from opreg.backends.cuda.activation import _activate
assert opreg.dispatch("relu", [-1.0, 2.0], backend="cuda").numpy().tolist() == [0, 2]
if os.fork() == 0:
    try:
        opreg.dispatch("relu", [-1.0, 2.0], backend="cuda")
    except opreg.OpregError as error:
        os._exit("fork" not in str(error))
    os._exit(1)
assert os.wait()[1] == 0
print(len(_activate.overloads))
"""

    def compiles():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return int(subprocess.check_output([sys.executable, "-c", script], env=environment))

    assert (compiles(), compiles()) == (1, 0)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        path.write_bytes(path.read_bytes()[:100])
    assert compiles() == 1
