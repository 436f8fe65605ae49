"""The pretrained ResNet-50 on the device."""

import importlib
from pathlib import Path

import numpy as np
import pytest
import torch

import opreg
from benchmarks.torch_models import ResNet
from opreg.backends import xpu
from opreg.backends.xpu.quantization import load_ranges, save_ranges


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("quantize")


def test_int16_stays_on_the_device_and_agrees_with_torch(example):
    weights, batch = example.load_weights(), example.photograph("chelsea")
    model = example.ResNet50(weights)
    xpu.reset_statistics()
    with opreg.use("xpu"), opreg.trace() as trace:
        got = model(batch).numpy()[0].astype(np.float64)
    with torch.no_grad():
        want = ResNet(weights)(torch.from_numpy(batch)).numpy()[0].astype(np.float64)
    assert {call.backend for call in trace.calls} == {"xpu"}
    assert xpu.statistics().bytes_copied_out == 4 * 1000
    assert example.cosine(got, want) >= 0.99999
    assert example.cosine(got - got.mean(), want - want.mean()) >= 0.99999


def test_the_int8_example_by_hand(example, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(example, "EVALUATION", ["chelsea"])
    example.main(plot=tmp_path / "error.png", save=tmp_path / "ranges.json")
    lines = capsys.readouterr().out.splitlines()
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "|" in line]
    rows = {name: others for name, *others in cells}
    assert float(rows["chelsea"][0]) >= 0.9987
    assert rows["chelsea"][2:] == ["Egyptian cat", "Egyptian cat"]
    assert sum(name.startswith(("stem", "stage")) for name in rows) == 53
    assert len(load_ranges(tmp_path / "ranges.json")) == 2 * 53 + 1


def test_the_example_refuses_the_ranges_of_another_model(example, tmp_path):
    save_ranges(tmp_path / "ranges.json", {"conv1": 1.0})
    with pytest.raises(SystemExit, match="not ResNet-50's"):
        example.main(plot=tmp_path / "error.png", load=tmp_path / "ranges.json")
