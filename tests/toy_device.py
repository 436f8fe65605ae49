"""A small accelerator for tests: memory of its own, counted copies, and graphs."""

from collections import Counter

import numpy as np

import opreg


class ToyArray:
    def __init__(self, memory):
        self.memory, self.shape, self.dtype = memory, memory.shape, memory.dtype

    def reshape(self, shape):
        return ToyArray(self.memory.reshape(shape))


class ToyDevice(opreg.Device):
    can_record = True

    def __init__(self, name):
        self.counts = Counter()
        self._recorded = None

    def empty(self, shape, dtype):
        return ToyArray(np.empty(shape, dtype))

    def copy_in(self, host):
        self.counts["in"] += 1
        return ToyArray(host.copy())

    def copy_out(self, array):
        self.counts["out"] += 1
        return array.memory.copy()

    def queue(self, function, *arrays):
        """Like a real graph, a recording keeps the memory that it saw, and runs nothing."""
        memories = [array.memory for array in arrays]
        if self._recorded is None:
            function(*memories)
        else:
            self._recorded.append((function, memories))

    def copy_into(self, target, source):
        self.queue(np.copyto, target, source)

    def record(self, launch):
        self._recorded = recorded = []
        launch()
        self._recorded = None

        def replay():
            self.counts["graphs"] += 1
            for function, memories in recorded:
                function(*memories)

        return replay


def add_toy_backend(registry, name="toy"):
    """Give `registry` a backend with `add` and `tanh`, and return its device."""
    toy = ToyDevice(name)

    class Toy(opreg.Backend):
        fallback = ("cpu",)

        def device(self, options, index=None):
            return toy

    registry.register_backend(Toy, name)
    for op in ("add", "tanh"):

        @registry.register_kernel(op, name, dtypes=["float32"], capturable=True)
        def ufunc(ctx, *inputs, function=getattr(np, op)):  # noqa: B008
            toy.counts["launches"] += 1
            toy.queue(function, *inputs, out := ctx.output())
            return out

    return toy
