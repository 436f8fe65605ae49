"""From an empty backend to a model that runs on it: `new`, `coverage` and `record`."""

import json
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from processes import run

import opreg
from opreg.testing import check_kernel


def test_a_new_backend_installs_and_passes_its_own_tests(tmp_path):
    def python(*words):
        command = [sys.executable, "-m", *words]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    assert python("opreg", "new", "chip").returncode == 0
    source, site = tmp_path / "opreg-chip", str(tmp_path / "site")
    install = ("pip", "install", "--python", sys.executable, "--no-deps", "--target", site)
    run(sys.executable, "-m", "uv", "--quiet", *install, str(source))
    path = os.pathsep.join((site, str(Path(opreg.__file__).parents[1])))
    assert "1 passed" in run(sys.executable, "-m", "pytest", cwd=source, PYTHONPATH=path)

    kernels = source / "opreg_chip/kernels.py"
    kernels.write_text(kernels.read_text().replace("x.memory, 0", "x.memory, 1"))
    with pytest.raises(AssertionError, match=r"A smallest failing call(.|\n)*1 failed"):
        run(sys.executable, "-m", "pytest", "-k", "relu", cwd=source, PYTHONPATH=path)

    for name, message in (("chip", "exists"), ("../x", "lower-case"), ("cpu", "already")):
        refused = python("opreg", "new", name)
        assert (refused.returncode, message in refused.stderr) == (2, True)
    assert "x.memory, 1" in kernels.read_text()


def test_a_new_device_adopts_only_memory_of_its_own():
    template = Path(opreg.__file__).parent / "cli/templates/__init__.py.in"
    package = runpy.run_path(str(template))
    device = package["Device"]("new")
    x, other = device.copy_in(np.arange(4)), device.copy_in(np.arange(4))
    assert device.adopt(other, [x, None]) is other
    adopted = device.adopt(x.reshape((2, 2)), [x]).memory
    assert adopted.tolist() == [[0, 1], [2, 3]] and not np.shares_memory(adopted, x.memory)
    with pytest.raises(opreg.KernelResultError, match=r"ctx\.output"):
        device.adopt(x.memory + 1, [x])


def test_coverage_ranks_what_is_missing_and_its_stubs_complete_it(registry):
    registry.define_op("my::same")(lambda x: x)

    @registry.define_op("my::slow")
    def slow(x, *, factor=2):
        time.sleep(0.05)
        return x * factor

    def model(x, *, repeats):
        for _ in range(repeats):
            x = registry.dispatch("my::same", registry.dispatch("relu", x))
        return slow(x)

    x = np.ones((1, 2, 4, 4), "f")
    found = registry.coverage(model, x, backend="xpu", repeats=2)
    assert (found.native, found.is_complete) == (2, False)
    assert [(each.op, each.calls, each.transferred) for each in found.missing] == [
        ("my::slow", 1, 2 * x.nbytes),
        ("my::same", 2, 4 * x.nbytes),
    ]
    assert "def my__slow(ctx, x, *, factor): ..." in str(found)
    for each in found.missing:
        exec(each.stub.replace("...", "return x"), {"opreg": registry, "__name__": __name__})
    assert registry.coverage(model, x, backend="xpu", repeats=2).is_complete


def test_coverage_says_what_stayed_in_torch():
    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.special.i0(x.relu())

    found = opreg.coverage(Model(), torch.ones(3), backend="xpu")
    assert (found.native, found.is_complete) == (1, False)
    assert "i0" in found.in_torch[0].op
    assert not opreg.coverage(int, backend="cpu").is_complete


def test_a_kernel_is_checked_on_the_calls_of_a_model(registry, rng):
    weight = opreg.constant(rng.standard_normal((300, 7), np.float32))

    def model(x):
        for rows in (x, x, x[:3]):
            registry.dispatch("matmul", rows, weight)
        registry.dispatch("matmul", x.astype("d"), weight.to(dtype="d"))
        x[...] = 0

    x = rng.standard_normal((211, 300), np.float32)
    given = x.copy()
    (calls,) = registry.record(model, x).values()
    assert [call.inputs[0].shape for call in calls] == [(211, 300), (3, 300), (211, 300)]
    assert np.array_equal(calls[0].inputs[0], given)
    assert calls[0].inputs[1].spec.constant

    def check(name, function):
        registry.register_kernel("matmul", "cpu", dtypes=["f"], name=name)(function)
        return check_kernel("matmul", "cpu", name, registry=registry, samples=calls)

    checked = check("right", lambda ctx, x, y, **attrs: x[:, ::-1] @ y[::-1])
    assert (checked, checked.declined) == (2, 1)
    with pytest.raises(AssertionError, match=r"float32\[211, 300\]") as failure:
        check("wrong", lambda ctx, x, y, **attrs: x @ y + (len(x) == 211))
    assert len(str(failure.value)) < 3000


def test_the_commands_take_a_private_registry(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import opreg\nown = opreg.Registry()\ntwice = own.define_op('twice')(lambda x: 2 * x)\n"
        "own.register_kernel('twice', 'cpu', dtypes=['f'])(lambda ctx, x: x + x)"
    )

    def command(*words):
        argv = [sys.executable, "-m", "opreg", "--registry", "mine.py:own", *words, "--json"]
        done = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
        return done.returncode, json.loads(done.stdout)

    assert command("check", "twice", "--quick")[1][0]["calls"] > 0
    plugin = "-p", "opreg.testing.plugin", "--opreg-backend", "cpu", "--opreg-registry", "mine:own"
    assert "1 passed" in run(sys.executable, "-m", "pytest", *plugin, "-k", "twice", cwd=tmp_path)
    code, found = command("coverage", "mine.py:twice", "4", "--backend", "xpu")
    assert (code, found["missing"][0]["op"]) == (1, "twice")
    code, found = command("profile", "mine.py:twice", "4", "--save", "report.html")
    assert (code, found["steps"][0]["backend"]) == (0, "cpu")
    assert found["steps"][0]["least_time"] > 0
    assert "twice" in (tmp_path / "report.html").read_text()


def test_a_path_is_no_model():
    with pytest.raises(opreg.InvalidTypeError, match=r"opreg\.load returns, got 'model\.onnx'"):
        opreg.coverage("model.onnx", backend="cpu")
