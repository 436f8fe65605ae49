"""Packages that plug in by entry point."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from processes import run, run_python

EXAMPLE = Path(__file__).parents[2] / "examples/plugin"


def test_the_example_installs_passes_its_checks_and_runs_a_torch_model(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), str(tmp_path / "site")
    install = ("pip", "install", "--python", sys.executable, "--no-deps", "--target", site)
    run(sys.executable, "-m", "uv", "--quiet", *install, str(source))
    (tmp_path / "test_npu.py").write_text(
        "from opreg.testing import backend_test\ntest_npu = backend_test('npu', effort='quick')"
    )
    assert "4 passed" in run(sys.executable, "-m", "pytest", "-q", cwd=tmp_path, PYTHONPATH=site)
    code = """
        import torch, opreg
        from torch import nn

        body = nn.Sequential(nn.Conv2d(40, 40, 3, padding=1), nn.BatchNorm2d(40), nn.ReLU()).eval()
        model = lambda x: (lambda y: torch.relu(y + body(y) + y))(body(x))
        x, options = torch.randn(2, 40, 6, 6), {"backend": "npu", "freeze": True}
        with torch.no_grad(), opreg.options(fallback="error"), opreg.trace() as trace:
            compiled = torch.compile(model, backend="opreg", options=options)
            torch.testing.assert_close(compiled(x), model(x))
        print(*{f"{call.backend}:{call.layout}" for call in trace.calls if "conv" in call.op})
    """
    assert run_python(code, PYTHONPATH=site) == "npu:nChw32c\n"


def test_a_broken_plugin_is_reported_and_breaks_nothing_else(tmp_path):
    info = tmp_path / "mixed-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mixed\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[opreg.plugins]\nbad = bad_plugin\ngood = good_plugin\n"
        "[opreg.backends]\nsick = sick_backend\nlost = no_such_module:Backend\n"
    )
    register = (
        "import opreg\nopreg.register_kernel('{}', 'cpu', priority=9)(lambda ctx, x: x * {})\n"
    )
    (tmp_path / "bad_plugin.py").write_text(register.format("relu", 7) + "1 / 0")
    (tmp_path / "good_plugin.py").write_text(
        "import opreg\nopreg.define_op('good::same')(lambda x: x)\n"
        + register.format("good::same", 3)
    )
    (tmp_path / "sick_backend.py").write_text(
        "import opreg\nclass Sick(opreg.Backend):\n    def unavailable(self, options): return 1 / 0"
    )
    code = """
        import warnings, opreg
        with warnings.catch_warnings(record=True) as caught:
            print(float(opreg.dispatch("relu", [1.0])), float(opreg.dispatch("good::same", [1.0])))
        print(caught[0].message, len(opreg.kernels("relu")) > 1)
    """
    results, warning = run_python(code, PYTHONPATH=str(tmp_path)).splitlines()
    assert results == "1.0 3.0"
    assert "bad_plugin raised ZeroDivisionError" in warning
    assert warning.endswith("True")
    doctor = subprocess.run(
        [sys.executable, "-m", "opreg", "doctor", "--json"], capture_output=True, cwd=tmp_path
    )
    report = json.loads(doctor.stdout)
    assert doctor.returncode == 1
    assert {b["name"] for b in report["backends"] if b["broken"]} == {"sick", "lost"}
    assert "plug-in bad" in report["problems"][0]
