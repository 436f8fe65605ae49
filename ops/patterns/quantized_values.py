"""What the patterns of quantised models know about a value."""

from typing import Any, NamedTuple

import numpy as np

from opreg.graph import Builder, Node, Value
from opreg.graph.favourites import is_favoured
from opreg.ops.patterns.common import LAST_RESORT, SPELLING, meant
from opreg.ops.quantization import BYTES

# Before any pattern reads the floats of a weight, and after all have seen the linear ops.
FIRST, LAST = SPELLING + 10, LAST_RESORT - 10


class Codes(NamedTuple):
    """The arguments of `dequantize_linear`. With a single scale, `axis` is None."""

    x: Value
    scale: Value
    zero_point: Value | None
    axis: int | None
    block_size: int

    def dequantized(self, call: Builder) -> Value:
        along = self.axis or 0, self.block_size
        return call("dequantize_linear", self.x, self.scale, self.zero_point, *along)

    def transposed(self, call: Builder, perm: tuple[int, ...]) -> "Codes":
        x, *terms = (
            call("transpose", each, perm) if each and (self.block_size or not at) else each
            for at, each in enumerate(self[:3])
        )
        axis = None if self.axis is None else perm.index(self.axis)
        return Codes(x, terms[0], terms[1], axis, self.block_size)  # type: ignore[arg-type]


def made_by(value: Value, op: str) -> Node:
    """Others may read the value too, so its node is no part of what a pattern finds."""
    node = value.made_by(op)
    meant(node and not node.request.kernel and not is_favoured(node))
    assert node
    return node


def codes_of(call: Builder, real: Value) -> Codes:
    """The bytes that a value is dequantised from."""
    if real.is_constant and (node := real.made_by("transpose")):
        return codes_of(call, node.inputs[0]).transposed(call, node.call.attrs["perm"])
    if real.is_constant and (node := real.made_by("cast")) and real.dtype.kind not in "biu":
        return codes_of(call, node.inputs[0])
    node = made_by(real, "dequantize_linear")
    x, scale, zero_point = (
        each if each is None or type(each) is Value else call.constant(each, spec.dtype)
        for each, spec in zip(node.inputs, node.specs, strict=True)
    )
    assert x and scale
    meant(x.dtype.name in BYTES and real.dtype.itemsize <= 4 and not node.has_sizes)
    axis, block_size = node.call.attrs["axis"], node.call.attrs["block_size"]
    return Codes(
        x, scale, without_zeros(call, zero_point), None if scale.size == 1 else axis, block_size
    )


def without_zeros(call: Builder, zero_point: Value | None) -> Value | None:
    """Kernels are faster without a zero point."""
    is_zero = zero_point and zero_point.is_constant and not call.decide(np.any, zero_point)
    return None if is_zero else zero_point


def per_tensor(call: Builder, real: Value) -> Codes:
    codes = codes_of(call, real)
    meant(codes.axis is None)
    return codes


def numbers_of(call: Builder, scale: Value, zero_point: Value | None) -> dict[str, Any]:
    """Of a quantisation that is the same for all elements and in every call."""
    meant(all(each is None or each.is_constant for each in (scale, zero_point)))
    meant(scale.dtype == np.float32 and scale.size == 1)
    step = call.decide(np.ndarray.item, scale)
    meant(2.0**-126 <= step <= 2.0**126)  # so that it has a reciprocal
    return {
        "scale": step,
        "zero_point": call.decide(np.ndarray.item, zero_point) if zero_point else 0,
    }
