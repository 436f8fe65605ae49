from itertools import combinations

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.quantization import Noise
from opreg.quantization.search import fewest_in_float


@pytest.fixture
def chain(rng):
    """Four linear layers. A huge channel, which the third ignores, ruins that one's input."""
    weights = rng.standard_normal((4, 32, 32), np.float32) / 6
    weights[1, :, 0] *= 300
    weights[2, 0] = 0
    constants = list(map(opreg.constant, weights))

    def run(x, depth=4):
        for weight in constants[:depth]:
            x = ops.linear(x, weight)
        return x

    return opreg.capture(run)


def test_the_report_agrees_with_errors_measured_from_outside(chain, rng, error, tmp_path):
    x = rng.standard_normal((64, 32), np.float32)
    quantized = opreg.quantize(chain, [x], calibration="minmax")
    report = quantized.report([x[:32], x[32:]])
    assert [layer.name for layer in report.layers] == quantized.layers
    assert report.output.error == pytest.approx(error(quantized(x), chain(x)), rel=1e-3)
    assert report.layers[-1].accumulated.snr == pytest.approx(report.output.snr, abs=0.01)
    for depth, layer in enumerate(report.layers, 1):
        only = quantized.keeping_float(set(quantized.layers) - {layer.name})
        assert layer.alone.error == pytest.approx(error(only(x, depth), chain(x, depth)), rel=1e-3)
    assert [layer.alone.snr < 20 for layer in report.layers] == [False, False, True, False]
    assert all(40 < layer.weights.snr < 50 for layer in report.layers)
    assert f"| {report.layers[2].alone.snr:.1f}" in str(report)
    report.plot(tmp_path / "loss.png")
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("mode", ["static", "dynamic", "weights"])
def test_every_mode_has_a_report(encoder, rng, error, mode):
    model, ids = opreg.load(encoder()), rng.integers(1024, size=(2, 16))
    quantized = opreg.quantize(model, [ids], mode=mode)
    report = quantized.report([ids] * 3)
    assert report.output.error == pytest.approx(error(quantized(ids)[0], model(ids)[0]), rel=0.02)
    assert all(30 < layer.accumulated.snr <= layer.alone.snr + 0.01 for layer in report.layers)


def test_the_search_finds_the_layer_that_does_the_harm(chain, rng):
    samples = [rng.standard_normal((64, 32), np.float32)]
    quantized = opreg.quantize(chain, samples, calibration="minmax")
    assert quantized.search(samples, max_error=10) == []
    assert quantized.search(samples, max_error=0.03) == ["linear#3"]
    assert quantized.keeping_float(["linear#3"]).report(samples).output.error <= 0.03
    assert sorted(quantized.search(samples, max_error=0)) == quantized.layers
    with pytest.raises(opreg.InvalidArgumentError, match="an error from 0 up"):
        quantized.search(samples, max_error=np.nan)


def test_where_noise_adds_up_no_smaller_set_would_do(rng):
    for _ in range(20):
        noise = dict(zip("abcdefg", rng.lognormal(0, 2, 7), strict=True))

        def error_of(kept, noise=noise):
            return sum(value for name, value in noise.items() if name not in kept)

        bound = rng.uniform(0, error_of(()))
        kept = fewest_in_float(list(noise), error_of, bound)
        assert error_of(kept) <= bound
        assert all(error_of(fewer) > bound for fewer in combinations(noise, len(kept) - 1))


@pytest.mark.parametrize(
    ("got", "want", "snr"),
    [
        ([11, -np.inf], [10, -np.inf], 20),
        ([0], [0], np.inf),
        ([1], [0], -np.inf),
        ([np.nan], [1], -np.inf),
        ([1, 1], [1], -np.inf),
    ],
)
def test_noise_at_the_edges(got, want, snr):
    (noise := Noise()).add(got, want)
    assert noise.snr == pytest.approx(snr)
