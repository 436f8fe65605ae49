"""Matrix products."""

from typing import Any

from opreg.graph import Builder, Value
from opreg.graph.einsum import einsum
from opreg.graph.idioms import as_type, product
from opreg.onnx.table import register_lowering as lowers


@lowers("MatMul")
def matmul(call: Builder, x: Value, y: Value) -> Any:
    return product(call, x, y)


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

    left, right = (call("transpose", x, (1, 0)) if t else x for x, t in ((a, transA), (b, transB)))
    out = scaled(matmul(call, left, right), alpha)
    return as_type(call, call("add", out, scaled(c, beta)) if c and beta else out, a.dtype)


lowers("Einsum")(einsum)
