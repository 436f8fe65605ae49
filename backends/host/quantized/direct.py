"""A convolution or a matrix product as the product of its windows, after they are staged."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opreg import Context, Declined
from opreg.backends.host.kernel import threads_of
from opreg.backends.host.quantized import product
from opreg.backends.host.quantized.ending import Ended
from opreg.backends.host.quantized.excess import MOST_CHUNKS
from opreg.backends.host.quantized.layer import Images, Launches, Scratch, Term
from opreg.backends.host.quantized.packing import Form, Method
from opreg.backends.host.quantized.product import Factors, Rows
from opreg.backends.host.quantized.staging import Staging, check_padding
from opreg.codegen import Launch, has_byte_dots, has_saturating_dots, vector_bytes
from opreg.ops.int8 import Layer

ByColumn = Callable[[np.ndarray], np.ndarray]  # views weights as `[columns, ...]`, in a row's order


def methods_for(layer: Layer, images: Images, run: int, columns: int) -> list[Method]:
    """Best first. The last suits any values of the weights."""
    if layer.weight_zero:
        return [Method.PAIRS]
    is_signed = layer.weights.dtype == np.int8
    if is_signed and has_byte_dots():
        return [Method.BYTES]
    may_halve = is_signed and layer.weights.constant and has_saturating_dots()
    runs = images.down.kernel * images.across.kernel * images.channels // run
    may_split = (
        (layer.x.dtype, layer.x_zero, is_signed) == (np.uint8, None, True)  # so mostly small
        and has_saturating_dots()
        and images.channels % 2 == 0
        and runs * -(-run // vector_bytes()) <= MOST_CHUNKS
    )
    last = Method.SPLIT if may_split else Method.in_int16(run, columns)
    return [Method.HALVED] * may_halve + [last]


@dataclass(frozen=True)
class _Pack:
    forms: tuple[Form, ...]
    by_column: ByColumn
    groups: int
    run: int

    def __call__(self, weights: np.ndarray) -> tuple[Form, list[np.ndarray]]:
        columns = self.by_column(weights)
        runs = columns.reshape(self.groups, len(columns) // self.groups, -1, self.run)
        return next((form, packed) for form in self.forms if (packed := form.packed(runs)))


class Direct(Launches):
    """The weights are the input `name`. Their values choose the code, when it first runs."""

    def __init__(
        self, ctx: Context, images: Images, name: str, by_column: ByColumn, ended: Ended
    ) -> None:
        batch, down, across, channels, groups = self._images = images
        if not channels:
            raise Declined("has nothing to sum")
        check_padding(images)
        layer, count = Layer.of(ctx.inputs), batch * down.count() * across.count()
        columns = ctx.outputs[0].size // (count * groups)
        run = channels * (across.kernel if groups == across.dilation == 1 else 1)
        forms = tuple(
            Form.of(method, columns) for method in methods_for(layer, images, run, columns)
        )
        self._name, self._pack = name, _Pack(forms, by_column, groups, run)
        self._shape, self._ended = (count, groups, columns), ended
        self._prepared: dict[Form, tuple[Staging | None, Launch]] = {}
        self.packs_constants = layer.weights.constant

    def launches(
        self, ctx: Context, scratch: Scratch, inputs: Sequence[Any], out: np.ndarray
    ) -> Iterator[Any]:
        layer, (form, packed) = Layer.of(inputs), ctx.derived(self._name, self._pack)
        if form not in self._prepared:
            self._prepared[form] = self._prepare(ctx, form)
        staging, multiply = self._prepared[form]
        staged = scratch(staging.nbytes) if staging else layer.x
        if staging:
            yield staging.launch, (layer.x, layer.x_zero, staged)
        yield multiply, (staged, *packed, layer.x_zero, layer.weight_zero, *layer.last, out)

    def _prepare(self, ctx: Context, form: Form) -> tuple[Staging | None, Launch]:
        layer, threads, run = Layer.of(ctx.inputs), threads_of(ctx), self._pack.run
        _, down, across, channels, groups = self._images
        staging = Staging(
            threads, layer, self._images, form.method.staged, form.method is Method.SPLIT
        )
        rows = Rows(
            *(down.count(), across.count(), staging.image_step),
            *(staging.row_step * down.stride, staging.pixel_step * across.stride, channels),
            *(run, down.kernel, across.kernel * channels // run),
            *(staging.row_step * down.dilation, staging.pixel_step * across.dilation),
            staging.plane,
        )
        zero_points = Term.of(layer.x_zero), Term.of(layer.weight_zero)
        reads_in_place = staging.changes_nothing and run % form.method.step == 0
        is_pointwise = all((a.kernel, a.before, a.after) == (1, 0, 0) for a in (down, across))
        is_short = groups == 1 and run <= product.LONGEST_UNSTAGED
        is_unstaged = is_pointwise and is_short and not reads_in_place
        has_gaps = is_unstaged and down.stride * across.stride > 1
        factors = Factors(layer.x.dtype, layer.weights.dtype, *zero_points, is_unstaged, has_gaps)
        multiply = product.prepare(threads, form, factors, rows, self._shape, self._ended)
        return None if reads_in_place or is_unstaged else staging, multiply
