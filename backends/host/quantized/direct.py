"""A convolution or a matrix product as two launches: staging, and the product of the windows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opreg import Context, Declined
from opreg.backends.host.kernel import threads_of
from opreg.backends.host.quantized import product
from opreg.backends.host.quantized.ending import Ended
from opreg.backends.host.quantized.layer import Images, Launches, Scratch, Term
from opreg.backends.host.quantized.product import Factors, Form, Method, Rows
from opreg.backends.host.quantized.staging import Staging
from opreg.codegen import has_byte_dots
from opreg.ops.int8 import Layer

ByColumn = Callable[[np.ndarray], np.ndarray]  # views weights as `[columns, ...]`, in a row's order


def takes_bytes(layer: Layer) -> bool:
    return has_byte_dots() and layer.weights.dtype == np.int8 and not layer.weight_zero


@dataclass(frozen=True)
class _Pack:
    form: Form
    by_column: ByColumn
    groups: int
    run: int

    def __call__(self, weights: np.ndarray) -> tuple[Any, Any]:
        columns = self.by_column(weights)
        shape = self.groups, len(columns) // self.groups, -1, self.run
        return self.form.packed(columns.reshape(shape))


class Direct(Launches):
    """The weights are the input `name`."""

    def __init__(
        self, ctx: Context, images: Images, name: str, by_column: ByColumn, ended: Ended
    ) -> None:
        layer, threads = Layer.of(ctx.inputs), threads_of(ctx)
        batch, down, across, channels, groups = images
        if not channels:
            raise Declined("has nothing to sum")
        count = batch * down.count() * across.count()
        columns = ctx.outputs[0].size // (count * groups)
        joined = across.kernel if groups == across.dilation == 1 else 1  # taps in a run
        run = joined * channels
        if takes_bytes(layer):
            method = Method.BYTES
        else:
            method = Method.PAIRS if layer.weight_zero else Method.in_int16(run, columns)
        form, self.packs_constants = Form.of(method, columns), layer.weights.constant
        self._name, self._pack = name, _Pack(form, by_column, groups, run)
        self._staging = staging = Staging(threads, layer, images, method.staged)
        self._reads_in_place = staging.changes_nothing and run % method.step == 0
        rows = Rows(
            *(down.count(), across.count(), staging.image_step),
            *(staging.row_step * down.stride, staging.pixel_step * across.stride, channels),
            *(run, down.kernel, across.kernel // joined),
            *(staging.row_step * down.dilation, staging.pixel_step * across.dilation),
        )
        zero_points = Term.of(layer.x_zero), Term.of(layer.weight_zero)
        factors = Factors(layer.x.dtype, layer.weights.dtype, *zero_points)
        self._product = product.prepare(
            threads, form, factors, rows, (count, groups, columns), ended
        )

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[Any]:
        layer = Layer.of(inputs)
        staged = layer.x if self._reads_in_place else scratch(self._staging.nbytes)
        if not self._reads_in_place:
            yield self._staging.launch, (layer.x, layer.x_zero, staged)
        packed = ctx.derived(self._name, self._pack)
        yield self._product, (staged, *packed, layer.x_zero, layer.weight_zero, *layer.last, out)
