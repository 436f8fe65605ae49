"""Other libraries' arrays, streams and graphs, on a real GPU."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.backends import cuda as backend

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


def test_torch_tensors_of_a_known_form_are_still_looked_at(torch):
    x = torch.arange(9.0, device="cuda")
    for _ in range(2):
        for each in (x[:8], x[1:], torch._neg_view(x[:8]), x[:8].cpu()):
            assert ops.add(each, each).numpy().tolist() == (each * 2).tolist()
    with pytest.raises(opreg.InvalidArgumentError, match="requires grad"):
        ops.relu(x[:8].clone().requires_grad_())
    with pytest.raises(opreg.OpregError, match="cannot read"):
        ops.relu(x[:8].to_sparse())
    forward = torch.autograd.forward_ad
    with forward.dual_level(), pytest.raises(opreg.InvalidArgumentError, match="tangent"):
        ops.relu(forward.make_dual(x[:8], x[:8]))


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


def interface_of(array, **changes):
    """An array that has the CUDA array interface and nothing else."""
    interface = array.__cuda_array_interface__ | changes
    return SimpleNamespace(__cuda_array_interface__=interface, owner=array)


@pytest.mark.parametrize("version", [0, 1, 2, 3])
def test_every_version_of_the_array_interface(torch, version):
    x = torch.zeros(SIZE, 2, device="cuda")[:, 0]
    ops.relu(x.fill_(1)).numpy()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(STALL)
        out = ops.relu(interface_of(x.fill_(7), version=version))
    assert (out.numpy() == 7).all()


@pytest.mark.parametrize("way", ["dlpack", "interface", "strided", "capture", "wrap", "cupy"])
@pytest.mark.parametrize("theirs_is_default", [False, True])
def test_an_input_is_read_before_its_owner_writes_it_again(torch, way, theirs_is_default):
    import opreg.torch

    cupy = pytest.importorskip("cupy")
    side = cupy.cuda.Stream(non_blocking=True)
    theirs, ours = (cupy.cuda.Stream.null, side)[:: 1 if theirs_is_default else -1]
    x = torch.full((SIZE,), 5.0, device="cuda")
    alias = cupy.from_dlpack(x)
    relu = {
        "interface": lambda x: ops.relu(interface_of(x)),
        "strided": lambda x: ops.relu(x[::2]),
        "capture": opreg.capture(lambda x: ops.relu(x)),
        "wrap": opreg.torch.wrap("relu"),
        "cupy": lambda x: ops.relu(alias),
    }.get(way, ops.relu)

    def in_torch(stream):
        is_side = stream is side
        return torch.cuda.stream(torch.cuda.ExternalStream(side.ptr) if is_side else None)

    for _ in range(4):  # loading a kernel synchronises, and a capture replays only later
        alias.fill(5), torch.cuda.synchronize()
        with in_torch(ours):
            torch.cuda._sleep(STALL // 4)
        with backend.use_stream(ours), theirs if way == "cupy" else in_torch(theirs):
            out = relu(x)
            alias.fill(0) if way == "cupy" else x.zero_()
        torch.cuda.synchronize()
        assert (opreg.tensor(out).numpy() == 5).all()


def test_torch_waits_for_a_result_that_it_takes_by_the_array_interface(torch):
    x = opreg.tensor(np.full(SIZE, 2, np.float32), device="cuda")
    (x + x).numpy(), (x - x).numpy(), torch.ones(SIZE, device="cuda").clone()
    torch.cuda._sleep(STALL)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (torch.as_tensor(interface_of(x + x), device="cuda").clone() == 4).all()


def test_a_stream_is_forgotten_after_its_owner_destroyed_it(torch):
    from cuda.bindings import driver

    x = opreg.tensor(np.full(64, 3, np.float32), device="cuda")
    _, doomed = driver.cuStreamCreate(0)
    with backend.use_stream(int(doomed)):
        assert (ops.relu(np.ones(64, np.float32), backend="cuda").numpy() == 1).all()
    driver.cuStreamDestroy(doomed)
    for _ in range(32):
        with backend.use_stream(torch.cuda.Stream()):
            assert ((x + x).numpy() == 6).all()


def test_the_per_thread_stream_is_ordered_across_threads(torch):
    x = opreg.tensor(np.full(SIZE, 3, np.float32), device="cuda")
    (x + x).numpy(), (x - x).numpy()

    def late_sum():
        with backend.use_stream(2), torch.cuda.stream(torch.cuda.ExternalStream(2)):
            torch.cuda._sleep(STALL)
            return x + x

    with ThreadPoolExecutor(1) as pool:
        for stream in (2, torch.cuda.Stream()):
            doubled = pool.submit(late_sum).result()
            with backend.use_stream(stream):
                assert (doubled.numpy() == 6).all()


def test_an_exported_constant_keeps_its_memory(torch, device):
    constant = opreg.constant(np.full((1, 8, 64, 64), 3, np.float32), device="cuda")
    taken = torch.as_tensor(constant, device="cuda")
    for form in range(20):
        constant._keep_form(form, device, lambda: None)
    device.current.stream.allocator._free_exported()
    _reused = [opreg.tensor(np.zeros(constant.shape, np.float32), "cuda") for _ in range(50)]
    assert (taken == 3).all()


def test_exported_results_are_freed(device):
    allocator = device.current.stream.allocator
    for _ in range(80):
        assert device.empty((allocator.spare_limit // 2,), np.dtype("u1")).__cuda_array_interface__
    assert allocator.exported_bytes <= 2 * allocator.spare_limit


def _new_kernel(x):
    return ops.pool2d(x.to(dtype="float64"), (2, 5)).numpy()


def _libraries(x):
    return ops.matmul(ops.conv2d(x, x), np.ones((1, 3), np.float32)).numpy()


def _own_graph(x):
    step = opreg.capture(lambda x: ops.relu(x) + x)
    return [step(x).numpy() for _ in range(3)]


def _exchange(x):
    for _ in range(3):
        ops.relu(interface_of(ops.relu(x))).numpy()


def _large(x):
    return ops.relu(np.ones(3 * SIZE + 1, np.float32)).numpy()


@pytest.mark.parametrize("work", [_new_kernel, _libraries, _own_graph, _exchange, _large])
def test_another_threads_calls_leave_torchs_capture_alone(torch, work):
    x, graph, done = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), []
    ours = opreg.tensor(np.ones((1, 8, 9, 9), np.float32), device="cuda")

    def in_a_thread():
        with opreg.use("cuda"):
            done.append(work(ours))

    with torch.cuda.graph(graph):
        out = x + 1
        (thread := threading.Thread(target=in_a_thread)).start()
        thread.join(), gc.collect()
        out += 1
    graph.replay()
    assert done and (out == 2).all()


def test_memory_that_dies_during_torchs_capture_leaves_it_alone(torch):
    x, graph, side = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    ours = ops.relu(np.ones(4, np.float32))
    with backend.use_stream(side):
        ops.relu(ours).numpy()
    with torch.cuda.graph(graph, stream=side):
        del ours
        with pytest.raises(opreg.OpregError, match=r"opreg\.torch\.wrap"):
            ops.relu(x)
        out = x + 1
    graph.replay()
    assert (out == 1).all()
