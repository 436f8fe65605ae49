"""The built-in lowerings. Each is registered as anybody's would be.

An attribute that Paddle lets a tensor give arrives as an input, and any other by name.
"""

from opreg.paddle.lowerings import (
    control,
    detection,
    elementwise,
    filling,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)

__all__ = [
    "control",
    "detection",
    "elementwise",
    "filling",
    "indexing",
    "layers",
    "quantized",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "windows",
]
