"""Tensors, constants and the conversions between their forms."""

from opreg.tensors.conversions import Transform
from opreg.tensors.core import Tensor, TensorLike, constant, tensor

__all__ = ["Tensor", "TensorLike", "Transform", "constant", "tensor"]
