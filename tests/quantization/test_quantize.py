import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg import ops


def linear_model(weight, bias=None):
    weight, bias = opreg.constant(weight), None if bias is None else opreg.constant(bias)
    return opreg.capture(lambda x: ops.linear(x, weight, bias))


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("calibration", ["minmax", "percentile", "mse"])
def test_a_static_model_is_close_on_unseen_sizes(
    convnet, images, rng, error, calibration, symmetric
):
    model = opreg.load(convnet())
    x = rng.standard_normal((3, 3, 10, 14), np.float32)
    (want,) = model(x)
    quantized = opreg.quantize(model, iter(images), calibration=calibration, symmetric=symmetric)
    assert quantized.layers == ["stem", "depthwise", "wide", "shortcut", "padded", "head"]
    results = [quantized(x=x)[0].numpy() for _ in range(3)]
    assert 1e-4 < error(results[0], want) < 0.02
    np.testing.assert_array_equal(results[0], results[2])
    np.testing.assert_array_equal(model(x)[0], want)
    assert quantized.explain(x).graph is quantized.explain(images[0]).graph


def test_static_arithmetic_is_that_of_the_definition(rng):
    weight, x = rng.standard_normal((2, 32, 32), np.float32)
    quantized = opreg.quantize(linear_model(weight), [x], calibration="minmax")
    step, steps = np.ptp(x) / np.float32(255), np.abs(weight).max(0) / np.float32(127)
    zero = np.rint(-x.min() / step)
    rounded = (np.clip(np.rint(x / step) + zero, 0, 255) - zero) * step
    want = rounded @ (np.rint(weight / steps) * steps)
    np.testing.assert_allclose(quantized(x), want, atol=1e-4)


def test_the_bias_makes_up_for_the_mean_error_of_the_weights(rng):
    weight = rng.standard_normal((256, 16), np.float32)
    x = rng.uniform(4, 5, (500, 256)).astype(np.float32)
    got = opreg.quantize(linear_model(weight, np.zeros(16, np.float32)), [x])(x).numpy()
    uncorrected = opreg.quantize(linear_model(weight), [x])(x).numpy()
    shifts = [np.abs((each - x @ weight).mean(0)).mean() for each in (got, uncorrected)]
    assert shifts[0] < shifts[1] / 20


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({"mode": "dynamic"}, 0.015),
        ({"mode": "weights"}, 0.012),
        ({"mode": "weights", "block_size": 16}, 0.012),
        ({"mode": "weights", "bits": 4}, 0.07),
        ({"mode": "weights", "bits": 4, "block_size": 0}, 0.1),
    ],
    ids=str,
)
def test_modes_that_need_no_samples(encoder, rng, error, settings, bound):
    model = opreg.load(encoder())
    quantized = opreg.quantize(model, **settings)
    for shape in ((2, 9), (1, 1)):
        ids = rng.integers(1024, size=shape)
        assert bound / 5 < error(quantized(ids)[0], model(ids)[0]) < bound
    assert quantized.layers == ["table", "up", "down"]


def test_the_head_over_a_vocabulary_keeps_8_bits(rng, error):
    weight, x = rng.standard_normal((32, 4096), np.float32), rng.standard_normal((2, 32), "f")
    assert error(opreg.quantize(linear_model(weight), mode="weights", bits=4)(x), x @ weight) < 0.01


