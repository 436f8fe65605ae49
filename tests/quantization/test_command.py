import numpy as np
import pytest
from typer.testing import CliRunner

import opreg
from opreg.cli.commands import app


def quantize(*words):
    return CliRunner().invoke(app, ["quantize", *map(str, words)], catch_exceptions=False).output


def test_samples_from_files_meet_a_stated_error(convnet, images, tmp_path, error):
    path, out, plot = convnet(), tmp_path / "int8.onnx", tmp_path / "loss.svg"
    np.save(first := tmp_path / "a.npy", images[0])
    np.savez(second := tmp_path / "b.npz", x=images[1])
    printed = quantize(path, first, second, "--save", out, "--max-error", 0.004, "--plot", plot)
    assert "Kept in float: head" in printed and "The outputs are off by 0." in printed
    x = np.concatenate(images[:2])
    assert 1e-4 < error(opreg.load(out)(x)[0], opreg.load(path)(x)[0]) <= 0.004
    assert "<svg" in plot.read_text()


def test_no_file_is_replaced(encoder, tmp_path):
    before = (path := encoder()).read_bytes()
    with pytest.raises(opreg.InvalidArgumentError, match="exists already"):
        quantize(path, "--mode", "weights", "--save", path)
    assert path.read_bytes() == before
    assert "Saved" in quantize(path, "--mode", "weights", "--save", tmp_path / "int8.onnx")
