"""The package as users get it: outside the checkout, and without torch."""

import sys
from pathlib import Path

import pytest
from processes import run, run_python

ROOT = Path(__file__).parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")


def wheel_from_sdist(folder):
    run("git", "clone", "--quiet", str(ROOT), str(folder / "clone"))
    run(*UV, "build", "--python", sys.executable, "--out-dir", str(folder), cwd=folder / "clone")
    return str(next(folder.glob("*.whl")))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs the last commit")
@pytest.mark.parametrize(
    "source", [wheel_from_sdist, lambda _: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"]
)
def test_an_installed_copy_runs_the_quick_start(source, tmp_path):
    python = str(tmp_path / "env/bin/python")
    run(*UV, "venv", "--python", sys.executable, str(tmp_path / "env"))
    run(*UV, "pip", "install", "--python", python, source(tmp_path))
    assert "NCHW -> nChw16c" in run(python, str(ROOT / "examples/quickstart.py"), cwd=tmp_path)
    assert "configuration is sound" in run(str(tmp_path / "env/bin/opreg"), "doctor", cwd=tmp_path)
    packages = {path.name for path in next(tmp_path.glob("env/lib/*/site-packages")).iterdir()}
    assert not packages & {"torch", "ops", "backends", "tests"}


def test_importing_loads_no_heavy_library_and_no_backend():
    code = "import sys, opreg; from opreg import ops; print(*sys.modules)"
    modules = set(run_python(code).split())
    assert not modules & {"numba", "torch", "cffi", "cuda", "yaml", "rich", "opreg.backends"}