def test_a_captured_function_keeps_its_arguments_and_its_results(rng, error):
    filter = opreg.constant(rng.standard_normal((8, 8, 3, 3), np.float32) / 8)

    @opreg.capture
    def block(x, *, activation):
        convolved = ops.conv2d(x, filter, paddings=1, data_format="NHWC")
        y = ops.fused_conv2d(convolved, filter, None, x, 1, 1, data_format="NHWC")
        return {"y": getattr(ops, activation)(y)}

    samples = [{"x": x, "activation": "relu"} for x in rng.standard_normal((4, 2, 9, 7, 8), "f")]
    quantized = opreg.quantize(block, samples)
    assert quantized.layers == ["conv2d#1", "conv2d#2"]
    x = rng.standard_normal((1, 5, 5, 8), np.float32)
    first, second = (quantized(x, activation="swish")["y"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert 1e-3 < error(first, block(x, activation="swish")["y"]) < 0.03


def test_models_within_a_function_do_not_share_ranges(rng, error):
    first, second = (linear_model(rng.standard_normal((16, 16), "f") * 100) for _ in range(2))
    x = rng.standard_normal((64, 16), np.float32)
    assert error(opreg.quantize(lambda x: second(first(x)), [x])(x), second(first(x))) < 0.02


def test_a_branch_that_calibration_never_took_stays_in_float(rng):
    weights = [opreg.constant(each) for each in rng.standard_normal((2, 8, 8), np.float32)]
    model = opreg.capture(lambda x, which: ops.linear(x, weights[which]))
    x = rng.standard_normal((4, 8), np.float32)
    quantized = opreg.quantize(model, [(x, 0)])
    with pytest.warns(opreg.ConfigWarning, match="stay in float"):
        np.testing.assert_allclose(quantized(x * 50, 1), model(x * 50, 1), rtol=1e-5, atol=1e-4)


def test_layers_stay_in_float_by_rule_and_by_name(convnet, images, registry, configure):
    configure("quantization: {keep_float: [linear, 's*', of_another_model]}")
    quantized = registry.quantize(registry.load(convnet()), images, keep_float=["wide"])
    assert quantized.layers == ["depthwise", "padded"]
    assert quantized.keeping_float("last").layers == ["depthwise"]
    with pytest.raises(opreg.InvalidArgumentError, match="did you mean 'last'"):
        quantized.keeping_float(["lats"])


def test_it_pickles_and_its_recipe_restores_it(convnet, images, tmp_path):
    quantized = opreg.quantize(opreg.load(path := convnet()), images, keep_float=["head"])
    quantized.save(tmp_path / "recipe.json")
    restored = opreg.quantize(opreg.load(path), recipe=tmp_path / "recipe.json")
    for twin in (restored, pickle.loads(pickle.dumps(quantized))):
        np.testing.assert_array_equal(twin(images[0])[0], quantized(images[0])[0])


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 1', '"version": 2', "version"),
        ('"static"', '"stattic"', "mode"),
        ('"bits": 8', '"bits": 4', "for the mode 'weights'"),
        ('"means": "', '"means": "AAAA', "means"),
        ('"means": "', '"means": "AAAAAAAAAAAAAAAA', "means"),
        ('"input": [', '"input": [1e99, ', "input"),
        ("}", "", "recipe"),
    ],
)
def test_a_damaged_recipe_is_refused(rng, tmp_path, old, new, complaint):
    weight, x = rng.standard_normal((2, 8, 8), np.float32)
    model, path = linear_model(weight, weight[0]), tmp_path / "recipe.json"
    opreg.quantize(model, [x]).save(path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(opreg.OpregError, match=complaint):
        opreg.quantize(model, [x], recipe=path)


def test_the_tools_see_the_quantised_model(convnet, images):
    quantized = opreg.quantize(opreg.load(convnet()), images)
    assert "conv2d_int8" in str(opreg.profile(quantized, images[0]))
    assert "conv2d_int8" in str(opreg.compare(quantized, images[0], backends=["cpu", "onednn"]))


def test_threads_run_the_float_and_the_quantised_model_at_once(convnet, images):
    model = opreg.load(convnet())
    models = [model, opreg.quantize(model, images)] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: each(images[0])[0].numpy(), models))
    for each, got in zip(models, results, strict=True):
        np.testing.assert_allclose(got, each(images[0])[0], rtol=1e-5, atol=1e-6)
    assert not np.allclose(*results[:2], rtol=1e-4)


def test_its_graphs_go_with_it(convnet, images):
    quantized = opreg.quantize(model := opreg.load(convnet()), images)
    graph = weakref.ref(quantized.explain(images[0]).graph)
    del quantized
    gc.collect(), gc.collect()
    assert model and graph() is None


