"""Matrix products."""

from math import prod
from typing import Any, NamedTuple

from opreg import Context, Spec
from opreg.backends.cuda.language import inline
from opreg.backends.cuda.launching import Run, kernel
from opreg.backends.cuda.products import Product, prepare_product
from opreg.backends.cuda.striding import Dimension, broadcast_strides, merged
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


def _prepare(ctx: Context, x: Spec, y: Spec, bias: Spec | None, **flags: bool) -> Run:
    rows, columns, depth, transpose_x, transpose_y, batches = Factors.of(
        x, y, ctx.outputs[0], **flags
    )
    left = _matrix_element, (1, rows) if transpose_x else (depth, 1)
    right = (1, depth) if transpose_y else (columns, 1)
    product = Product(
        rows, columns, depth, *right, columns, rows * columns, 1 if transpose_x else depth
    )
    launch = prepare_product(ctx, (x, y, bias, None), left, product, batches)

    def run(ctx: Context, x: Any, y: Any, bias: Any = None) -> Any:
        out = ctx.output()
        launch(x, y, bias, None, out)
        return out

    return run


@kernel("matmul", name="tiled")
def matmul(ctx: Context, x: Spec, y: Spec, **flags: bool) -> Run:
    return _prepare(ctx, x, y, None, **flags)


@kernel("linear", name="tiled")
def linear(ctx: Context, x: Spec, weight: Spec, bias: Spec | None) -> Run:
    return _prepare(ctx, x, weight, bias)
