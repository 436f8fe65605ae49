"""Memory descriptors: oneDNN's word for a spec."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from opreg import Layout, Spec, bfloat16
from opreg.backends.onednn.library import Refused, dnnl
from opreg.layouts import Shape, strides_of

_MAX_RANK = 12
_KEPT = 256  # one op's output is the next one's input, and weights outlast the images' sizes
_TYPES = {bfloat16: 2, np.dtype(np.float32): 3, np.dtype(np.uint8): 6}
_ANY_TAG = 1
_BLOCKED_TAGS = {"nChw8c": 102, "nChw16c": 78}


class Memory:
    """How a buffer's bytes are arranged. Equal arrangements compare equal."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.nbytes: int = dnnl.c.dnnl_memory_desc_get_size(handle)

    @classmethod
    def of(cls, spec: Spec) -> Memory:
        return cls._laid_out(spec.shape, spec.dtype, spec.layout, spec.layout.order)

    @classmethod
    @lru_cache(_KEPT)
    def _laid_out(cls, shape: Shape, dtype: np.dtype[Any], layout: Layout, order: Any) -> Memory:
        """`order` is for the cache, since layouts of one name are equal."""
        if not layout.blocks:
            return cls.strided(shape or (1,), dtype, strides_of(shape, layout) or [1])
        if layout not in _BLOCKED_TAGS:
            raise Refused(f"has no layout {layout}")
        return cls._create("tag", shape, dtype, _BLOCKED_TAGS[layout])

    @classmethod
    def for_moving(cls, spec: Spec) -> Memory:
        """For copies. bfloat16 goes as pairs of bytes, or it would lose its subnormals and -0."""
        if spec.dtype != bfloat16:
            return cls.of(spec)
        if spec.layout.blocks:
            raise Refused("cannot copy blocked bfloat16 exactly")
        strides = [2 * stride for stride in strides_of(spec.shape, spec.layout)]
        return cls.strided((*spec.shape, 2), np.dtype(np.uint8), [*strides, 1])

    @classmethod
    def strided(cls, shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int]) -> Memory:
        return cls._create("strides", shape, dtype, list(strides))

    @classmethod
    @lru_cache(_KEPT)
    def unarranged(cls, spec: Spec) -> Memory:
        """A request that the primitive choose the arrangement."""
        return cls._create("tag", spec.shape, spec.dtype, _ANY_TAG)

    @classmethod
    def _create(cls, way: str, shape: Sequence[int], dtype: np.dtype[Any], how: Any) -> Memory:
        if dtype not in _TYPES:
            raise Refused(f"has no {dtype}")
        if len(shape) > _MAX_RANK or not all(shape):
            raise Refused(f"takes up to {_MAX_RANK} axes, none empty, not shape {tuple(shape)}")
        function = f"memory_desc_create_with_{way}"
        return cls(dnnl.create(function, "memory_desc", len(shape), shape, _TYPES[dtype], how))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Memory):
            return NotImplemented
        return self is other or bool(dnnl.c.dnnl_memory_desc_equal(self.handle, other.handle))

    def __hash__(self) -> int:
        return self.nbytes


def flat(spec: Spec) -> Spec:
    """The same bytes as one vector, channel padding included."""
    return Spec((spec.nbytes // spec.dtype.itemsize,), spec.dtype)
