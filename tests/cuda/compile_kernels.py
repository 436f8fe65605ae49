"""Compile the kernels of every case to PTX and then machine code, and print what was compiled."""

import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import opreg
from opreg.backends.cuda import CudaBackend
from opreg.backends.cuda.language import Config
from opreg.backends.cuda.language.toolchain import cuda
from opreg.backends.cuda.runtime import compiler
from opreg.backends.cuda.transforms import KernelDevice, _clear
from opreg.backends.cuda.window_rows import prepare_unfolding
from tests.cuda.cases import FAMILIES, cases

CAPABILITY = KernelDevice.capability
compiled = {}


class CompilingDevice(KernelDevice):
    empty = staticmethod(np.zeros)
    copy_in = copy_out = staticmethod(np.copy)

    def prepare_launch(self, kernel, count, *arguments, together=1, config=None):
        variant = compiler.variant((kernel, *arguments))
        if variant not in compiled:
            ptx = compiler.item_ptx(kernel, arguments, CAPABILITY, config or Config())
            compiled[variant] = {
                "kernel": kernel.py_func.__name__,
                # libdevice's sine keeps the digits of a huge angle in memory.
                "spills": "__local_depot" in ptx and "i2opi" not in ptx,
                "parameters": ptx.partition(".entry")[2].partition(")")[0].count(".param"),
                "words": len(list(compiler.words(arguments))) + 1,
                "is_elf": compiler.assemble(ptx, CAPABILITY).startswith(b"\x7fELF"),
            }
        return lambda *arrays: None


device = CompilingDevice("cuda:0")
CudaBackend.unavailable = lambda *_: None
CudaBackend.device = lambda *_: device
cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=CAPABILITY)

with opreg.options(backends={"cuda": {"options": {"cudnn": False}}}):
    for family in FAMILIES:
        for case in cases(family):
            case.run()
    opreg.tensor(np.ones((1, 3, 2, 2), np.float32), device="cuda", layout="nChw8c")
half = opreg.Spec((4,), np.dtype(np.float16))
image, unfolded = (half._replace(shape=(1, channels, 4, 4)) for channels in (3, 16))
prepare_unfolding(device, image, unfolded, 3)


def check_the_disk_cache():
    """Whatever becomes of an entry, the right machine code comes back."""
    request = _clear, (np.dtype(np.uint8),), CAPABILITY, Config()
    cubin = compiler.item_cubin(*request)
    (entry,) = filter(Path.is_file, Path(os.environ["XDG_CACHE_HOME"]).rglob("*"))
    whole = entry.read_bytes()
    for damaged in (b"", whole[:-1], whole[:40] + bytes(len(whole) - 40)):
        entry.write_bytes(damaged)
        assert compiler.item_cubin(*request)[:40] == cubin[:40]
        assert entry.read_bytes() != damaged


with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
    check_the_disk_cache()
print(json.dumps(list(compiled.values())))
