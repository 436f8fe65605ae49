"""Passing tensors between torch and opreg, without a copy where the memory suits."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from opreg import dlpack
from opreg.devices import HOST, known_devices
from opreg.dtypes import bfloat16
from opreg.layouts import NHWC, PLAIN
from opreg.spec import Spec
from opreg.tensors import Tensor, as_tensor, find_device

_DEFAULT_STREAM = 1  # DLPack's number for it
_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def from_torch(tensor: torch.Tensor) -> Tensor:
    """The caller takes care of autograd."""
    if tensor.is_cpu and tensor.dtype != torch.bfloat16:
        return as_tensor(tensor.numpy(force=True))  # several times quicker than DLPack
    if tensor.is_cuda and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg()):
        device = _gpu(tensor.get_device())
        array, layout = device.borrow(tensor)
        return Tensor(
            array, Spec(tuple(tensor.shape), array.dtype, device=device).in_layout(layout)
        )
    return as_tensor(tensor.detach())


def to_torch(tensor: Tensor, device: torch.device, strides: Sequence[int]) -> torch.Tensor:
    """torch decides what `view` may do by the strides, so they must be those that it expects."""
    is_channels_last = len(strides) == 4 and strides[1] < strides[3]
    tensor = tensor.to(HOST if device.type == "cpu" else None, NHWC if is_channels_last else PLAIN)
    if is_channels_last:
        # Detached, since autograd forbids writing to a view that a custom function made.
        result = _shared(tensor._view(tensor._spec.transposed(_TO_NHWC))).permute(_TO_NCHW).detach()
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
        return torch.from_numpy(tensor.numpy())
    kind, index = tensor.__dlpack_device__()
    if kind == dlpack.CPU:
        return torch.from_dlpack(tensor)
    # Given a capsule, torch skips a negotiation that takes longer than a small model's layer.
    return torch.from_dlpack(tensor.__dlpack__(stream=_stream(index) or _DEFAULT_STREAM))


def on_current_stream(device: torch.device) -> AbstractContextManager[None]:
    """Have our kernels queue where torch's do."""
    if device.type != "cuda" or not (stream := _stream(device.index)):
        return nullcontext()
    return _gpu(device.index).use_stream(stream)


def _stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def _gpu(index: int) -> Any:
    return known_devices.get(name := f"cuda:{index}") or find_device(name)
