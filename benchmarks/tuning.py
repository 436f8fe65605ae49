"""What `opreg.tune` gains: on a layer that suits another backend, and on a whole model."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import opreg
from benchmarks.harness import Row, interleave, timer
from examples.resnet import ResNet50, load_weights
from opreg import ops


def compare(case: str, model: Callable[[], np.ndarray], target: float) -> Row:
    want, overlay = model(), opreg.tune(model).overlay
    tuned = opreg.options(**overlay)  # used as a decorator, it is entered anew on each call
    np.testing.assert_allclose(tuned(model)(), want, 0, 1e-4 * abs(want).max())
    timers = {"tuned": tuned(tuned(timer)(model, 0.3)), "untuned": timer(model, 0.3)}
    times = interleave(timers)
    return Row(case, "untuned", times["tuned"], times["untuned"], target)


def measure() -> Iterator[Row]:
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    x, filter = draw((16, 64, 32, 32)), opreg.constant(draw((64, 3, 4, 4)))
    yield compare(
        "DCGAN's last layer, 64 to 3 channels",
        lambda: ops.conv2d_transpose(x, filter, strides=2, paddings=1).numpy(),
        target=1.5,
    )
    resnet, image = ResNet50(load_weights()), draw((1, 3, 224, 224))
    yield compare("ResNet-50, batch 1", lambda: resnet(image).numpy(), target=0.95)
