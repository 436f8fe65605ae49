"""Choosing the way for a matrix product."""

from collections.abc import Sequence
from math import prod

import numpy as np

from opreg import Context, Declined, Spec
from opreg.backends.host.copying import Box, Copy
from opreg.backends.host.epilogue import NO_EPILOGUE, epilogue_of
from opreg.backends.host.kernel import threads_of
from opreg.backends.host.tiled import dots, product
from opreg.backends.host.tiled.product import PackColumns, Panels, panels_of
from opreg.backends.host.tiled.running import Staging, Tiled
from opreg.codegen import Threads
from opreg.op import Expr

_ZERO = np.zeros(1, np.float32)


def by_matrix(
    ctx: Context,
    name: str,
    weight: Spec,
    bias: Spec | None,
    operands: Sequence[Spec],
    expression: Expr,
) -> Tiled:
    """The first input's rows times `weight`, a matrix or a column, which is the input `name`."""
    out, depth, columns = ctx.outputs[0], weight.shape[0], prod(weight.shape[1:])
    _require_sums(depth)
    threads = threads_of(ctx)
    rows, is_transposed = out.size // columns, weight.ndim == 1 or not weight.layout.is_plain
    epilogue = epilogue_of(out, bias, operands, expression)
    if not weight.constant and rows <= dots.MAX_ROWS and depth <= product.LONGEST_SUM:
        if not is_transposed:
            raise Declined(f"would copy weights that are no constant for only {rows} rows")
        return Tiled(dots.prepare(threads, rows, depth, columns, *epilogue))
    launch = product.prepare(threads, panels := panels_of(1, columns), rows, depth, *epilogue)
    if weight.constant:
        return Tiled(launch, name, PackColumns(panels) if is_transposed else panels)
    return Tiled(launch, of_weights=_packing(threads, panels, depth, is_transposed))


def by_matrices(ctx: Context, x: Spec, y: Spec, is_transposed: bool) -> Tiled:
    """One matrix or a batch, times a batch whose matrices lie as they are or transposed."""
    (*batch, rows, columns), depth = ctx.outputs[0].shape, x.shape[-1]
    _require_sums(depth)
    threads = threads_of(ctx)
    count, is_shared = prod(batch), x.size == rows * depth
    if y.size != count * depth * columns or not (is_shared or x.size == count * rows * depth):
        raise Declined("broadcasts only a single matrix")
    panels, geometry = panels_of(count, columns), (0 if is_shared else rows * depth, depth)
    launch = product.prepare(
        threads, panels, rows, depth, NO_EPILOGUE, geometry=geometry, is_batch=True
    )
    return Tiled(launch, of_weights=_packing(threads, panels, depth, is_transposed))


def _require_sums(depth: int) -> None:
    if not depth:
        raise Declined("needs something to sum")


def _packing(threads: Threads, panels: Panels, depth: int, is_transposed: bool) -> Staging:
    width, columns = panels.width, panels.columns
    (whole, rest), size = divmod(columns, width), panels.count * depth * width
    down, across = (1, depth) if is_transposed else (columns, 1)
    outer, last = [(panels.groups, depth * columns, size), (depth, down, width)], whole * width
    boxes = [
        Box([*outer, (whole, width * across, depth * width), (width, across, 1)]),
        Box([*outer, (rest, across, 1)], last * across, last * depth),
        Box(
            [*[(n, 0, step) for n, _, step in outer], (-rest % width, 0, 1)],
            0,
            last * depth + rest,
            1,
        ),
    ]
    copy = Copy(threads, _ZERO.dtype, 3, boxes)
    return Staging(copy, panels.groups * size * _ZERO.itemsize, (_ZERO,))
