"""Whose threads run generated code. A backend names its own, so that two pools do not fight."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opreg.cache import cached_property
from opreg.codegen.machine import ffi, load

Runner = Callable[[Any], Any]  # takes the array of pointers


class Threads:
    """The calling thread alone."""

    least_work = float("inf")  # that repays sharing

    def runner(self, entry: Any, numbers: Any, tasks: int, work: int) -> Runner:
        if tasks < 2 or work < self.least_work:
            return partial(entry, numbers, 0, tasks)
        return self.shared(entry, numbers, tasks, work)

    def shared(self, entry: Any, numbers: Any, tasks: int, work: int) -> Runner:
        raise NotImplementedError


INLINE = Threads()


class Pool(Threads):
    """`for_ranges(function, tasks, work)` calls `function(start, stop)` until all are done."""

    def __init__(self, for_ranges: Callable[..., Any], least_work: int) -> None:
        self._for_ranges, self.least_work = for_ranges, least_work

    def shared(self, entry: Any, numbers: Any, tasks: int, work: int) -> Runner:
        return lambda pointers: self._for_ranges(
            lambda start, stop: entry(numbers, start, stop, pointers), tasks, work
        )


class OpenMp(Threads):
    """Each thread takes an equal range. `address_of(name)` finds a function of libgomp."""

    least_work = 1 << 15

    def __init__(self, address_of: Callable[[str], Any]) -> None:
        names = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
        self._runtime = [ffi.cast("void *", address_of(name)) for name in names]

    @cached_property
    def _fork(self) -> Any:
        return load(_FORK, _FORK_SIGNATURE)

    def shared(self, entry: Any, numbers: Any, tasks: int, work: int) -> Runner:
        job = ffi.new(_POINTERS, [*self._runtime, entry, numbers, ffi.cast(_POINTER, tasks)])
        return partial(self._fork, job)


_POINTER, _POINTERS = ffi.typeof("void *"), ffi.typeof("void *[]")
_FORK_SIGNATURE = ffi.typeof("void (*)(void **, void **)")
_FORK = """
%Job = type {ptr, ptr, ptr, ptr, ptr, i64}

define void @run(ptr %job, ptr %pointers) {
  %pair = alloca {ptr, ptr}
  %first = insertvalue {ptr, ptr} undef, ptr %job, 0
  %both = insertvalue {ptr, ptr} %first, ptr %pointers, 1
  store {ptr, ptr} %both, ptr %pair
  %parallel = load ptr, ptr %job
  call void %parallel(ptr @share, ptr %pair, i32 0, i32 0)
  ret void
}

define internal void @share(ptr %pair) {
  %both = load {ptr, ptr}, ptr %pair
  %place = extractvalue {ptr, ptr} %both, 0
  %pointers = extractvalue {ptr, ptr} %both, 1
  %job = load %Job, ptr %place
  %get_thread = extractvalue %Job %job, 1
  %get_threads = extractvalue %Job %job, 2
  %entry = extractvalue %Job %job, 3
  %numbers = extractvalue %Job %job, 4
  %tasks = extractvalue %Job %job, 5
  %thread32 = call i32 %get_thread()
  %threads32 = call i32 %get_threads()
  %thread = zext i32 %thread32 to i64
  %threads = zext i32 %threads32 to i64
  %before = mul i64 %tasks, %thread
  %after = add i64 %before, %tasks
  %start = udiv i64 %before, %threads
  %stop = udiv i64 %after, %threads
  call void %entry(ptr %numbers, i64 %start, i64 %stop, ptr %pointers)
  ret void
}
"""
