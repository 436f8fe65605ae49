import os

import numpy as np
import pytest
import torch

import opreg
from opreg import ops
from opreg.backends.xpu import quantization as q

FILTER = np.float32([[1, -4], [0, 0], [0.01, 0.005]])[..., None, None]


@torch.no_grad()
def test_folding_agrees_with_torch():
    torch.manual_seed(0)
    conv, norm = torch.nn.Conv2d(3, 5, 3), torch.nn.BatchNorm2d(5, eps=0.1).eval()
    statistics = norm.running_mean, norm.running_var, norm.weight, norm.bias
    for each in statistics:
        each.uniform_(0.2, 2)
    x = torch.randn(2, 3, 6, 6)
    filter, bias = q.fold_batch_norm(conv.weight, *statistics, 0.1, conv.bias)
    got = ops.fused_conv2d(x, filter, bias, backend="reference")
    np.testing.assert_allclose(got.numpy(), norm(conv(x)).numpy(), atol=1e-5)


def test_folding_without_scale_and_bias():
    filter, bias = q.fold_batch_norm(FILTER, [2, 4, 6], [4, 4, 4], epsilon=0)
    np.testing.assert_array_equal(filter, FILTER / 2)
    assert bias.tolist() == [-1, -2, -3]


def test_weights_per_tensor_in_int16_by_default():
    filter, filter_max, scale_max = q.quantize_weights(FILTER)
    assert filter.dtype == np.int16
    assert filter.numpy().ravel().tolist() == [8192, -32767, 0, 0, 82, 41]
    assert (filter_max.numpy().tolist(), scale_max) == ([4] * 6, None)


def test_weights_per_channel_keep_small_and_dead_channels():
    filter, filter_max, scale_max = q.quantize_weights(FILTER, "int8", per_channel=True)
    assert filter.numpy().ravel().tolist() == [32, -127, 0, 0, 127, 64]
    assert filter_max.numpy().tolist() == [1] * 6
    np.testing.assert_array_equal(scale_max.numpy(), np.float32([4, 0, 0.01]))


def test_ranges_are_calibrated_saved_and_loaded(tmp_path):
    samples = np.float32([[0.1, -5], [0.3, 0]])
    ranges = q.calibrate(lambda x: {"in": x, 'é "out"': ops.relu(x, backend="xpu")}, samples)
    q.save_ranges(tmp_path / "ranges.json", ranges)
    for each in (ranges, q.load_ranges(tmp_path / "ranges.json")):
        found = {name: maxima.numpy().tolist() for name, maxima in each.items()}
        assert found == {"in": [5] * 6, 'é "out"': [float(samples[1, 0])] * 6}


def test_calibration_may_clip_as_that_of_any_model_does():
    x = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)

    def found(*method):
        return q.calibrate(lambda x: {"x": x}, [x], *method)["x"].numpy().max()

    assert found("percentile", 99) == pytest.approx(np.percentile(abs(x), 99), rel=0.01)
    assert found("percentile", 99) < found("mse") < found() == abs(x).max()


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    path = tmp_path / "ranges.json"
    q.save_ranges(path, {"a": 1.0})
    with pytest.raises(opreg.InvalidArgumentError, match="in a, got nan"):
        q.save_ranges(path, {"a": np.nan})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        q.save_ranges(path, {"a": 2.0})
    assert list(tmp_path.iterdir()) == [path]
    assert q.load_ranges(path)["a"].numpy().max() == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (b'{"ranges": {}}', "missing required field `version`"),
        (b'{"version": 2, "ranges": {}}', r"\$.version"),
        (b'{"version": 1, "ranges": {"a": -1}}', ">= 0"),
        (b'{"version": 1, "ranges": {"a": 1e39}}', "<="),
        (b'{"version": 1, "ranges": {"a": "1"}}', "got `str`"),
        (b'{"version": 1, "ranges": {"\xff": 1}}', "(?i:utf-8)"),
    ],
)
def test_bad_files(content, cause, tmp_path):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(opreg.InvalidArgumentError, match=f"bad.json.*{cause}"):
        q.load_ranges(tmp_path / "bad.json")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: q.quantize_weights(FILTER, "int32"), "int16 or int8"),
        (lambda: q.quantize_weights(FILTER[0]), "a filter"),
        (lambda: q.quantize_weights(FILTER * np.nan), "NaN"),
        (lambda: q.fold_batch_norm(FILTER, [0, 0], [1, 1, 1]), "mean of shape"),
        (lambda: q.fold_batch_norm(FILTER, [0, 0, 0], [1, -1, 1]), "variance"),
        (lambda: q.calibrate(lambda x: {"a": x}, []), "got none"),
        (lambda: q.calibrate(lambda x: {"a": x}, [1.0, np.inf]), "infinity in a"),
        (lambda: q.calibrate(lambda x: x, [FILTER]), "a mapping"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(opreg.InvalidArgumentError, match=message):
        mistake()
