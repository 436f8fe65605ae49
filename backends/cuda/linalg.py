"""Matrix products."""

from math import prod
from typing import Any, NamedTuple

from opreg import Context, Layout, Spec
from opreg.backends.cuda import tensor_cores
from opreg.backends.cuda.epilogues import Epilogue, present
from opreg.backends.cuda.language import inline
from opreg.backends.cuda.launching import Run, kernel
from opreg.backends.cuda.products import Product, prepare_product
from opreg.backends.cuda.striding import Dimension, broadcast_strides, merged
from opreg.devices import Step
from opreg.layouts import PLAIN

PRODUCTS = ("matmul", "linear", "linear_with_epilogue")


class Factors(NamedTuple):
    """A call of matmul as a batch of products of matrices."""

    rows: int
    columns: int
    depth: int
    transpose_x: bool
    transpose_y: bool
    batches: list[Dimension]

    @classmethod
    def of(cls, ctx: Context, attrs: Any) -> "Factors":
        (x, y, *_), (out,) = ctx.inputs, ctx.outputs
        transpose_x, transpose_y = attrs.get("transpose_x", False), attrs.get("transpose_y", False)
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


@kernel(*PRODUCTS)
def tiled(ctx: Context, x: Spec, y: Spec, *others: Any, **attrs: Any) -> Run:
    rows, columns, depth, transpose_x, transpose_y, batches = Factors.of(ctx, attrs)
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
    epilogue = Epilogue.of(ctx, attrs)
    launch = prepare_product(ctx, x, (_matrix_element, left), product, batches, epilogue)

    def run(ctx: Context, x: Any, y: Any, *others: Any) -> Any:
        out = ctx.output()
        launch(turn_x(x) if turn_x else x, turn_y(y) if turn_y else y, *present(others), out)
        return out

    return run
