"""The ops that ONNX Runtime's optimiser and quantiser leave in a file, taken apart again."""

from opreg.onnx.lowerings.microsoft import attention, fused, quantized

__all__ = ["attention", "fused", "quantized"]
