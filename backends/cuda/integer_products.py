"""Exact products and convolutions of bytes. A thread sums a small square of results in int32."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from opreg import Arg, Context, Declined, Key, Spec, ops
from opreg.backends.cuda import convolution, linalg
from opreg.backends.cuda.epilogues import SUMS, Ending, prepare_ending
from opreg.backends.cuda.language import (
    ZEROS,
    Fixed,
    Formula,
    Pointer,
    Value,
    divisor,
    fetch,
    fill,
    inline,
    like,
    registers,
    split,
    unrolled,
    vector_lanes,
)
from opreg.backends.cuda.launching import Run, dtypes_of, kernel, narrowed, prepare, present
from opreg.backends.cuda.product_form import Work
from opreg.backends.cuda.striding import counters, offsets
from opreg.layouts import PLAIN
from opreg.op import Expr, lower
from opreg.ops.int8 import Layer

ROWS = 4  # of a thread's square
MOST_LANES = 4


class Square(NamedTuple):
    columns: Fixed
    lanes: Fixed  # along the depth
    zero_step: int  # from the zero point of one column to that of the next


@inline
def _centred(values: Pointer, source: Pointer, lanes: int, wanted: bool, zero: Value) -> None:
    fetch(values, source, lanes, wanted, ZEROS)
    for lane in unrolled(lanes):
        values[lane] -= zero if wanted else like(zero, 0)


@inline
def _zero_point(points: Pointer, at: int, zero: Value) -> Value:
    if points is None:
        return zero
    return like(zero, points[at])


@inline
def _integer_product(
    item: int,
    x: Pointer,
    y: Pointer,
    x_zero: Pointer,
    y_zero: Pointer,
    ending: Ending,
    finish: Formula,
    work: Work,
    left: Formula,
    square: Square,
    zero: Value,
) -> None:
    rest, across = split(item, work.across)
    down, batch = split(rest, work.down)
    (x_start, y_start), product, lanes = offsets(batch, work.batches), work.product, square.lanes
    lefts, rights, totals = registers(zero), registers(zero), registers(zero)
    left_zero, right_zeros = _zero_point(x_zero, 0, zero), registers(zero)
    for own in unrolled(square.columns):
        column = batch * product.columns + min(across * square.columns + own, product.columns - 1)
        right_zeros[own] = _zero_point(y_zero, column * square.zero_step, zero)
    fill(totals, ROWS * square.columns, 0)
    for k in range(0, product.depth, lanes):
        for own in unrolled(ROWS):
            at, is_real = left(work.source, down * ROWS + own, k)
            is_real &= down * ROWS + own < product.rows
            _centred(lefts + own * lanes, x + (x_start + at), lanes, is_real, left_zero)
        for own in unrolled(square.columns):
            column = across * square.columns + own
            source = y + (y_start + k * product.right_by_depth + column * product.right_by_column)
            _centred(
                rights + own * lanes, source, lanes, column < product.columns, right_zeros[own]
            )
        for step in unrolled(ROWS * square.columns * lanes):
            own, lane = step // lanes, step % lanes
            row, column = own // square.columns, own % square.columns
            totals[own] += lefts[row * lanes + lane] * rights[column * lanes + lane]
    for own in unrolled(ROWS * square.columns):
        row = down * ROWS + own // square.columns
        column = across * square.columns + own % square.columns
        at = batch * product.out_by_batch + row * product.out_by_row + column
        finish(totals + own, at, (row < product.rows) & (column < product.columns), ending)


def _whole_expression(layer: Layer, epilogue: Expr) -> Expr:
    """Of the integer sums and of those of `layer.last` that are present."""
    if not layer.scale:
        return SUMS
    scale, *others = map(Expr.input, range(1, 1 + len(present(layer.last))))
    real = Expr.apply(ops.multiply, Expr.apply(ops.cast, SUMS, dtype=layer.scale.dtype), scale)
    real = Expr.apply(ops.add, real, others.pop(0)) if layer.bias else real
    return epilogue.evaluate(Expr.apply, [real, *others])


def _prepare(ctx: Context, form: Any, epilogue: Expr, pixel_axes: int) -> Run:
    layer, (out,), ((left, source), product, batches) = Layer.of(ctx.inputs), ctx.outputs, form
    terms = [
        each._replace(shape=(each.size, *[1] * pixel_axes), layout=PLAIN) if each.ndim else each
        for each in present([layer.scale, layer.bias])
    ]
    sources = [*terms, *layer.operands]
    dtypes = np.dtype(np.int32), *(each.dtype for each in sources)
    program = lower(_whole_expression(layer, epilogue), dtypes)
    ending = prepare_ending(program, sources, out, 1, addends=0)

    lanes = vector_lanes(1, product.run if product.right_by_depth == 1 else 1, most=MOST_LANES)
    varies = bool(layer.weight_zero and layer.weight_zero.size > 1)
    square = Square(Fixed(1 if product.columns == 1 else 4), lanes, int(varies))
    across, batch = -(-product.columns // square.columns), prod(each.size for each in batches)
    count = -(-product.rows // ROWS) * batch * across
    work = Work(product, counters(batches), divisor(across), divisor(batch), source)
    factors = dtypes_of(layer.x, layer.weights, layer.x_zero, layer.weight_zero)
    arguments = *factors, *ending, work, left, square, np.int32(0)
    launch = prepare(ctx, _integer_product, count, *arguments, config=narrowed(ctx, count))

    def run(ctx: Context, *inputs: Any) -> Any:
        layer, out = Layer.of(inputs), ctx.output()
        launch(layer.x, layer.weights, layer.x_zero, layer.weight_zero, *present(layer.last), out)
        return out

    return run


@kernel("conv2d_int8", "conv2d_integer", name="integer", layout="NHWC")
def convolve(ctx: Context, *inputs: Any, epilogue: Expr = SUMS, **attrs: Any) -> Run:
    return _prepare(ctx, convolution.form_of(ctx, convolution.patch_element, attrs), epilogue, 2)


def along_depth(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """The `args` of a kernel that reads each column of the weights as one run."""
    is_weight = name in ("y", "weight") and spec.ndim > 1
    return Arg(layout=linalg.swapped(spec.ndim)) if is_weight else None


@kernel("linear_int8", "matmul_integer", name="integer", args=along_depth)
def multiply(ctx: Context, *inputs: Any, epilogue: Expr = SUMS) -> Run:
    layer = Layer.of(inputs)
    x_points, weight_points = (
        each.size if each else 1 for each in (layer.x_zero, layer.weight_zero)
    )
    if x_points > 1 or (weight_points > 1 and layer.weights.ndim > 2):
        raise Declined("has no zero point for each row, or for each column of a batch")
    return _prepare(ctx, linalg.form_of(ctx, {}), epilogue, 0)
