"""Whole ONNX files on a real GPU, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import opreg

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning"),
]


def network(nn, name):
    """A model, and the shape of one input."""

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(16, 24, bidirectional=True), nn.GRU(48, 40)

        def forward(self, x):
            return self.gru(self.lstm(x.transpose(0, 1))[0])[0].log_softmax(-1)

    mobile = nn.Conv2d(3, 24, 3, 2), nn.SiLU(), nn.Conv2d(24, 24, 5, groups=24), nn.GroupNorm(4, 24)
    encoder = nn.TransformerEncoderLayer(64, 4, 160, 0, "gelu", batch_first=True)
    video = nn.Conv3d(3, 16, 3), nn.MaxPool3d(2), nn.ConvTranspose3d(16, 8, 2, 2), nn.AvgPool3d(2)
    return {
        "mobile": (nn.Sequential(*mobile, nn.AdaptiveAvgPool2d(1), nn.Flatten()), (3, 40, 36)),
        "encoder": (nn.Sequential(encoder), (20, 64)),
        "reader": (Reader(), (12, 16)),
        "video": (nn.Sequential(*video), (3, 8, 14, 12)),
    }[name]


@pytest.mark.parametrize("name", ["mobile", "encoder", "reader", "video"])
def test_a_file_is_one_graph_for_each_shape(name, torch, device, rng, tmp_path, monkeypatch):
    torch.manual_seed(0)
    (module, shape), path = network(torch.nn, name), tmp_path / "model.onnx"
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module.eval(), (torch.zeros(1, *shape),), path, dynamo=False, **names)
    model, peer = opreg.load(path, backend="cuda"), onnxruntime.InferenceSession(path)
    graphs, record = [], device.record
    monkeypatch.setattr(device, "record", lambda launch: graphs.append(launch) or record(launch))
    inputs = [rng.standard_normal((batch, *shape), np.float32) for batch in (2, 5) * 4]
    results = [model(opreg.tensor(x, device=device))[0] for x in inputs]
    for x, got in zip(inputs, results, strict=True):
        np.testing.assert_allclose(got.numpy(), peer.run(None, {"x": x})[0], 1e-4, 1e-5)
    assert len(graphs) == 2
