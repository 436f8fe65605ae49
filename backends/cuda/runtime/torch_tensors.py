"""Taking torch's tensors without the exchange protocols, while both work on the default stream."""

import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from opreg import Spec, Tensor
from opreg.backends.cuda.language import VECTOR_BYTES
from opreg.backends.cuda.runtime.arrays import DeviceArray, dense_layout
from opreg.backends.cuda.runtime.memory import Lent
from opreg.dtypes import SUPPORTED
from opreg.layouts import Shape

_new = object.__new__


def dtype_on_default_stream(foreign: Any, index: int) -> np.dtype[Any] | None:
    """That of an ordinary torch tensor on this GPU, while torch works on its default stream."""
    torch = sys.modules.get("torch")
    if not torch or type(foreign) is not torch.Tensor or foreign.layout is not torch.strided:
        return None
    if not foreign.is_cuda or foreign.get_device() != index or foreign.is_nested:
        return None
    return None if _stream_getter(torch)(index) else _dtypes(torch).get(foreign.dtype)


def taker(device: Any) -> Callable[[Any], Tensor | None]:
    """What wraps a dense, aligned `torch.Tensor` that autograd has no part in, or else gives None.

    It runs for each input of each call, so it is written for speed.
    """
    torch, current, index = sys.modules["torch"], device.current, device.gpu.index
    place, stream_of = torch.device("cuda", index), _stream_getter(torch)
    unpack_dual = torch.autograd.forward_ad.unpack_dual

    @lru_cache(1024)
    def form_of(size: Any, strides: Shape, kind: Any, where: Any) -> tuple[Any, ...] | None:
        shape, dtype = tuple(size), _dtypes(torch).get(kind)
        if where != place or dtype is None or dtype.kind == "c" or 0 in shape:
            return None
        layout = dense_layout(shape, strides)
        spec = layout and Spec(shape, dtype, device=device).in_layout(layout)
        return (spec, spec.physical_shape, dtype) if spec else None

    def take(x: Any) -> Tensor | None:
        try:
            form = form_of(x.shape, x.stride(), x.dtype, x.device)
            address = form and x.data_ptr()
        except RuntimeError:  # it is sparse or nested, or has no memory
            return None
        stream = current.stream
        if not form or not address or address % VECTOR_BYTES or stream.handle or stream_of(index):
            return None
        if x.requires_grad or x.is_neg() or unpack_dual(x)[1] is not None:
            return None
        array, memory = _new(DeviceArray), _new(Lent)
        memory.home, memory.address, memory.owner, memory.lead = stream, address, x, 0
        memory.size, memory.guests, memory.is_exported = 0, (), False
        array.memory, (spec, array.shape, array.dtype) = memory, form
        return Tensor(array, spec)

    return take


def _stream_getter(torch: Any) -> Callable[[int], int]:
    quick = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # ten times the quicker
    return quick or (lambda index: torch.cuda.current_stream(index).cuda_stream)


@cache
def _dtypes(torch: Any) -> dict[Any, np.dtype[Any]]:
    return {getattr(torch, dtype.name): dtype for dtype in SUPPORTED}
