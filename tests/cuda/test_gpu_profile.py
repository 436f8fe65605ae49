"""A profile's events are nodes of the CUDA graph that it times."""

import numpy as np

import opreg
from opreg import ops


def test_events_tell_a_large_product_from_a_small_one(device):
    @opreg.capture
    def model(small, large):
        return ops.matmul(small, small), ops.matmul(large, large), ops.relu(small)

    inputs = [opreg.tensor(np.ones((n, n), np.float32), device) for n in (32, 4096)]
    profile = opreg.profile(model, *inputs)
    small, large, relu, rest = profile.steps
    assert [step.op for step in (small, large, relu)] == ["matmul", "matmul", "relu"]
    assert 0 < 10 * max(small.time, relu.time) < large.time < profile.time
    assert rest.time >= 0
    assert np.all(model(*inputs)[1].numpy() == 4096)
