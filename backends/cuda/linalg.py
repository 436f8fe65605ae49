"""Matrix products."""

from math import prod
from typing import Any, NamedTuple

from opreg import Context, Layout, Spec
from opreg.backends.cuda import tensor_cores
from opreg.backends.cuda.language import inline
from opreg.backends.cuda.launching import Run, kernel
from opreg.backends.cuda.products import Product, prepare_product
from opreg.backends.cuda.striding import Dimension, broadcast_strides, merged
from opreg.devices import Step
from opreg.layouts import PLAIN


class Factors(NamedTuple):
    """A call of matmul as a batch of products of matrices."""

    rows: int
    columns: int
    depth: int
    transpose_x: bool
    transpose_y: bool
    batches: list[Dimension]

    @classmethod
    def of(
        cls, x: Spec, y: Spec, out: Spec, transpose_x: bool = False, transpose_y: bool = False
    ) -> "Factors":
        x_shape, y_shape = (1, *x.shape)[-max(x.ndim, 2) :], (*y.shape, 1)[: max(y.ndim, 2)]
        rows, depth = x_shape[-2:][:: -1 if transpose_x else 1]
        columns = y_shape[-2 if transpose_y else -1]
        rank = max(len(x_shape), len(y_shape))
        if prod(y_shape[:-2]) == 1 and not transpose_x:  # one right factor: one tall product
            rows, rank = prod(x_shape[:-1]), 2
        strides = (broadcast_strides(s, PLAIN, rank)[-rank:-2] for s in (x_shape, y_shape))
        batches = merged(list(map(Dimension, out.shape, *strides)))
        return cls(rows, columns, depth, transpose_x, transpose_y, batches)


@inline
def _matrix_element(strides: tuple[int, int], row: int, k: int) -> tuple[int, bool]:
    return row * strides[0] + k * strides[1], True


def _prepare_turn(ctx: Context, factor: Spec) -> Step:
    """A function that swaps the last two axes of a factor."""
    matrices = Spec((prod(factor.shape[:-2]), *factor.shape[-2:]), factor.dtype)
    return ctx.device.prepare_reorder(matrices, Layout("acb", (0, 2, 1)))


def _prepare(ctx: Context, x: Spec, y: Spec, bias: Spec | None, **flags: bool) -> Run:
    factors = Factors.of(x, y, ctx.outputs[0], **flags)
    rows, columns, depth, transpose_x, transpose_y, batches = factors
    product = Product(rows, columns, depth, 1, depth, columns, rows * columns, depth)
    left, turn_x, turn_y = (depth, 1), None, None
    # Tensor cores read along the depth, and are well worth turning a factor for.
    if tensor_cores.suits(ctx, x, product):
        turn_x = _prepare_turn(ctx, x) if transpose_x else None
        turn_y = None if transpose_y else _prepare_turn(ctx, y)
    else:
        left = (1, rows) if transpose_x else left
        if not transpose_y:
            product = product._replace(right_by_depth=columns, right_by_column=1)
    launch = prepare_product(ctx, (x, y, bias, None), (_matrix_element, left), product, batches)

    def run(ctx: Context, x: Any, y: Any, bias: Any = None) -> Any:
        out = ctx.output()
        launch(turn_x(x) if turn_x else x, turn_y(y) if turn_y else y, bias, None, out)
        return out

    return run


@kernel("matmul", name="tiled")
def matmul(ctx: Context, x: Spec, y: Spec, **flags: bool) -> Run:
    return _prepare(ctx, x, y, None, **flags)


@kernel("linear", name="tiled")
def linear(ctx: Context, x: Spec, weight: Spec, bias: Spec | None) -> Run:
    return _prepare(ctx, x, weight, bias)
