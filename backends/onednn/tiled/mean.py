"""The mean of each channel of NHWC images. A task is a vector of one image's channels."""

import numpy as np

from opreg import Spec
from opreg.backends.onednn.threads import library_threads
from opreg.codegen import Code, Launch, generated, vector_bytes

_RUN = 256  # pixels that are summed in float32, before their sum is added in float64


def prepare(x: Spec) -> Launch:
    """It takes the images and the result."""
    batch, channels, height, width = x.shape
    vectors = -(-channels * x.dtype.itemsize // vector_bytes())
    numbers = vectors, channels, height * width
    return _mean().prepare(library_threads(), batch * vectors, x.size // 4, *numbers)


@generated
def _mean(code: Code) -> None:
    x, out = code.array(np.float32), code.array(np.float32)
    vectors, channels, pixels = code.numbers(3)
    for task in code.tasks():
        image, vector = task.unravel(vectors)
        channel = vector * code.lanes
        source, mask = x + image * pixels * channels + channel, code.first(channels - channel)
        total = code.variable(code.full(0, np.float64))
        for start in code.range(0, pixels, _RUN):
            part = code.variable(code.full(0))
            for pixel in code.range(start, np.minimum(start + _RUN, pixels)):
                part.value += source.load(pixel * channels, mask)
            total.value += part.value
        out.store(image * channels + channel, total.value / pixels, mask)
