"""Right results whatever number of threads OpenMP grants, in any thread, and after a fork."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import run, run_python

from opreg.backends.onednn.library import dnnl


@pytest.fixture
def counts():
    from onednn import thread_counts  # it loads the library

    return thread_counts


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


@pytest.mark.parametrize("seed", range(3))
def test_the_count_changes_after_planning(counts, seed):
    numbers = np.random.default_rng(seed).permutation([1, 2, 3, 4, 8, 13]).tolist()
    settings = [*map(counts.under, numbers), counts.under(64, dynamic=True), in_a_new_thread]
    counts.check(seed, settings)


def test_a_call_from_inside_a_parallel_region(counts):
    def nested(function):
        results = []

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        def region(_):
            if counts.omp.omp_get_thread_num() == 0:
                results.append(function())

        with counts.threads(4):
            counts.omp.GOMP_parallel(region, None, 2, 0)
        return results[0]

    counts.check(3, [counts.under(4), nested])
    counts.check(4, [nested, counts.under(4)])


@pytest.mark.parametrize("limit", ["OMP_THREAD_LIMIT=3", "OMP_MAX_ACTIVE_LEVELS=0"])
def test_limits_in_the_environment(limit):
    run(sys.executable, Path(__file__).with_name("thread_counts.py"), **dict([limit.split("=")]))


def test_torchs_count_holds_in_new_threads_too():
    before = torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert (dnnl.threads, in_a_new_thread(lambda: dnnl.threads)) == (count, count)
    finally:
        torch.set_num_threads(before)


def test_no_thread_is_started_after_the_count_falls_to_one():
    code = """
        import ctypes, os, threading, numpy as np
        from opreg import ops
        from opreg.backends.onednn.library import dnnl

        def multiply():
            before = len(os.listdir("/proc/self/task"))
            ops.matmul(x, x, backend="onednn")
            print(len(os.listdir("/proc/self/task")) > before)

        def alone():
            ctypes.CDLL(dnnl.path).omp_set_num_threads(1)
            multiply()

        x = np.ones((256, 256), "f")
        multiply()
        threading.Thread(target=alone).start()
    """
    assert run_python(code, OMP_NUM_THREADS="4").split() == ["True", "False"]


def test_a_fork_while_another_thread_plans():
    code = """
        import faulthandler, itertools, os, sys, threading, time, numpy as np, opreg

        def convolve(side):
            x = np.ones((1, 8, 3 + side % 61, 3 + side // 61), "f")
            filter = np.ones((8, 8, 3, 3), "f")
            return (opreg.dispatch("conv2d", x, filter, backend="onednn").numpy() == 72).all()

        def plan():
            while not done:
                convolve(next(sides))

        convolve(0)
        sys.setswitchinterval(1e-5)
        sides, done = itertools.count(), False
        (planner := threading.Thread(target=plan)).start()
        try:
            for _ in range(25):
                time.sleep(0.003)
                if not os.fork():
                    faulthandler.dump_traceback_later(20, exit=True)
                    os._exit(not all(convolve(next(sides) - back) for back in (1, 0)))
                assert os.wait()[1] == 0
        finally:
            done = True
    """
    run_python(code, OMP_NUM_THREADS="2")


def test_several_threads_make_the_first_calls_together():
    code = """
        import gc, sys, threading, numpy as np, opreg
        from concurrent.futures import ThreadPoolExecutor

        def convolve(side):
            barrier.wait()
            x = np.ones((1, 64, side, side), "f")
            for filter in filters * 2:
                out = opreg.dispatch("conv2d", x, filter, backend="onednn").numpy()
                assert np.allclose(out, np.prod(filter.shape[1:]))
                gc.collect()

        filters = [opreg.constant(np.ones((64, 64, n, n), "f")) for n in (3, 1)]
        barrier = threading.Barrier(4)
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(convolve, (56, 56, 57, 58)))
        x = np.ones((1, 64, 56, 56), "f")
        print(opreg.explain("conv2d", x, filters[0], backend="onednn").kernel.name)
    """
    assert run_python(code, OMP_NUM_THREADS="2").split() == ["minimal_filtering"]
