"""Recording launches as a CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cuda.bindings import driver as cu

from opreg.backends.cuda.runtime.driver import CudaError, call, check
from opreg.backends.cuda.runtime.memory import Allocator, Memory, Resident, Stream

# The kernels and the memory of ours in other libraries' graphs, whose end we never learn of.
_foreign_users: set[object] = set()


class Captive(Stream):
    """A stream under capture."""

    is_recording = True
    users: set[object]  # what the graph needs to stay alive
    last_kernel: Any = None  # of ours, for `launch_early`

    def claim(self, user: object, arrays: Sequence[Resident | None]) -> list[int]:
        self.users.add(user)
        return super().claim(user, arrays)

    def synchronize(self) -> None:
        raise CudaError(
            "a graph that is being recorded cannot wait for the GPU or copy to the host"
        )


class Recording(Captive):
    """A graph of ours in the making. It holds all that the graph refers to, as long as that lives.

    Its blocks come from the stream `outer`, and are reused within the graph but never outside it.
    """

    def __init__(self, outer: Stream) -> None:
        stream = outer.gpu.call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        super().__init__(outer.allocator, int(stream))
        self.outer = outer
        self.used: set[Memory] = set()
        self.users = set()

    def allocate(self, size: int) -> int:
        block = Memory(self.outer, self.outer.take(size), size)
        self.used.add(block)
        return block.address

    def give_back(self, address: int, size: int) -> None:
        self.spares.setdefault(size, []).append(address)

    def _spares_drained(self) -> Iterator[tuple[int, int]]:
        """None, since its blocks go with `used`."""
        return iter(())

    def host(self, memory: Memory) -> None:
        if memory.home is not self:
            self.used.add(memory)

    def wait_for(self, other: Stream) -> None:
        self.outer.wait_for(other)

    def mark(self) -> Any:
        return self.outer.mark()

    def is_captured(self) -> bool:
        return False


class ForeignRecording(Captive):
    """A stream that another library is capturing. `borrow(size)` gives an address and its owner.

    Only that library knows how long its graph lives, so all scratch memory is from its allocator.
    """

    def __init__(
        self, allocator: Allocator, handle: int, borrow: Callable[[int], tuple[int, Any]]
    ) -> None:
        super().__init__(allocator, handle)
        self._borrow, self._owners, self.users = borrow, dict[int, Any](), _foreign_users

    def allocate(self, size: int) -> int:
        address, owner = self._borrow(max(size, 1))
        self._owners[address] = owner
        return address

    def give_back(self, address: int, size: int) -> None:
        del self._owners[address]

    def is_captured(self) -> bool:
        return True

    def host(self, memory: Memory) -> None:
        if type(memory) is Memory:
            self.users.add(memory)


def record(outer: Stream, launch: Callable[[], None]) -> Callable[[], None]:
    gpu, allocator, recording = outer.gpu, outer.allocator, Recording(outer)
    mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    with gpu.entered():
        call(cu.cuStreamBeginCapture, recording.native, mode)
        gpu.recordings.add(recording)
        allocator.current.stream = recording
        try:
            launch()
        finally:
            allocator.current.stream = outer
            status, graph = cu.cuStreamEndCapture(recording.native)
            gpu.recordings.remove(recording)
            cu.cuStreamDestroy(recording.native)
            if not status:
                status, executable = cu.cuGraphInstantiate(graph, 0)
                cu.cuGraphDestroy(graph)
            if not status:
                gpu.destroy_with(recording, cu.cuGraphExecDestroy, executable)
    check(status, "recording a graph")
    launch_graph, last_stream = gpu.bound(cu.cuGraphLaunch), None

    def replay() -> None:
        nonlocal last_stream
        stream = allocator.current.stream
        if stream is last_stream:
            check(launch_graph(executable, stream.native)[0], "cuGraphLaunch")
            return
        for memory in recording.used:
            stream.host(memory)
        stream.wait_for(last_stream or outer)
        last_stream = stream
        gpu.call(cu.cuGraphLaunch, executable, stream.native)  # a first launch may allocate

    return replay
