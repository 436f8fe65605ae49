"""Whose threads run generated code. A backend names its own, so that two pools do not fight."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from opreg.cache import cached_property
from opreg.codegen.machine import bare_ffi, ffi, load

Runner = Callable[[Any], Any]  # takes the array of pointers
Job = tuple[Any, Any, Any, int, bool]  # entry, numbers, pointers, tasks, whether they are shared


class Threads:
    """The calling thread alone."""

    least_work = float("inf")  # that repays sharing

    def shares(self, tasks: int, work: int) -> bool:
        return tasks > 1 and work >= self.least_work

    def runner(self, entry: Any, numbers: Any, tasks: int, work: int) -> Runner:
        if self.shares(tasks, work):
            return self.shared(entry, numbers, tasks, work)
        return partial(entry, numbers, 0, tasks)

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
        names = "GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"
        self._runtime = [ffi.cast("void *", address_of(name)) for name in names]

    @cached_property
    def _fork(self) -> Any:
        return load(_FORK, _FORK_SIGNATURE)

    def shared(self, entry: Any, numbers: Any, tasks: int, work: int) -> Runner:
        return self._region([(entry, numbers, ffi.NULL, tasks, True)])

    def join(self, calls: Sequence[Any]) -> Callable[[], Any]:
        """Bound launches as one native call, in which the threads meet at a barrier after each."""
        jobs = [call.job for call in calls]
        joined: Any = partial(self._region(jobs), ffi.NULL)
        joined.keeps_alive = calls
        return joined

    def _region(self, jobs: Sequence[Job]) -> Runner:
        words = len(jobs), not any(job[-1] for job in jobs), *chain(*jobs)
        return partial(
            self._fork, bare_ffi.new(_POINTERS, [*self._runtime, *map(_as_pointer, words)])
        )


_POINTER, _POINTERS = ffi.typeof("void *"), ffi.typeof("void *[]")
_as_pointer = partial(bare_ffi.cast, _POINTER)
_FORK_SIGNATURE = ffi.typeof("void (*)(void **, void **)")
_FORK = """
%Job = type {ptr, ptr, ptr, i64, i64}
; libgomp's four functions, the number of jobs, and how many threads to ask for, 0 for all.
%Head = type {ptr, ptr, ptr, ptr, i64, i64}

define void @run(ptr %list, ptr %given) {
  %pair = alloca {ptr, ptr}
  %first = insertvalue {ptr, ptr} undef, ptr %list, 0
  %both = insertvalue {ptr, ptr} %first, ptr %given, 1
  store {ptr, ptr} %both, ptr %pair
  %head = load %Head, ptr %list
  %parallel = extractvalue %Head %head, 0
  %asked64 = extractvalue %Head %head, 5
  %asked = trunc i64 %asked64 to i32
  call void %parallel(ptr @share, ptr %pair, i32 %asked, i32 0)
  ret void
}

define internal void @share(ptr %pair) {
begin:
  %both = load {ptr, ptr}, ptr %pair
  %list = extractvalue {ptr, ptr} %both, 0
  %given = extractvalue {ptr, ptr} %both, 1
  %head = load %Head, ptr %list
  %barrier = extractvalue %Head %head, 1
  %get_thread = extractvalue %Head %head, 2
  %get_threads = extractvalue %Head %head, 3
  %count = extractvalue %Head %head, 4
  %jobs = getelementptr %Head, ptr %list, i64 1
  %thread32 = call i32 %get_thread()
  %threads32 = call i32 %get_threads()
  %thread = zext i32 %thread32 to i64
  %team = zext i32 %threads32 to i64
  br label %job

job:
  %at = phi i64 [0, %begin], [%next, %meet], [%next, %more]
  %place = getelementptr %Job, ptr %jobs, i64 %at
  %fields = load %Job, ptr %place
  %entry = extractvalue %Job %fields, 0
  %numbers = extractvalue %Job %fields, 1
  %own = extractvalue %Job %fields, 2
  %tasks = extractvalue %Job %fields, 3
  %shared = extractvalue %Job %fields, 4
  %is_shared = icmp ne i64 %shared, 0
  %threads = select i1 %is_shared, i64 %team, i64 1
  %takes_part = icmp ult i64 %thread, %threads
  br i1 %takes_part, label %work, label %done

work:
  %has_own = icmp ne ptr %own, null
  %pointers = select i1 %has_own, ptr %own, ptr %given
  %before = mul i64 %tasks, %thread
  %after = add i64 %before, %tasks
  %start = udiv i64 %before, %threads
  %stop = udiv i64 %after, %threads
  call void %entry(ptr %numbers, i64 %start, i64 %stop, ptr %pointers)
  br label %done

done:
  %next = add i64 %at, 1
  %is_last = icmp eq i64 %next, %count
  br i1 %is_last, label %end, label %more

more:  ; the first thread needs no barrier between two jobs that it does alone
  %flag = getelementptr %Job, ptr %jobs, i64 %next, i32 4
  %next_shared = load i64, ptr %flag
  %either = or i64 %shared, %next_shared
  %must_meet = icmp ne i64 %either, 0
  br i1 %must_meet, label %meet, label %job

meet:
  call void %barrier()
  br label %job

end:
  ret void
}
"""
