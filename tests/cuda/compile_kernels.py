"""Compile the kernels of every case to PTX and then machine code, and print what was compiled."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

import opreg
from opreg.backends.cuda import CudaBackend
from opreg.backends.cuda.elementwise import _each_vector
from opreg.backends.cuda.language import Config
from opreg.backends.cuda.language.toolchain import compile_without_gpu
from opreg.backends.cuda.runtime import compiler, workers
from opreg.backends.cuda.runtime.compiler import Job
from opreg.backends.cuda.transforms import KernelDevice, _clear, cast_vector
from opreg.backends.cuda.window_rows import prepare_unfolding
from tests.cuda.cases import FAMILIES, Case, cases

CAPABILITY = KernelDevice.capability
# libdevice's sine keeps the digits of a huge angle in memory. It has a table of 2/pi, or its words.
SINE = "i2opi", str(0x3C439041)
compiled, jobs = {}, {}


class CompilingDevice(KernelDevice):
    empty = staticmethod(np.zeros)
    copy_in = copy_out = staticmethod(np.copy)

    def prepare_launch(self, kernel, count, *arguments, together=1, config=None):
        job = Job(kernel, arguments, CAPABILITY, config or Config())
        if job.key not in compiled:
            ptx, jobs[kernel] = job.ptx(), job
            compiled[job.key] = {
                "kernel": kernel.py_func.__name__,
                "spills": "__local_depot" in ptx and not any(map(ptx.__contains__, SINE)),
                "parameters": ptx.partition(".entry")[2].partition(")")[0].count(".param"),
                "words": len(list(compiler.words(arguments))) + 3,
                "is_elf": compiler.assemble(ptx, CAPABILITY).startswith(b"\x7fELF"),
            }
        return lambda *arrays: None


device = CompilingDevice("cuda:0")
CudaBackend.unavailable = lambda *_: None
CudaBackend.device = lambda *_: device
compile_without_gpu(CAPABILITY)

with opreg.options(backends={"cuda": {"options": {"cudnn": False}}}):
    for family in FAMILIES:
        for case in cases(family):
            case.run()
    cache = np.ones((1, 1, 4096, 16), np.float32)  # long enough to be cut into parts
    Case("attention", (cache[:, :, :1], cache, cache)).run()
    wide = opreg.tensor(np.ones((1, 16, 32, 32), np.float32), layout="NHWC")  # for a cluster
    Case("instance_norm", (wide,), {}, "slabs").run()
    opreg.tensor(np.ones((1, 3, 2, 2), np.float32), device="cuda", layout="nChw8c")
half = opreg.Spec((4,), np.dtype(np.float16))
image, unfolded = (half._replace(shape=(1, channels, 4, 4)) for channels in (3, 16))
prepare_unfolding(device, image, unfolded, 3)


def check_the_disk_cache():
    """Whatever becomes of an entry, the right machine code comes back."""
    job = Job(_clear, (np.dtype(np.uint8),), CAPABILITY, Config())
    cubin = job.cubin()
    (entry,) = filter(Path.is_file, Path(os.environ["XDG_CACHE_HOME"]).rglob("*"))
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:40] + bytes(len(whole) - 40)):
        entry.write_bytes(damaged)
        assert job.cubin()[:40] == cubin[:40]
        assert entry.read_bytes() != damaged


def check_the_workers():
    """They take a formula that only this process has defined, too."""
    workers.FEWEST_JOBS, os.sched_getaffinity = 2, lambda _: {0, 1}
    pool, pair = workers.Workers(), [jobs[_each_vector], jobs[cast_vector]]
    for job in pair:
        pool.expect(job)
    assert pool.cubin(pair[1]).startswith(b"\x7fELF")
    assert all(job.cached() for job in pair)


with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
    check_the_disk_cache()
    check_the_workers()
print(json.dumps(list(compiled.values())))
