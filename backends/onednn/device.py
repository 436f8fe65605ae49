"""The host, with layout transforms done by oneDNN's reorders."""

import numpy as np

from opreg import HostDevice, Layout, Spec
from opreg.backends.onednn.kernel import DTYPES
from opreg.backends.onednn.library import Refused
from opreg.backends.onednn.memory import Memory
from opreg.backends.onednn.primitive import reorder
from opreg.devices import Step


class OneDnnHost(HostDevice):
    def prepare_reorder(self, spec: Spec, layout: Layout) -> Step:
        target = spec.in_layout(layout)
        if spec.dtype not in DTYPES:
            return super().prepare_reorder(spec, layout)
        try:
            copy = reorder(Memory.for_moving(spec), Memory.for_moving(target)).into
        except Refused:
            return super().prepare_reorder(spec, layout)
        shape, dtype = target.physical_shape, target.dtype

        def step(array: np.ndarray) -> np.ndarray:
            result = self.empty(shape, dtype)
            copy(array, result)
            return result

        return step


DEVICE = OneDnnHost()
