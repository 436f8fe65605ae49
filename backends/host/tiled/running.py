"""The `run` of a tiled product or convolution."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opreg import Context
from opreg.backends.host.kernel import Scratch, Stage, Stages
from opreg.codegen import Launch
from opreg.ops.fused import operands_of


class Staging(NamedTuple):
    """A copy between an array and `size` bytes of scratch memory."""

    copy: Any
    size: int
    extras: tuple[np.ndarray, ...] = ()  # that it reads too


@dataclass
class Tiled(Stages):
    """Its second input, `name`, may be packed once by `pack`. `extras` are passed after it."""

    launch: Launch
    name: str = ""
    pack: Callable[[Any], Any] | None = None
    extras: tuple[np.ndarray, ...] = ()
    of_input: Staging | None = None
    of_weights: Staging | None = None
    of_result: Staging | None = None
    spread_bias: Callable[[Any], Any] | None = None

    def stages(self, ctx: Context, scratch: Scratch, out: np.ndarray, *inputs: Any) -> list[Stage]:
        x, weights, bias, more, *_ = *inputs, None, None
        arrays = [x, ctx.derived(self.name, self.pack) if self.pack else weights, *self.extras]
        if bias is not None:
            arrays.append(ctx.derived("bias", self.spread_bias) if self.spread_bias else bias)
        before, after = [], []
        for at, staging in enumerate((self.of_input, self.of_weights)):
            if staging:
                given, arrays[at] = arrays[at], scratch(staging.size)
                before.append((staging.copy, given, *staging.extras, arrays[at]))
        if self.of_result:
            result, out = out, scratch(self.of_result.size)
            after.append((self.of_result.copy, out, result))
        return [*before, (self.launch, *arrays, *operands_of(more), out), *after]
