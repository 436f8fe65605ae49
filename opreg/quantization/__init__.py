"""What `opreg.quantize` returns, and its parts for a backend's own tools: docs/quantization.md."""

from opreg.quantization.model import QuantizedModel
from opreg.quantization.ranges import Histogram
from opreg.quantization.report import LayerLoss, Noise, Report

__all__ = ["Histogram", "LayerLoss", "Noise", "QuantizedModel", "Report"]
