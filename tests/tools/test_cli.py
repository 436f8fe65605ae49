"""The `opreg` command."""

import json
import subprocess
import sys

import pytest

KERNELS = """
import numpy as np, opreg

@opreg.register_kernel("relu", "cpu", dtypes=["float32"], priority=9)
def too_keen(ctx, x):
    return np.abs(x)

def model(x):
    return opreg.ops.relu(x)
"""


@pytest.fixture
def apart(tmp_path):
    def command(*words):
        argv = [sys.executable, "-m", "opreg", *words]
        done = subprocess.run(argv, capture_output=True, text=True, cwd=tmp_path)
        assert "Traceback" not in done.stderr
        return done.returncode, done.stdout, done.stderr

    return command


def test_list(here):
    code, out, _ = here("list", "--backend", "cpu")
    assert code == 0
    assert ["top_pool", "f32", "f64"] in [
        line.replace("|", "").split() for line in out.splitlines()
    ]
    assert {entry["op"] for entry in json.loads(here("list", "relu", "--json")[1])} == {"relu"}


def test_explain(here):
    words = "conv2d", "1x3x8x8:nChw8c", "4x3x3x3:const", "strides=2,1", "--backend", "reference"
    code, out, _ = here("explain", *words, "--json")
    assert (code, json.loads(out)["transforms"]) == (0, ["input: nChw8c -> NCHW"])
    assert here("explain", "relu", "3:int8")[0] == 1
    assert here("explain", "concat", "2x3", "2x4", "axis=1")[0] == 0


def test_bench_draws_a_chart(here, tmp_path):
    code, out, _ = here("bench", "relu", "1x8x9x9", "--json", "--plot", str(tmp_path / "chart.png"))
    assert code == 0
    assert {"cpu", "reference"} <= {entry["backend"] for entry in json.loads(out) if entry["time"]}
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("list reul", "did you mean 'relu'"),
        ("list --backend cpuu", "did you mean 'cpu'"),
        ("explain relu 3y4", "expected an input such as"),
        ("explain relu 3:flaot32", "did you mean 'float32'"),
        ("explain relu 3:NHWC", "cannot be NHWC"),
        ("explain relu 3 3", "expected the inputs x alone"),
        ("explain conv2d 1x1x3x3", "missing a required argument: 'filter'"),
        ("explain softmax 3 axsi=0", "did you mean 'axis'"),
        ("explain softmax 3 axis=[", "expected an integer"),
        ("bench relu 99999x99999x99999", "at most 8 GiB"),
        ("check relu --kernel nope", "no kernel matches"),
        ("tune nofile.py:f --save out.yaml", "nofile.py"),
        ("tune os:nope --save out.yaml", "unknown function"),
        ("tune os:getcwd 3 --save out.yaml", "raised TypeError"),
        ("tune os:getcwd --save pyproject.toml", "not written by tune"),
        ("doctor --config missing.yaml", "missing.yaml: No such file"),
        ("doctor --import no_such_module", "No module named"),
    ],
)
def test_a_mistake_is_one_line(here, words, message):
    code, out, error = here(*words.split())
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert message in error


def test_a_users_kernel_is_checked_and_tuned_away(apart, tmp_path):
    (tmp_path / "mine.py").write_text(KERNELS)
    code, out, _ = apart("check", "relu", "--backend", "cpu", "--import", "mine.py")
    assert code == 1
    assert "too_keen (cpu, PLAIN) fails on" in out
    assert apart("tune", "mine.py:model", "4x4", "--save", "tuned.yaml")[0] == 0
    words = "--config", "tuned.yaml", "explain", "relu", "4x4", "--import", "mine.py", "--json"
    assert json.loads(apart(*words)[1])["kernel"]["name"] != "too_keen"


def test_doctor_checks_every_name_at_once(apart, tmp_path):
    (tmp_path / "bad.yaml").write_text("""
        backends: {cpuu: {deny: [reul]}}
        rules: [{op: conv4d, backend: cpu}, {op: relu, backend: cpu, kernel: nope}]
        kernels: [{op: tanh, backend: cpu, impl: "no_such:f"}]
    """)
    code, out, _ = apart("doctor", "--config", "bad.yaml", "--json")
    report = json.loads(out)
    assert (code, len(report["problems"])) == (1, 5)
    assert all(backend["detail"] for backend in report["backends"])


def test_sweep_times_the_kernels_at_each_size(here, tmp_path):
    chart = tmp_path / "chart.svg"
    words = ["sweep", "reshape", "2xNx3x1:NHWC", "shape=N,6", "-n", "8", "-n", "4"]
    code, out, _ = here(*words, "--backend", "reference", "--json", "--plot", str(chart))
    assert code == 0
    assert [(row["size"], row["problem"]) for row in json.loads(out)] == [(4, None), (8, None)]
    assert "reference (reference, PLAIN)" in chart.read_text()
    assert here("sweep", "relu", "8", "-n", "4")[0] == 2
