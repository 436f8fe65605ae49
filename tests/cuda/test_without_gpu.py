"""What can be held to account on any machine: compiling, simulating, and saying what is missing."""

import json
import re
import sys
from pathlib import Path

from processes import run

ROOT = Path(__file__).parents[2]


def python(*arguments, **environment):
    return run(sys.executable, *arguments, cwd=ROOT, **{"NUMBA_ENABLE_CUDASIM": "0"} | environment)


def test_every_kernel_compiles_and_stays_in_registers():
    compiled = json.loads(python("-m", "tests.cuda.compile_kernels"))
    sources = "".join(path.read_text() for path in (ROOT / "backends/cuda").rglob("*.py"))
    launched = r"@inline\ndef (\w+)\(\s*item: int,\s*\w+: (?:Pointer|Ending|Arrays)"
    kernels = set(re.findall(launched, sources))
    assert {each["kernel"] for each in compiled} == kernels
    assert [each["kernel"] for each in compiled if each["spills"]] == []
    assert all(each["is_elf"] and each["parameters"] == each["words"] for each in compiled)


def test_one_file_holds_numbas_private_names():
    private = re.compile(r"^\s*(from|import) numba|_numba_type_|\.library\b", re.MULTILINE)
    paths = (ROOT / "backends/cuda").rglob("*.py")
    assert [path.name for path in paths if private.search(path.read_text())] == ["toolchain.py"]


def test_the_kernels_are_right_in_the_simulator():
    python("-m", "pytest", "-q", "tests/cuda/simulate_kernels.py", NUMBA_ENABLE_CUDASIM="1")


def test_asking_for_cuda_without_a_gpu_says_what_is_missing():
    script = """
import sys, opreg
try:
    opreg.dispatch("relu", [1.0], backend="cuda")
except opreg.BackendUnavailableError as error:
    print(error, "numba.cuda" in sys.modules)
"""
    said = python("-c", script, CUDA_VISIBLE_DEVICES="")
    assert "NVIDIA driver" in said and "NUMBA_ENABLE_CUDASIM=1" in said
    assert said.endswith("False\n")
