"""Holding compiled models to eager torch."""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

import opreg

# oneDNN comes only with Linux on x86-64.
HOST = "onednn" if "onednn" in {kernel.backend for kernel in opreg.kernels("conv2d")} else "cpu"


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="opreg", dynamic=dynamic, options=options)


def assert_same(ours, theirs, share=1e-5):
    """Each tensor is within `share` of its largest value, and lies in memory as torch's does."""
    for got, expected in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        is_inexact = expected.numel() and (expected.is_floating_point() or expected.is_complex())
        tolerance = share * expected.abs().max().item() if is_inexact else 0
        torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)
        assert got.is_contiguous() == expected.is_contiguous()


def check(fast, model, *inputs, share=1e-5):
    """The trace of one call. Two calls follow it, which replay; each has inputs of its own."""

    def run(function):
        given = [tensor.clone() for tensor in inputs]
        return function(*given), given

    expected = run(model)
    with opreg.trace() as trace:
        assert_same(run(fast), expected, share)
    for _ in range(2):
        assert_same(run(fast), expected, share)
    return trace


def ops_in(trace):
    return Counter(call.op for call in trace.calls)


def left_in_torch(trace):
    return {
        fallback.op: fallback.reason for fallback in trace.fallbacks if fallback.used == "torch"
    }
