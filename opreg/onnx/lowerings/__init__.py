"""The built-in lowerings. Each is registered as anybody's would be.

What one opset gives as an attribute and a later one as an input is one parameter.
"""

from opreg.onnx.lowerings import (
    attention,
    control,
    elementwise,
    indexing,
    microsoft,
    norms,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    shapes,
    spectra,
    trigonometry,
    windows,
)

__all__ = [
    "attention",
    "control",
    "elementwise",
    "indexing",
    "microsoft",
    "norms",
    "products",
    "quantized",
    "random",
    "recurrent",
    "reductions",
    "resizing",
    "sampling",
    "shapes",
    "spectra",
    "trigonometry",
    "windows",
]
