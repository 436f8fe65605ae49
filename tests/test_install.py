"""The package as users get it: outside the checkout, and without torch."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_models import parsed
from paddle_models import MODELS, recorded
from processes import run, run_python

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")


def wheel_from_sdist(folder):
    run("git", "clone", "--quiet", str(ROOT), str(folder / "clone"))
    run(*UV, "build", "--python", sys.executable, "--out-dir", str(folder), cwd=folder / "clone")
    return next(folder.glob("*.whl")).as_uri()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs the last commit")
@pytest.mark.parametrize(
    "source", [wheel_from_sdist, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"]
)
def test_an_installed_copy_runs_the_quick_start_and_model_files(source, tmp_path):
    python = str(tmp_path / "env/bin/python")
    run(*UV, "venv", "--python", sys.executable, str(tmp_path / "env"))
    run(*UV, "pip", "install", "--python", python, f"opreg[onnx] @ {source(tmp_path)}")
    assert "NCHW -> nChw16c" in run(python, str(ROOT / "examples/quickstart.py"), cwd=tmp_path)
    command = partial(run, str(tmp_path / "env/bin/opreg"), cwd=tmp_path)
    assert "configuration is sound" in command("doctor")
    (image,), (logits,) = recorded("mobilenet_v3")
    onnx.save(parsed("g (float[] x) => (float[] y) { y = Relu(x) }"), tmp_path / "relu.onnx")
    np.savez(tmp_path / "in.npz", image)
    for model, y in ((MODELS / "mobilenet_v3", logits), ("relu.onnx", image.clip(0))):
        np.savez(tmp_path / "out.npz", y)
        command("run", model, "in.npz", "--expect", "out.npz")
    packages = {path.name for path in next(tmp_path.glob("env/lib/*/site-packages")).iterdir()}
    assert not packages & {"torch", "ops", "backends", "tests"}


def test_importing_loads_no_heavy_library_and_no_backend():
    code = "import sys, opreg; from opreg import ops; print(*sys.modules)"
    modules = set(run_python(code).split())
    assert not modules & {"numba", "torch", "cffi", "cuda", "yaml", "rich", "opreg.backends"}
