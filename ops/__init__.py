"""The built-in ops. Each takes `backend=` and `kernel=` beside its own arguments."""

from opreg.ops.activation import (
    gelu,
    hard_sigmoid,
    hard_swish,
    leaky_relu,
    relu,
    relu6,
    sigmoid,
    swish,
    tanh,
)
from opreg.ops.arithmetic import add, divide, multiply, subtract
from opreg.ops.convolution import conv2d, fused_conv2d
from opreg.ops.corner_pooling import (
    bottom_pool,
    bottom_pool_grad,
    left_pool,
    left_pool_grad,
    right_pool,
    right_pool_grad,
    top_pool,
    top_pool_grad,
)
from opreg.ops.interpolation import bilinear_interp, nearest_interp
from opreg.ops.linalg import linear, matmul
from opreg.ops.manipulation import cast, concat, reshape, transpose
from opreg.ops.normalization import batch_norm, softmax
from opreg.ops.patches import col2im, fold, im2col, unfold
from opreg.ops.pooling import max_pool2d_v2, max_pool2d_v2_grad, pool2d
from opreg.ops.quantized_convolution import conv2d_xpu
from opreg.ops.transposed_convolution import conv2d_transpose

__all__ = [
    "add",
    "batch_norm",
    "bilinear_interp",
    "bottom_pool",
    "bottom_pool_grad",
    "cast",
    "col2im",
    "concat",
    "conv2d",
    "conv2d_transpose",
    "conv2d_xpu",
    "divide",
    "fold",
    "fused_conv2d",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "im2col",
    "leaky_relu",
    "left_pool",
    "left_pool_grad",
    "linear",
    "matmul",
    "max_pool2d_v2",
    "max_pool2d_v2_grad",
    "multiply",
    "nearest_interp",
    "pool2d",
    "relu",
    "relu6",
    "reshape",
    "right_pool",
    "right_pool_grad",
    "sigmoid",
    "softmax",
    "subtract",
    "swish",
    "tanh",
    "top_pool",
    "top_pool_grad",
    "transpose",
    "unfold",
]
