"""Paddle's inference models, without Paddle: `opreg.load` calls `read`. See docs/paddle.md."""

from opreg.paddle import lowerings  # noqa: F401
from opreg.paddle.reader import read
from opreg.paddle.table import register_lowering, supported_ops

__all__ = ["read", "register_lowering", "supported_ops"]
