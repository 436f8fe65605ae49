"""Matrix products."""

from typing import Any

from opreg.graph import Builder, Value
from opreg.graph.einsum import einsum
from opreg.graph.idioms import as_type, product
from opreg.onnx.table import register_lowering as lowers


@lowers("MatMul")
def matmul(call: Builder, x: Value, y: Value) -> Any:
    return product(call, x, y)


def transposed(call: Builder, x: Value, is_wanted: int) -> Value:
    """With its last two axes swapped, if it has two."""
    perm = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return call("transpose", x, perm) if is_wanted and x.ndim > 1 else x


@lowers("Gemm")
def gemm(
    call: Builder,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    def scaled(x: Value, factor: float) -> Value:
        return x if factor == 1 else call("multiply", x, factor)

    out = scaled(matmul(call, transposed(call, a, transA), transposed(call, b, transB)), alpha)
    return as_type(call, call("add", out, scaled(c, beta)) if c and beta else out, a.dtype)


lowers("Einsum")(einsum)
