"""Matrix products."""

from math import prod
from typing import Any, NamedTuple

from opreg import Arg, Context, Key, Layout, Spec
from opreg.backends.cuda.epilogues import SUMS, Epilogue
from opreg.backends.cuda.language import Fixed
from opreg.backends.cuda.launching import Run, kernel
from opreg.backends.cuda.product_form import matrix_element
from opreg.backends.cuda.products import Limits, Product, libraries_lead, prepare_product
from opreg.backends.cuda.striding import Dimension, broadcast_strides, merged
from opreg.backends.cuda.vendor import PRIORITY
from opreg.layouts import PLAIN

PRODUCTS = ("matmul", "linear", "linear_with_epilogue")
_LIMITS = Limits(usual=128, narrow=384, few_columns=128, awkward=1024, split_loads=7 << 20)
_FEW_ROWS = 32  # as in decoding, where the gain is large


class Factors(NamedTuple):
    """A call of matmul as a batch of products of matrices, which are transposed as they lie."""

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
        transpose_x, transpose_y = (
            transpose_x == x.layout.is_plain,
            transpose_y == y.layout.is_plain,
        )
        x_shape = (1, *x.physical_shape)[-max(x.ndim, 2) :]
        y_shape = (*y.physical_shape, 1)[: max(y.ndim, 2)]
        rows, depth = x_shape[-2:][:: -1 if transpose_x else 1]
        columns = y_shape[-2 if transpose_y else -1]
        rank = max(len(x_shape), len(y_shape))
        if prod(y_shape[:-2]) == 1 and not transpose_x:  # one right factor: one tall product
            rows, rank = prod(x_shape[:-1]), 2
        strides = (broadcast_strides(s, PLAIN, rank)[-rank:-2] for s in (x_shape, y_shape))
        batches = merged(list(map(Dimension, out.shape, *strides)))
        return cls(rows, columns, depth, transpose_x, transpose_y, batches)


def swapped(rank: int) -> Layout:
    return PLAIN.transposed((*range(rank - 2), rank - 1, rank - 2))


def factors_as_they_lie(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """A factor whose last two axes are swapped in memory only changes its flag."""
    is_factor = name in ("y", "weight") or (name, key.op) == ("x", "matmul")
    is_swapped = is_factor and spec.ndim > 1 and spec.layout == swapped(spec.ndim)
    return Arg(layout=spec.layout) if is_swapped else None


def _dense_along_depth(name: str, spec: Spec, attrs: Any, key: Key) -> Arg | None:
    """Tensor cores read along the depth, and are well worth turning a factor for."""
    if key.dtype.itemsize > 2 or name not in ("x", "y", "weight") or spec.ndim < 2:
        return factors_as_they_lie(name, spec, attrs, key)
    is_turned = attrs.get("transpose_x") if name == "x" else not attrs.get("transpose_y")
    return Arg(layout=swapped(spec.ndim)) if is_turned else None


def form_of(ctx: Context, attrs: Any) -> tuple[tuple[Any, Any], Product, list[Dimension]]:
    rows, columns, depth, transpose_x, transpose_y, batches = Factors.of(ctx, attrs)
    left, run = ((1, rows), 1) if transpose_x else ((depth, Fixed(1)), depth)
    right = (1, depth) if transpose_y else (columns, 1)
    product = Product(rows, columns, depth, *right, columns, rows * columns, run)
    return (matrix_element, left), product, batches


def _leads(ctx: Context, x: Spec, *others: Any, **attrs: Any) -> str | None:
    _, product, batches = form_of(ctx, attrs)
    batch, epilogue = prod(each.size for each in batches), Epilogue.of(ctx, attrs)
    given, taken = ctx.given[1], ctx.inputs[1]
    is_doubled = given.constant and given.device == taken.device and given.layout != taken.layout
    if is_doubled and product.rows > _FEW_ROWS and epilogue.expression is SUMS:
        return "would keep a turned copy of the weights, for little gain"
    return libraries_lead(ctx, x, product, batch, epilogue, _LIMITS)


@kernel(*PRODUCTS, name="light", args=_dense_along_depth, priority=PRIORITY, supports=_leads)
@kernel(*PRODUCTS, args=_dense_along_depth)
def tiled(ctx: Context, x: Spec, y: Spec, *others: Any, **attrs: Any) -> Run:
    return prepare_product(ctx, x, *form_of(ctx, attrs), Epilogue.of(ctx, attrs))
