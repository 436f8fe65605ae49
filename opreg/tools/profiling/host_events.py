"""Reading the host's clock from within the one native call that a graph joins its launches into."""

import time
from functools import cache, partial
from typing import Any

from opreg.codegen.machine import ffi, load
from opreg.devices.core import Event

_ENTRY = """
declare i32 @clock_gettime(i32, ptr)

define void @run(ptr %moment, i64 %start, i64 %stop, ptr %arrays) {
  call i32 @clock_gettime(i32 CLOCK, ptr %moment)
  ret void
}
"""


@cache
def _entry() -> Any:
    signature = ffi.typeof("void (*)(void *, int64_t, int64_t, void **)")
    return load(_ENTRY.replace("CLOCK", str(time.CLOCK_MONOTONIC)), signature)


class HostEvent(Event):
    """`record` is a bound launch of one task, which is not shared among threads."""

    def __init__(self) -> None:
        self._timespec = ffi.new("int64_t[2]")
        record: Any = partial(_entry(), self._timespec, 0, 1, ffi.NULL)
        record.job = _entry(), self._timespec, ffi.NULL, 1, False
        vars(self)["record"] = record

    def since(self, earlier: "HostEvent") -> float:
        seconds, nanoseconds = map(int.__sub__, self._timespec, earlier._timespec)
        return seconds + nanoseconds / 1e9
