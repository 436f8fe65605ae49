"""Every shared kernel. Of two that tie the first is chosen, so those of NumPy come last."""

from importlib import import_module

from opreg.backends.host.kernel import register

__all__ = ["register"]

_FAMILIES = (
    "attention",
    "indexing",
    "quantization",
    "quantized",
    "reduction",
    "resizing",
    "rotation",
    "slicing",
    "softmax",
    "standardization",
    "tiled.recurrent",
    "vectorised",
)

for _family in _FAMILIES:
    import_module(f"{__package__}.{_family}")
