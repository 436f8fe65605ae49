"""Contenders in processes of their own, so that their thread pools and heaps never meet."""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

from benchmarks.harness import Timer, timer

_round: Timer


def _executor() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_elsewhere(function: Callable[..., Any], *arguments: Any) -> Any:
    with _executor() as executor:
        return executor.submit(function, *arguments).result()


class Worker:
    """Holds `call = make(*arguments)` and times it on request. `result` is what it returned."""

    def __init__(self, make: Callable[..., Callable[[], Any]], *arguments: Any) -> None:
        self._executor = _executor()
        self.result = self._executor.submit(_start, make, arguments).result()

    def run_round(self) -> float:
        return self._executor.submit(_run_round).result()

    def peak_bytes(self) -> int:
        return self._executor.submit(peak_bytes).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()


def _start(make: Callable[..., Callable[[], Any]], arguments: tuple[Any, ...]) -> Any:
    global _round
    call = make(*arguments)
    _round = timer(call, round_seconds=0.2)
    return call()


def _run_round() -> float:
    return _round()


def peak_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
