"""ONNX files as models: `opreg.load` calls `read`. See docs/onnx.md."""

try:
    import onnx  # noqa: F401
except ModuleNotFoundError as error:
    remedy = "ONNX files need `pip install 'opreg[onnx]'`"
    raise ModuleNotFoundError(f"{error}; {remedy}", name=error.name) from None

from opreg.onnx import lowerings  # noqa: F401
from opreg.onnx.backend import Backend
from opreg.onnx.reader import read
from opreg.onnx.table import register_lowering, supported_ops

__all__ = ["Backend", "read", "register_lowering", "supported_ops"]
