"""Where torch and CuPy queue their work, which the exchange protocols do not tell."""

import sys
from functools import cache
from typing import Any

import numpy as np

from opreg.dtypes import SUPPORTED


def current_streams(index: int) -> list[int]:
    """The handles of this thread's current streams on a GPU, in the libraries that are in use."""
    handles = []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        handles.append(torch.cuda.current_stream(index).cuda_stream)
    if cupy := sys.modules.get("cupy"):
        handles.append(cupy.cuda.get_current_stream(index).ptr)
    return handles


def dtype_on_default_stream(foreign: Any, index: int) -> np.dtype[Any] | None:
    """That of an ordinary torch tensor on this GPU, while torch works on its default stream."""
    torch = sys.modules.get("torch")
    if not torch or type(foreign) is not torch.Tensor or foreign.layout is not torch.strided:
        return None
    if not foreign.is_cuda or foreign.get_device() != index or foreign.is_nested:
        return None
    raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # ten times the quicker
    handle = raw_stream(index) if raw_stream else torch.cuda.current_stream(index).cuda_stream
    return None if handle else _dtypes(torch).get(foreign.dtype)


@cache
def _dtypes(torch: Any) -> dict[Any, np.dtype[Any]]:
    return {getattr(torch, dtype.name): dtype for dtype in SUPPORTED}


def capture_stream() -> int:
    """The stream on which `torch.cuda.graph` records unless it is given one, or 0."""
    torch = sys.modules.get("torch")
    stream = torch and torch.cuda.graph.default_capture_stream
    return stream.cuda_stream if stream else 0
