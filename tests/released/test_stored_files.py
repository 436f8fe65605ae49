import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.backends.xpu.quantization import load_ranges

HERE = Path(__file__).parent
VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 2, 2)


def unpickled(name):
    return pickle.loads((HERE / name).read_bytes())


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("plain", ("NCHW", "cpu", "float32", False)),
        ("blocked", ("nChw8c", "cpu", "float32", False)),
        ("constant", ("NHWC", "cpu", "bfloat16", True)),
        ("on_xpu", ("NCHW", "xpu", "float32", False)),
    ],
)
def test_pickled_tensors(name, form):
    tensor = unpickled("objects.pickle")[name]
    assert (tensor.layout, tensor.device, tensor.dtype.name, tensor.spec.constant) == form
    np.testing.assert_array_equal(tensor.numpy().astype(np.float32), VALUES)


def test_pickled_descriptions_and_functions():
    stored = unpickled("objects.pickle")
    assert stored["spec"] == opreg.Spec((2, 3), np.dtype("f"))
    assert stored["image_spec"] == opreg.tensor(VALUES).spec
    assert stored["layouts"] == ["PLAIN", "NCHW", "nChw16c"]
    assert stored["layouts"][2].physical_shape((1, 17, 2, 2)) == (1, 2, 2, 2, 16)
    assert opreg.tensor(VALUES, stored["device"], stored["layouts"][1]).layout == "NCHW"
    assert (stored["relu"], stored["conv2d"]) == (ops.relu, ops.conv2d)
    assert stored["dispatch"]("relu", -VALUES).numpy().max() == 0
    assert stored["arg"] == opreg.Arg(layout="PLAIN")
    assert stored["key"] == opreg.Key("relu", "cpu", "NHWC", np.dtype("f"))
    assert stored["sample"].attrs == {"axis": 1}
    assert isinstance(stored["error"], opreg.ConfigError)


def test_pickled_reports():
    trace, comparison = unpickled("reports.pickle")
    assert "softmax (float32) fell back from xpu to cpu" in repr(trace)
    assert "x: cpu -> xpu" in repr(trace)
    assert comparison.first_divergence is None
    assert [call.op for call in comparison.calls] == ["relu"]
    assert "relu" in repr(comparison)


def test_the_configuration(registry):
    registry.load_config(HERE / "registry.yaml")
    assert registry.dispatch("relu", -VALUES, backend="xpu").numpy().max() == 0


def test_a_tuning_file_still_pins_its_kernels(registry, configure):
    configure(re.sub(r"hardware: .*\n", "", (HERE / "tuning.yaml").read_text()))
    x, w = np.ones((1, 16, 8, 8), "f"), opreg.constant(np.ones((16, 16, 3, 3), "f"))
    with opreg.trace() as trace:
        out = registry.dispatch("fused_conv2d", x, w, paddings=1, activation="relu6")
        registry.dispatch("relu", registry.dispatch("add", out, x))
    assert [(call.backend, call.kernel) for call in trace.calls] == [
        ("onednn", "convolution"),
        ("cpu", "elementwise"),
        ("cpu", "vectorised"),
    ]


def test_xpu_ranges():
    ranges = load_ranges(HERE / "ranges.json")
    assert {name: np.asarray(each).max() for name, each in ranges.items()} == {
        "x": 2.5,
        "hidden": 40,
    }
