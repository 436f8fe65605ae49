"""The commands that take a model's file."""

import json
import sys

import numpy as np
import pytest
from paddle_models import MODELS, assert_close, recorded
from processes import run

ENCODER, RECOGNISER = str(MODELS / "text_encoder"), str(MODELS / "crnn_lstm")


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (ids, mask), outputs = recorded("text_encoder")
    np.save("ids.npy", ids)
    np.save("mask.npy", mask)
    np.savez("named.npz", mask=mask, other=0, ids=ids)
    np.savez("ordered.npz", ids, mask)
    np.savez("outputs.npz", *outputs)
    return outputs


def test_inspect_shows_the_ports_and_with_sizes_the_kernels(here):
    code, out, _ = here("inspect", ENCODER)
    assert code == 0 and "mask: int64[?, ?]" in out and "attention" not in out
    found = json.loads(here("inspect", ENCODER, "1x4", "--backend", "cpu", "--json")[1])
    assert found["outputs"][1] == {"name": "fetch_name_1", "dtype": "float32", "shape": [None, 32]}
    assert "packed_attention" in [step["op"] for step in found["steps"]]


@pytest.mark.parametrize(
    "words", ["ids.npy mask.npy", "mask=mask.npy ids.npy", "named.npz", "ordered.npz"]
)
def test_run_reads_arrays_and_saves_the_outputs(words, files, here):
    assert here("run", ENCODER, *words.split(), "--save", "out.npz")[0] == 0
    assert_close([np.load("out.npz")[f"fetch_name_{at}"] for at in (0, 1)], files)


def test_run_checks_the_outputs(files, here):
    code, out, _ = here("run", ENCODER, "named.npz", "--expect", "outputs.npz")
    assert code == 0 and out.count("as expected") == 2
    code, out, _ = here("run", ENCODER, "3x17", "--expect", "outputs.npz")
    assert code == 1 and "values differ" in out


def test_an_input_that_is_left_out_is_sized_like_the_others(here):
    outputs = json.loads(here("run", ENCODER, "ids=2x5", "--json")[1])
    assert [each["shape"] for each in outputs] == [[2, 5, 32], [2, 32]]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "expected the input ids: int64[?, ?]; give a .npy, a .npz, or sizes as in ids=1x32"),
        ("1x2 1x2 1x2", "expected only the inputs ids, mask"),
        ("idz=1x2", "did you mean 'ids'?"),
        ("1x2 ids=1x2", "the input ids is given twice"),
        ("1x2x3", "expected the input ids: int64[?, ?], got int64[1, 2, 3]"),
        ("1x2:float32", "got float32[1, 2]"),
        ("999999x999999", "at most 8 GiB"),
        ("picture.png", "expected a .npy, a .npz or sizes"),
        ("missing.npy", "No such file"),
        ("objects.npy", "objects.npy: expected NumPy's arrays of numbers"),
        ("cut.npz", "cut.npz: expected NumPy's arrays of numbers"),
        ("named.npz --save named.npz", "is read by this command"),
        ("1x2 --save ids.npy", "ends in .npz"),
    ],
)
def test_a_mistake_is_named(words, message, files, here, tmp_path):
    np.save("objects.npy", np.array([{}]))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "named.npz").read_bytes()[:200])
    code, _, error = here("run", ENCODER, *words.split())
    assert code == 2 and message in error


def test_benchmark_times_each_backend_and_compares_the_outputs(here):
    words = "1x4", "--backend", "cpu", "--backend", "onednn", "--json"
    found = json.loads(here("benchmark", ENCODER, *words)[1])
    assert [each["backend"] for each in found] == ["cpu", "onednn"]
    assert all(each["time"] > 0 and each["error"] < 1e-5 for each in found)


def test_compare_passes_sound_backends(here):
    code, out, _ = here("compare", RECOGNISER, "1x3x32x16", "--backend", "onednn", "--json")
    assert code == 0 and "lstm" in [call["op"] for call in json.loads(out)["calls"]]


def test_compare_names_the_layer_of_a_wrong_kernel(tmp_path):
    (tmp_path / "wrong.py").write_text(
        "import opreg\n"
        'opreg.register_kernel("softmax", "cpu", dtypes=["float32"], priority=9)('
        "lambda ctx, x, axis: x * 2)"
    )
    words = ["compare", RECOGNISER, "1x3x32x16", "--backend", "cpu", "--import", "wrong.py"]
    script = f"from opreg.cli.commands import app; print(app({words}, standalone_mode=False))"
    out = run(sys.executable, "-c", script, cwd=tmp_path)
    assert "softmax in 'softmax.40'" in out and out.split()[-1] in ("1", "True")


def test_the_other_tools_take_a_file(here):
    code, out, _ = here("coverage", RECOGNISER, "1x3x32x16", "--backend", "xpu")
    assert code == 1 and "lstm" in out
