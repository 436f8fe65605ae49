"""Channels of very different sizes, which only the calibration "mse" evens out."""

import numpy as np
import onnxruntime
import pytest

import opreg


def uneven_convolutions(file, between, groups, batch=24):
    """The second reads the loud channel of the first with small weights."""
    first, bias, second = (
        file.random(16, 4, 3, 3),
        file.random(16),
        file.random(8, 16 // groups, 1, 1),
    )
    first[0] *= 60
    second[: 8 // groups, 0] /= 60
    hidden = file("Conv", "x", first, bias, name="first")
    for op in between:
        hidden = file(op, hidden, **{"kernel_shape": [2, 2]} if op == "MaxPool" else {})
    y = file("Conv", hidden, second, name="second", group=groups)
    return file.save({"x": (np.float32, ["n", 4, 8, 8])}, y, 4), (batch, 4, 8, 8)


def uneven_products(file):
    first, seconds = file.random(16, 32), [file.random(32, 8) for _ in range(2)]
    first[:, 0] *= 60
    for each in seconds:
        each[0] /= 60
    hidden = file("MatMul", "x", first, name="first")
    y = file("Add", *(file("MatMul", hidden, each) for each in seconds))
    return file.save({"x": (np.float32, ["n", 16])}, y, 2), (256, 16)


@pytest.fixture
def errors(rng, error, tmp_path):
    """With "mse" and with "minmax". Every way of running the former agrees."""

    def measure(path, shape, **settings):
        model, (*samples, x) = opreg.load(path), rng.standard_normal((9, *shape), np.float32)
        (want,), quantized = model(x), opreg.quantize(model, samples, **settings)
        lost = error(got := quantized(x)[0], want)
        quantized.save(saved := tmp_path / "int8.onnx")
        assert error(onnxruntime.InferenceSession(saved).run(None, {"x": x})[0], got) < lost / 4
        quantized.save(recipe := tmp_path / "recipe.json")
        np.testing.assert_array_equal(opreg.quantize(model, recipe=recipe)(x)[0], got)
        first = quantized.report([x]).layers[0]
        assert first.alone.error < 0.03 and first.accumulated.error < 0.03
        plain = error(opreg.quantize(model, samples, calibration="minmax", **settings)(x)[0], want)
        for name in quantized.layers:
            assert error(quantized.keeping_float([name])(x)[0], want) < 1.5 * plain
        return lost, plain

    return measure


@pytest.mark.parametrize(
    ("between", "groups"), [([], 1), (["Relu", "MaxPool"], 1), (["LeakyRelu"], 4)], ids=str
)
def test_quiet_channels_are_amplified(file, errors, between, groups):
    ours, plain = errors(*uneven_convolutions(file, between, groups))
    assert ours < plain / 2


def test_few_pixels_do_not_show_which_channels_are_quiet(file, rng, error):
    path, shape = uneven_convolutions(file, ["Relu"], 1, batch=4)
    model, (*samples, x) = opreg.load(path), rng.standard_normal((9, *shape), np.float32)
    ours, plain = (opreg.quantize(model, samples, calibration=way) for way in ("mse", "minmax"))
    (want,) = model(x)
    assert error(ours(x)[0], want) == pytest.approx(error(plain(x)[0], want), rel=0.3)


def test_no_gain_crosses_an_activation_that_it_would_change(file, errors):
    ours, plain = errors(*uneven_convolutions(file, ["HardSwish"], 1))
    assert ours == pytest.approx(plain, rel=0.3)


def test_a_few_samples_of_sparse_features_leave_the_range_wide(rng, error):
    weight = opreg.constant(rng.standard_normal((64, 8), np.float32))
    features = rng.uniform(0, 1, (64, 64)).astype(np.float32) + 20 * np.eye(64, dtype=np.float32)
    model = opreg.capture(lambda x: x @ weight)
    assert error(opreg.quantize(model, [features[:6]])(features), model(features)) < 0.03


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_huge_channels_are_attenuated(file, errors, mode):
    ours, plain = errors(*uneven_products(file), mode=mode)
    assert ours < plain / 3
