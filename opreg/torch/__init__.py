"""opreg inside PyTorch: the `torch.compile` backend, and ops that take part in autograd."""

from opreg.torch import lowerings as _lowerings  # noqa: F401  (it fills the table)
from opreg.torch.compat import on_recompile_limit as _on_recompile_limit
from opreg.torch.compiler import compile_graph
from opreg.torch.compiler import report_recompile_limit as _report_recompile_limit
from opreg.torch.functions import wrap
from opreg.torch.opacity import hide_from_dynamo as _hide_from_dynamo
from opreg.torch.subgraph import explain
from opreg.torch.table import register_lowering

_hide_from_dynamo()
_on_recompile_limit(_report_recompile_limit)

top_pool = wrap("top_pool")
bottom_pool = wrap("bottom_pool")
left_pool = wrap("left_pool")
right_pool = wrap("right_pool")
max_pool2d_v2 = wrap("max_pool2d_v2")
unfold = wrap("unfold")
fold = wrap("fold")
im2col = wrap("im2col")
col2im = wrap("col2im")

__all__ = [
    "bottom_pool",
    "col2im",
    "compile_graph",
    "explain",
    "fold",
    "im2col",
    "left_pool",
    "max_pool2d_v2",
    "register_lowering",
    "right_pool",
    "top_pool",
    "unfold",
    "wrap",
]
