"""Passing tensors between torch and opreg, without a copy where the memory suits."""

import operator
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opreg.devices import dlpack
from opreg.devices.core import HOST, Device, Spec, known_devices
from opreg.dtypes import SUPPORTED, bfloat16
from opreg.layouts import NHWC, PLAIN, Layout, Shape
from opreg.tensors.core import Tensor, as_tensor, find_device
from opreg.torch.compat import contiguous_strides, raw_stream

_GPU_ALIGNMENT = 16  # in bytes
_DEFAULT_STREAM = 1  # DLPack's number for it
_MAX_COPIED_BYTES = 2**20  # a GPU copies a result of this size sooner than DLPack shares it
DTYPES = {getattr(torch, dtype.name): dtype for dtype in SUPPORTED}
_TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def from_torch(tensor: torch.Tensor) -> Tensor:
    """The caller takes care of autograd."""
    if tensor.is_cpu and tensor.dtype != torch.bfloat16:
        return as_tensor(tensor.numpy(force=True))  # several times quicker than DLPack
    if tensor.is_cuda and _is_shareable(tensor):
        return _on_gpu(tensor, owner=tensor)
    return as_tensor(tensor.detach())


def _on_gpu(tensor: torch.Tensor, owner: torch.Tensor | None) -> Tensor:
    device, shape = _gpu(index := tensor.get_device()), tuple(tensor.shape)
    place, dtype = (_stream(index), tensor.data_ptr(), shape, tensor.stride()), DTYPES[tensor.dtype]
    array, layout = device.share(owner, *place, dtype)
    return Tensor(array, _spec(shape, dtype, layout, device))


def is_shared_whole(tensor: torch.Tensor) -> bool:
    """Whether a write to `from_torch(tensor)` reaches it, at any size. It may be an example."""
    strides, dense = tensor.stride(), contiguous_strides(tensor.shape)
    is_dense = all(map(statically_known_true, map(operator.eq, strides, dense)))
    return is_dense and not tensor.is_conj() and not tensor.is_neg()


def is_misaligned(tensor: torch.Tensor) -> bool:
    """Whether `from_torch` copies it even so, which dynamo does not guard against."""
    return tensor.is_cuda and tensor.data_ptr() % _GPU_ALIGNMENT > 0


class State:
    """`from_torch` for a tensor that is written in place, such as a cache.

    It gives the same array each time, since launches and CUDA graphs are bound to arrays. On
    torch's own stream that array does not hold the tensor. So a finished text's cache is freed,
    and the next one, which torch is apt to put in its place, needs no new graph.
    """

    def __init__(self) -> None:
        self._last: tuple[Any, Any] = None, None

    def __call__(self, tensor: torch.Tensor) -> Tensor:
        stream = _common_stream(tensor)
        place, (known, shared) = (tensor.data_ptr(), tensor.shape, stream), self._last
        if place != known or is_misaligned(tensor):
            is_held = stream is None or is_misaligned(tensor) or not _is_shareable(tensor)
            shared = from_torch(tensor.detach()) if is_held else _on_gpu(tensor, owner=None)
            self._last = place, shared
        return shared


def _common_stream(tensor: torch.Tensor) -> int | None:
    """That on which both torch and we would now work on it, if there is one."""
    if not tensor.is_cuda or not _gpu(index := tensor.get_device()).can_record:
        return None
    return stream if _gpu(index).current.stream.handle == (stream := _stream(index)) else None


def device_of(device: torch.device) -> Device:
    return HOST if device.type == "cpu" else _gpu(device.index)


def _is_shareable(tensor: torch.Tensor) -> bool:
    is_lazy = tensor.is_conj() or tensor.is_neg()
    has_memory = tensor.layout is torch.strided and tensor.numel() and tensor.data_ptr()
    return bool(has_memory and not is_lazy and tensor.dtype in DTYPES)


@lru_cache(1024)
def _spec(shape: Shape, dtype: np.dtype[Any], layout: Layout, device: Device) -> Spec:
    return Spec(shape, dtype, device=device).in_layout(layout)


def to_torch(tensor: Tensor, device: torch.device, strides: Sequence[int]) -> torch.Tensor:
    """torch decides what `view` may do by the strides, so they must be those that it expects."""
    is_channels_last = len(strides) == 4 and strides[1] < strides[3]
    tensor = tensor.to(HOST if device.type == "cpu" else None, NHWC if is_channels_last else PLAIN)
    if is_channels_last:
        # Detached, since autograd forbids writing to a view that a custom function made.
        result = _shared(tensor._view(tensor.spec.transposed(_TO_NHWC))).permute(_TO_NCHW).detach()
    else:
        result = _shared(tensor)
    if result.stride() == tuple(strides) and result.device == device:
        return result
    sized = zip(result.shape, result.stride(), strides, strict=True)
    if result.device == device and all(size == 1 or has == wants for size, has, wants in sized):
        return result.as_strided(result.shape, strides).detach()
    fresh = torch.empty_strided(result.shape, strides, dtype=result.dtype, device=device)
    return fresh.copy_(result)


def _shared(tensor: Tensor) -> torch.Tensor:
    if tensor.device == HOST and tensor.dtype != bfloat16:
        return torch.as_tensor(tensor.numpy(), device="cpu")  # dynamo slows `from_numpy`
    kind, index = tensor.__dlpack_device__()
    if kind == dlpack.CPU:
        return torch.from_dlpack(tensor)
    is_small = tensor.spec.nbytes <= _MAX_COPIED_BYTES
    if tensor.device.can_record and (is_small or _is_capturing(index)):
        copy = torch.empty(tensor.shape, dtype=_TORCH_DTYPES[tensor.dtype], device=index)
        if tensor.size:
            tensor.device.copy_into(from_torch(copy)._array, tensor._read(tensor.device))
        return copy
    # Given a capsule, torch skips a negotiation that takes longer than a small model's layer.
    return torch.from_dlpack(tensor.__dlpack__(stream=_stream(index) or _DEFAULT_STREAM))


def on_current_stream(device: torch.device) -> AbstractContextManager[None]:
    """Have our kernels queue where torch's do."""
    if device.type != "cuda" or not (stream := _stream(device.index)):
        return nullcontext()
    if not _is_capturing(device.index):
        return _gpu(device.index).use_stream(stream)

    def borrow(size: int) -> tuple[int, torch.Tensor]:
        block = torch.empty(size, dtype=torch.uint8, device=device)
        return block.data_ptr(), block

    return _gpu(device.index).join_recording(stream, borrow)


def is_capturing(device: torch.device) -> bool:
    """Whether torch is recording a CUDA graph there, which then needs memory of torch's."""
    return device.type == "cuda" and _is_capturing(device.index)


def _is_capturing(index: int) -> bool:
    return bool(_stream(index)) and torch.cuda.is_current_stream_capturing()


def _stream(index: int) -> int:
    return raw_stream(index)


def _gpu(index: int) -> Any:
    return known_devices.get(name := f"cuda:{index}") or find_device(name)
