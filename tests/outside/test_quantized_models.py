"""Pretrained models in int8, on inputs that calibration did not see."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import opreg
from benchmarks import quantization_error


def test_resnet_50_on_xpu_keeps_a_centred_cosine_of_98_percent(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    with opreg.trace() as trace:
        importlib.import_module("quantize").main(plot=tmp_path / "error.png")
    verdicts = re.findall(
        r"\| [01]\.\d{5} +\| ([01]\.\d{5}) +\|(.*)\|(.*)\|", capsys.readouterr().out
    )
    assert len(verdicts) == 4
    for centred, exact, rounded in verdicts:
        assert float(centred) >= 0.98 and exact.strip() == rounded.strip()
    on_chip = [call.op for call in trace.calls if call.backend == "xpu"]
    assert on_chip.count("conv2d_int8") == 4 * 53


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_minilm_and_its_file_stay_close(tmp_path, mode):
    path = hf_hub_download(quantization_error.MINILM, "onnx/model.onnx")
    texts = quantization_error.passages()
    samples, unseen = texts[:16], texts[32:40]
    quantized = opreg.quantize(opreg.load(path), samples, mode=mode)
    quantized.save(saved := tmp_path / "int8.onnx")
    want = quantization_error.outputs(path, unseen)
    ours = np.concatenate([quantized(**feed)[0].numpy() for feed in unseen])
    for got in (ours, quantization_error.outputs(saved, unseen)):
        assert np.linalg.norm(got - want) < 0.09 * np.linalg.norm(want)
