"""Threads, forks and the cache of compiled loops."""

import multiprocessing
import os
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from processes import run_python

import opreg
from opreg import ops
from opreg.backends.cpu import corner_pooling, threads


def results():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2, 16, 100, 100), np.float32)
    filter = rng.standard_normal((16, 16, 3, 3), np.float32)
    with opreg.use("cpu"):
        outputs = [
            ops.conv2d(x, filter),
            ops.conv2d_transpose(x, filter),
            ops.fold(ops.unfold(x, 3), 100, 3),
            *ops.max_pool2d_v2(x, 3),
            ops.add(x, x).to(layout="NHWC"),
        ]
    return [output.numpy().tobytes() for output in outputs]


def test_four_threads_get_the_same_bits():
    want = results()
    with ThreadPoolExecutor(4) as pool:
        assert all(call.result(60) == want for call in [pool.submit(results) for _ in range(12)])


@pytest.mark.parametrize("count", [1, 7])
def test_the_number_of_threads_changes_no_bit(monkeypatch, count):
    want = results()
    monkeypatch.setattr(threads, "allowed_threads", lambda: count)
    assert results() == want


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_same_bits():
    want = results()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(results() != want))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_an_error_in_any_range_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(threads, "allowed_threads", lambda: 2)
    with pytest.raises(ZeroDivisionError):
        threads.for_ranges(lambda start, stop: 1 / (stop - 8), 8, 1 << 30)


def test_the_pool_keeps_no_array_alive():
    x = np.ones(1 << 20, np.float32)
    alive = weakref.ref(x)
    ops.relu(x, backend="cpu")
    del x
    assert alive() is None


def test_read_only_and_writable_inputs_share_their_code():
    x = np.ones((1, 1, 2, 3), np.float32)
    ops.left_pool(x, backend="cpu")
    compiled = dict(corner_pooling._scan_along_rows._compiled)
    ops.right_pool(opreg.constant(x), backend="cpu")
    assert corner_pooling._scan_along_rows._compiled == compiled


def test_numbas_thread_count_is_followed_and_its_settings_are_left_alone():
    script = """
        import threading, numba, numpy as np
        from opreg import ops
        from opreg.backends.cpu.threads import allowed_threads
        x = np.ones(1 << 20, np.float32)
        ops.add(x, x, backend="cpu")
        print(threading.active_count(), numba.config.THREADING_LAYER)
        numba.set_num_threads(2)
        print(allowed_threads())
    """
    printed = run_python(script, NUMBA_NUM_THREADS="3", OMP_NUM_THREADS="1")
    assert printed.split() == ["3", "default", "2"]


@pytest.mark.parametrize(("setting", "size"), [("1", 1), ("3,2", 3), ("99", 8), ("0", 8), ("x", 8)])
def test_openmps_variable_limits_the_pool(monkeypatch, setting, size):
    monkeypatch.setattr(threads, "_IS_SIZED_BY_NUMBA", False)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 8)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads._pool_size() == size


def test_torchs_thread_count_is_followed(monkeypatch):
    monkeypatch.setattr(threads, "_IS_SIZED_BY_NUMBA", False)
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert threads.for_ranges(lambda *tasks: tasks, 8, 1 << 30) == [(0, 8)]
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_compiles():
    compiling = threading.Event()

    def slow():
        pass

    @numba.extending.overload(slow)
    def _():
        compiling.set()
        time.sleep(0.2)
        return lambda: None

    threading.Thread(target=numba.njit(lambda: slow())).start()
    assert compiling.wait(60)
    child = multiprocessing.get_context("fork").Process(target=numba.njit(lambda: None))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_the_backend_says_that_it_needs_the_compiler(monkeypatch, registry):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(opreg.BackendUnavailableError, match="NUMBA_DISABLE_JIT"):
        registry.dispatch("relu", np.ones(1), backend="cpu")
