"""In a graph, one of our kernels starts while the one before still runs, which hides a microsecond.

A kernel admits the next early only if that is ours too, and so waits before it reads. Some of
cuDNN's ask for an early start, and then read their residual without waiting.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from opreg.backends.cuda.runtime.driver import call


def laid_out(words: Sequence[int]) -> tuple[Any, Any]:
    """A kernel's parameters, and the table of their addresses."""
    kind = ctypes.c_uint64 * len(words)
    start = ctypes.addressof(values := kind(*words))
    return values, kind(*range(start, start + 8 * len(words), 8))


def launch_early(stream: Any, config: Any, function: Any, words: Any) -> Any:
    """On a stream under capture. The last of `words` says whether the kernel admits the next."""
    early = cu.CUlaunchAttribute()
    early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [early], 1
    values, table = laid_out(words[:])
    with stream.gpu.entered():
        if stream.last_kernel and _last_nodes(stream) == stream.last_kernel[0]:
            _admit_next(*stream.last_kernel)
        (status,) = cu.cuLaunchKernelEx(config, function, ctypes.addressof(table), 0)
        stream.last_kernel = None if status else (_last_nodes(stream), values, table)
    return status


def _last_nodes(stream: Any) -> list[int]:
    return list(map(int, call(cu.cuStreamGetCaptureInfo, stream.native)[3]))


def _admit_next(nodes: list[int], values: Any, table: Any) -> None:
    (node,), values[-1] = nodes, True
    parameters = call(cu.cuGraphKernelNodeGetParams, node)
    parameters.kernelParams = ctypes.addressof(table)
    call(cu.cuGraphKernelNodeSetParams, node, parameters)
