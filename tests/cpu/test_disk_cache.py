"""The cache of compiled loops, on a small package around a copy of the backend's `jit.py`."""

import importlib
import shutil
import sys

import numba
import numpy as np
import pytest

from opreg.backends.cpu import jit

HELPER = """
from .jit import inline

@inline
def value():
    return {}
"""

LOOP = """
from .helper import value
from .jit import Loop

@Loop
def assign(start, stop, out):
    out[start] = value()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    folder = tmp_path / "loops"
    folder.mkdir()
    shutil.copy(jit.__file__, folder)
    (folder / "helper.py").write_text(HELPER.format(1))
    (folder / "loop.py").write_text(LOOP)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(numba.config, "DEBUG_CACHE", 1)
    monkeypatch.setattr("numba.core.config.reload_config", lambda: None)
    set_home(monkeypatch, tmp_path / "home")
    return folder


def set_home(monkeypatch, path):
    for variable in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(path))


@pytest.fixture
def run(package, capsys):
    """Imports the package afresh. Returns the loop's result and what numba did with its code."""

    def run():
        out = np.zeros(1)
        importlib.import_module("loops.loop").assign(1, 1, out)
        for name in ("loops", "loops.jit", "loops.helper", "loops.loop"):
            del sys.modules[name]
        log = capsys.readouterr().out
        return out[0], [action for action in ("loaded", "saved") if f"data {action}" in log]

    return run


def test_a_change_to_a_helper_in_another_file_is_seen(package, run):
    assert run() == (1, ["saved"])
    assert run() == (1, ["loaded"])
    (package / "helper.py").write_text(HELPER.format(2))
    assert run() == (2, ["saved"])


def test_an_index_from_other_sources_is_not_unpickled(package, run):
    run()
    [index] = package.glob("__pycache__/*.nbi")
    index.write_bytes(index.read_bytes().replace(b"numba.core.types", b"numba.core.gone_"))
    (package / "helper.py").write_text(HELPER.format(2))
    assert run() == (2, ["saved"])


def test_folders_that_cannot_be_written_to(package, run, monkeypatch):
    (package / "__pycache__").touch()  # a file in the way stops even root
    assert run() == (1, ["saved"])
    assert run() == (1, ["loaded"])
    set_home(monkeypatch, package / "__pycache__")
    assert run() == (1, [])


DAMAGES = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "garbage": lambda data: data[::-1],
    "zeros inside": lambda data: data[: len(data) // 4] + bytes(64) + data[len(data) // 4 + 64 :],
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_replaced(package, run, suffix, damage):
    run()
    [file] = package.glob(f"__pycache__/*.{suffix}")
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    value, actions = run()
    assert (value, actions[-1]) == (1, "saved")
    assert run() == (1, ["loaded"])
