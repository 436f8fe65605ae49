"""The kernels of examples/kernels are right, run inside a model, and are tuned."""

import shutil
import sys
from pathlib import Path

import pytest
from processes import run
from small_models import encoder

import opreg

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("name", "variant"),
    [("in_c", "level=3"), ("in_triton", "block=64"), ("in_cuda_cpp", "block=64")],
)
def test_an_example(name, variant, tmp_path):
    if name == "in_c" and not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    if name != "in_c" and not opreg.kernels("relu", "cuda"):
        pytest.skip("needs a GPU")
    if name == "in_triton":
        pytest.importorskip("triton")
    out = run(
        sys.executable, "-m", f"examples.kernels.{name}", encoder(tmp_path / "m.onnx"), cwd=ROOT
    )
    checks, profile = out.split("| op ")[:2]
    assert f"{name}[{variant}]" in checks
    assert f"{name} (" in profile
    assert "differs" not in out


def test_the_cuda_source_compiles_without_a_gpu():
    pytest.importorskip("cuda.core")
    code = "from examples.kernels.in_cuda_cpp import compiled; print(compiled(8, 0).code[1:4])"
    assert "ELF" in run(sys.executable, "-c", code, cwd=ROOT)
