"""The built-in patterns. Each is registered as anybody's would be."""

from opreg.ops.patterns import (
    activations,
    attention,
    batching,
    excitation,
    norms,
    packing,
    products,
    quantized_flow,
    quantized_layers,
    reductions,
    rotation,
    weights,
)

__all__ = [
    "activations",
    "attention",
    "batching",
    "excitation",
    "norms",
    "packing",
    "products",
    "quantized_flow",
    "quantized_layers",
    "reductions",
    "rotation",
    "weights",
]
