"""A linear layer in floats whose weights are stored in 8 or 4 bits."""

from collections.abc import Iterator, Sequence
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.op import Attrs, Choice, Expr, lower
from opreg.ops import checks, linalg
from opreg.ops.activation import swish
from opreg.ops.arithmetic import multiply
from opreg.ops.composing import Call, rounded, widened
from opreg.ops.fused import SUMS, specs_after
from opreg.ops.int8 import with_epilogue
from opreg.ops.quantization import BYTES, dequantized, integers
from opreg.ops.sampling import DType, Rng, pick, values
from opreg.tensors import TensorLike


def packed_nibbles(weight: np.ndarray) -> np.ndarray:
    """Two rows in one: the lowest four bits of the first, and above them those of the second."""
    packed = weight[::2] & 15
    packed[: len(weight) // 2] |= weight[1::2] << 4
    return packed


def unpacked_nibbles(packed: np.ndarray) -> np.ndarray:
    """They are signed if `packed` is."""
    return np.stack([packed << 4 >> 4, packed >> 4], 1).reshape(2 * len(packed), *packed.shape[1:])


def _normalize(*inputs: Any, bits: Any, block_size: Any, epilogue: Expr) -> Attrs:
    checks.expect(checks.integer("bits", bits) in (4, 8), "4 or 8 bits", bits)
    return {"bits": int(bits), "block_size": checks.integer("block_size", block_size, 0)}


def _specs(
    x: Spec, weight: Spec, scale: Spec, *rest: Any, bits: int, block_size: int, epilogue: Expr
) -> Spec:
    zero_point, bias, operands = rest
    checks.rank("weight", weight, 2)
    checks.expect(x.ndim, "x of rank 1 or more", "a scalar")
    depth, columns = x.shape[-1], weight.shape[1]
    checks.shape("weight", weight, (-(-depth * bits // 8), columns))
    checks.shape("scale", scale, (-(-depth // block_size), columns) if block_size else (columns,))
    checks.shape("zero_point", zero_point, scale.shape)
    out = linalg.linear_specs(x, Spec((depth, columns), x.dtype), bias)
    checks.dtype("weight", weight, *BYTES)
    checks.dtype("scale", scale, x.dtype, np.float32)
    checks.dtype("zero_point", zero_point, weight.dtype)
    return specs_after(out, operands, epilogue, casts=True)


def _reference(
    x: Any, weight: Any, scale: Any, *rest: Any, bits: int, block_size: int, epilogue: Expr
) -> np.ndarray:
    zero_point, bias, operands = rest
    codes = unpacked_nibbles(weight)[: x.shape[-1]] if bits == 4 else weight
    along = {"axis": 0 if block_size else 1, "block_size": block_size}
    real = dequantized(codes, scale.astype(np.float64), zero_point, **along)
    sums = linalg.linear.op.reference(x.astype(np.float64), real, bias)  # type: ignore[attr-defined]
    return lower(epilogue, tuple(each.dtype for each in (x, *operands))).evaluate(sums, *operands)


def _parts(call: Call, *inputs: Any, bits: int, block_size: int, epilogue: Expr) -> Any:
    x, weight, scale, zero_point, bias, operands = inputs
    if bits == 4:
        moved_up = call("multiply", weight, 16)  # which drops the upper four bits
        pairs = call("floor_divide", call("concat", [moved_up, weight], 1), 16)
        rows = call("reshape", pairs, (2 * weight.shape[0], weight.shape[1]))
        weight = call("slice", rows, 0, x.shape[-1])
    along = (0 if block_size else 1), block_size
    real = call("dequantize_linear", weight, widened(call, scale), zero_point, *along)
    return with_epilogue(call, call("linear", x, rounded(call, real, x), bias), operands, epilogue)


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    gated = Expr.apply(multiply, Expr.apply(swish, SUMS), Expr.input(1))
    for index, batch in enumerate([(), (1,), (1,), (17,), (2, 2), (2, 17), (0,), (2,), (1, 1)]):
        (depth, columns), stored = pick(rng, 1, 70), BYTES[index % 4 > 1]
        bits, block_size = (8, 4)[index % 2], (0, 32, 6)[index % 3]
        own = (-(-depth // block_size), columns) if block_size else (columns,)
        scale = rng.uniform(0.5, 1, own) / 2**bits
        yield Sample(
            values(rng, dtype, *batch, depth),
            integers(rng, stored, -(-depth * bits // 8), columns),
            scale.astype(dtype if index % 2 else np.float32),
            np.asarray(integers(rng, stored, *own) >> 8 - bits) if index > 1 else None,
            values(rng, dtype, columns) if index % 4 else None,
            [values(rng, dtype, *batch, columns)] * (index == 3),
            bits=bits,
            block_size=block_size,
            epilogue=gated if index == 3 else SUMS,
        )


@define_op(
    inputs=["x", "weight", "scale", "zero_point?", "bias?", "*operands?"],
    dtypes=("float16", "bfloat16", "float32"),
    normalize=_normalize,
    infer=_specs,
    reference=_reference,
    decompose=_parts,
    samples=_samples,
)
def linear_weight_only(
    x: TensorLike,
    weight: TensorLike,
    scale: TensorLike,
    zero_point: TensorLike | None = None,
    bias: TensorLike | None = None,
    operands: Sequence[TensorLike] = (),
    *,
    bits: int = 8,
    block_size: int = 0,
    epilogue: Expr = SUMS,
    **choice: Unpack[Choice],
) -> Tensor:
    """`linear_with_epilogue` by `(weight - zero_point) * scale`, which is never stored.

    `weight` is `[in, out]`, in int8 or uint8. With 4 `bits`, a byte holds two rows, the first in
    its lower half. `scale` and `zero_point` are `[out]`, or `[blocks, out]` for each `block_size`
    rows.
    """
