import numpy as np
import pytest
from paddle_models import MODELS, NAMES, assert_close, recorded

import opreg
from opreg.paddle.source import PaddleSource


@pytest.mark.parametrize("backend", ["cpu", "onednn"])
@pytest.mark.parametrize("name", NAMES)
def test_a_model_gives_what_paddle_gave_at_any_batch_size(name, backend):
    model, (inputs, outputs) = opreg.load(MODELS / name, backend=backend), recorded(name)
    everything = list(range(len(inputs[0])))
    for rows in (everything, [1], [1, 0, 0, 1, 0], everything, everything):
        assert_close(model(*(x[rows] for x in inputs)), [y[rows] for y in outputs])


@pytest.mark.parametrize("name", NAMES)
def test_a_hundred_sizes_build_one_graph(name, monkeypatch):
    builds, build = [], PaddleSource.build
    monkeypatch.setattr(PaddleSource, "build", lambda *args: builds.append(1) or build(*args))
    model = opreg.load(MODELS / name, backend="reference")
    for batch in range(1, 21):
        for step in range(2, 7):
            sizes = [batch, 16 * step, 16 * step + 16]
            if name == "text_encoder":
                sizes = [batch, step]
            shapes = [[n or sizes.pop(0) for n in x.shape] for x in model.inputs[:1]]
            model.explain(*(np.zeros(shapes[0], x.dtype) for x in model.inputs))
    assert len(builds) == 1


def test_an_op_that_opreg_has_by_name_runs_as_that_op():
    model = opreg.load(MODELS / "db_detector", backend="cpu")
    with opreg.options(passes={"patterns": False, "fuse": False}):
        ran = {row.op for row in model.explain(*recorded("db_detector")[0]).rows}
    assert {"conv2d", "conv2d_transpose", "batch_norm", "nearest_interp"} <= ran
