"""Memory, threads, graphs and users' kernels, on a real GPU."""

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


def test_running_out_of_memory_is_a_clear_error_and_the_next_call_works():
    x = opreg.tensor(np.ones((1, 1, 2, 2), np.float32), device="cuda")
    with pytest.raises(opreg.OutOfMemoryError, match=r"cuda:0 is out of memory: 1024.00 GiB"):
        ops.nearest_interp(x, 2**19)
    assert (ops.relu(x).numpy() == 1).all()


def test_memory_levels_off_over_many_sizes(device):
    for size in range(1, 1000):
        device.empty((100_000 * size,), np.dtype(np.uint8))
    assert device.current.stream.spare_bytes <= device.gpu.memory_bytes // 32


@pytest.mark.parametrize("holder", ["tensor", "view", "torch", "graph"])
def test_a_small_result_is_written_again_only_once_nothing_holds_it(holder, device, torch):
    one, two = (opreg.tensor(np.full(16, value, "f"), device=device) for value in (1, 2))
    assert len({ops.add(two, two)._array.memory.address for _ in range(4)}) <= 2
    held, replay = ops.add(one, one), lambda: None
    if holder == "view":
        held = opreg.Tensor(held._array.ravel(), held.spec)
    elif holder == "torch":
        held = torch.from_dlpack(held)
    elif holder == "graph":
        ops.relu(held)  # which compiles it
        results = [held]
        replay = device.record(lambda: results.append(ops.relu(results.pop())))
        (held,) = results
    assert all((ops.add(two, two).numpy() == 4).all() for _ in range(3))
    replay()
    assert torch.from_dlpack(held).tolist() == [2] * 16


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


def test_a_recording_frees_none_of_its_blocks(device):
    x, results = opreg.tensor(np.ones(1000, "f"), device=device), []

    def launch():
        results.append(ops.add(ops.add(ops.add(x, x), x), x))
        device.current.stream.free_spares()

    replay = device.record(launch)
    others = [ops.subtract(x, x) for _ in range(8)]
    replay()
    assert (results[0].numpy() == 4).all()
    assert not any(each.numpy().any() for each in others)


def test_weights_on_the_gpu_are_turned_only_where_that_pays(device, rng):
    pytest.importorskip("cudnn")
    weight = rng.standard_normal((256, 256)).astype("e")

    def chosen(rows, place):
        x = opreg.tensor(np.ones((rows, 256), "e"), device=device)
        return opreg.explain("linear", x, opreg.constant(weight, place)).kernel.name

    assert [chosen(64, "cuda"), chosen(64, "cpu"), chosen(1, "cuda")] == [
        "cublas",
        "light",
        "light",
    ]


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


def test_the_disk_cache_spares_a_compile(tmp_path):
    script = """
import os, opreg
from opreg.backends.cuda.transforms import cast_vector
assert opreg.dispatch("cast", [-1.0, 2.0], "int8", backend="cuda").numpy().tolist() == [-1, 2]
if os.fork() == 0:
    try:
        opreg.dispatch("relu", [-1.0, 2.0], backend="cuda")
    except opreg.OpregError as error:
        os._exit("fork" not in str(error))
    os._exit(1)
assert os.wait()[1] == 0
print(len(cast_vector.overloads))
"""

    def compiles():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return int(subprocess.check_output([sys.executable, "-c", script], env=environment))

    assert (compiles(), compiles()) == (1, 0)