@pytest.mark.parametrize("size", [0, 1e-30])
def test_a_dead_channel_keeps_its_bias(rng, size):
    filter, bias = rng.standard_normal((4, 3, 1, 1), np.float32), np.float32([0.3, -7.7, 0, 1])
    filter[1:3] *= size
    constants = opreg.constant(filter), opreg.constant(bias)
    x = rng.standard_normal((1, 3, 5, 5), np.float32)
    got = opreg.quantize(opreg.capture(lambda x: ops.fused_conv2d(x, *constants)), [x])(x).numpy()
    np.testing.assert_allclose(got[0, 1:3, 0, 0], bias[1:3], rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("settings", [{}, {"mode": "dynamic"}, {"mode": "weights", "bits": 4}])
@pytest.mark.parametrize("value", [3.0, -1e-3])
def test_a_constant_input_and_a_column_of_zeros(settings, value):
    weight, x = np.float32([[1, 0, -2]] * 8), np.full((2, 8), value, np.float32)
    got = opreg.quantize(linear_model(weight), [x], **settings)(x)
    np.testing.assert_allclose(got, x @ weight, rtol=1e-5)


ONES = np.ones((2, 8), np.float32)


@pytest.mark.parametrize(
    ("samples", "settings", "complaint"),
    [
        (None, {}, "expected samples to calibrate on"),
        ([], {}, "at least one sample"),
        ({"x": ONES}, {}, "as an iterable"),
        ([ONES, ONES * np.nan], {}, "sample 1 brings NaN or infinity to the layer linear#1"),
        ([ONES * np.inf], {}, "NaN or infinity"),
        ([ONES * 0], {}, "nothing but zeros"),
        ([ONES], {"mode": "int8"}, "mode"),
        ([ONES], {"bits": 4}, "for the mode 'weights'"),
        ([ONES], {"mode": "weights", "bits": 3}, "bits"),
        ([ONES], {"mode": "weights", "block_size": -1}, "block_size"),
        ([ONES], {"calibration": "min-max"}, "did you mean 'minmax'"),
        ([ONES], {"percentile": 0.99}, "percentile above 50"),
        ([ONES], {"keep_float": [3]}, "names of layers"),
    ],
)
def test_bad_arguments_are_named(samples, settings, complaint):
    with pytest.raises(opreg.OpregError, match=complaint):
        opreg.quantize(linear_model(ONES.T), samples, **settings)


def test_what_cannot_be_quantised_says_so():
    weight = ONES.T.copy()
    for model in (opreg.capture(lambda x: ops.linear(x, weight)), np.abs):
        with pytest.raises(opreg.InvalidArgumentError, match="found no layer"):
            opreg.quantize(model, [ONES])
    with pytest.raises(opreg.InvalidArgumentError, match="linear#1: its weights hold NaN"):
        opreg.quantize(linear_model(weight * np.nan), [ONES], mode="weights")
    with pytest.raises(opreg.InvalidTypeError, match="expected a float model"):
        opreg.quantize(opreg.quantize(linear_model(weight), [ONES]), [ONES])


def test_a_terminal_gets_a_progress_bar(monkeypatch, capsys):
    opreg.quantize(linear_model(ONES.T), [ONES])
    assert not capsys.readouterr().err
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    opreg.quantize(linear_model(ONES.T), [ONES])
    assert "Calibrating" in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["onednn", "cpu", "xpu"])
def test_values_stay_in_8_bits_between_layers(convnet, images, error, backend):
    model = opreg.load(convnet())
    quantized = opreg.quantize(model, images, symmetric=backend == "xpu")
    with opreg.use(backend), opreg.options(fallback="allow"):
        rows = [row for row in quantized.explain(images[0]).rows if row.kernel]
        (got,) = quantized(images[0])
    layers = ["quantize_linear", "conv2d_int8", "pool", *["conv2d_int8"] * 4]
    assert [(row.op, row.kernel.backend) for row in rows[:7]] == [(op, backend) for op in layers]
    assert all("int8[" in row.result for row in rows[:6]) and rows[-1].op == "linear_int8"
    assert error(got, model(images[0])[0]) < 0.02


@pytest.mark.parametrize(
    ("settings", "op"),
    [({"mode": "dynamic"}, "linear_int8"), ({"mode": "weights", "bits": 4}, "linear_weight_only")],
)
def test_a_graph_holds_no_float_weights(encoder, settings, op):
    found = opreg.quantize(opreg.load(path := encoder()), **settings).explain(np.int64([[1, 2]]))
    assert [row.op for row in found.rows].count(op) == 2
    assert sum(x.spec.nbytes for x in found.graph.constants.values()) < 0.27 * path.stat().st_size
