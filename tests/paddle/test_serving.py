"""A loaded model among threads, processes and tools."""

import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from paddle_models import MODELS, assert_close, recorded
from processes import run

import opreg


@pytest.mark.parametrize(("name", "backend"), [("db_detector", "onednn"), ("text_encoder", "cpu")])
def test_threads_share_a_model_from_its_first_call(name, backend, rng):
    model, (inputs, outputs) = opreg.load(MODELS / name, backend=backend), recorded(name)
    batches = [rng.integers(0, 2, rng.integers(1, 5)) for _ in range(48)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda rows: model(*(x[rows] for x in inputs)), batches))
    for rows, result in zip(batches, results, strict=True):  # and no later call overwrote one
        assert_close(result, [y[rows] for y in outputs])


def test_a_pickle_runs_in_another_process_without_the_files_or_a_framework(tmp_path):
    folder = shutil.copytree(MODELS / "resnet_vd_legacy", tmp_path / "model")
    model, (inputs, outputs) = opreg.load(folder, backend="onednn"), recorded("resnet_vd_legacy")
    model(*inputs)
    shutil.rmtree(folder)
    (tmp_path / "job").write_bytes(pickle.dumps((model, inputs)))
    script = """if True:
        import pickle, sys
        sys.modules.update(dict.fromkeys(["paddle", "torch", "onnx", "onnxruntime"]))
        model, inputs = pickle.load(open("job", "rb"))
        pickle.dump((model.backend, model(*inputs)), open("result", "wb"))"""
    run(sys.executable, "-c", script, cwd=tmp_path)
    backend, results = pickle.loads((tmp_path / "result").read_bytes())
    assert backend == "onednn"
    assert_close(results, outputs)


def test_a_failed_call_leaves_the_model_sound():
    model, (inputs, outputs) = opreg.load(MODELS / "text_encoder"), recorded("text_encoder")
    for _ in range(3):
        assert_close(model(*inputs), outputs)
        with pytest.raises(opreg.InvalidArgumentError, match="embedding"):
            model(inputs[0] + 1000, inputs[1])


def test_a_trace_shows_the_kernels_that_explain_names():
    model, (inputs, _) = opreg.load(MODELS / "crnn_lstm"), recorded("crnn_lstm")
    for _ in range(3):
        model(*inputs)
    with opreg.trace() as trace:
        model(*inputs)
    assert [call.op for call in trace.calls] == [row.op for row in model.explain(*inputs).rows]


def test_compare_sees_each_layer():
    model, (inputs, _) = opreg.load(MODELS / "db_detector", backend="cpu"), recorded("db_detector")
    found = opreg.compare(model, *inputs, backends=["cpu", "onednn"])
    assert found.first_divergence is None
    assert "conv2d_transpose" in [call.op for call in found.calls]
    assert any(call.kernels[0] != call.kernels[1] for call in found.calls)


def test_a_tuned_model_gives_the_same_results(registry, tmp_path):
    model, (inputs, outputs) = registry.load(MODELS / "text_encoder"), recorded("text_encoder")
    tuning = registry.tune(model, *inputs)
    tuning.save(tmp_path / "tuned.yaml")
    registry.load_config(tmp_path / "tuned.yaml")
    assert tuning.tuned_time > 0
    assert_close(model(*inputs), outputs)
