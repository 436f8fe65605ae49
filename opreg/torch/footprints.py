"""Seeing that nothing has happened to some tensors, without a call of torch's for each.

A model has hundreds of weights, and two such calls for each take longer than a GPU takes to run it.
So this reads, all at once, the words in which torch keeps where a tensor's memory is and whose.
"""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from opreg.torch import compat

_WORD = ctypes.sizeof(ctypes.c_size_t)
_TENSOR_WORDS, _STORAGE_WORDS = 22, 6  # the first of each, which lie well within it
# Only a method of this array is kept, since printing the array would read the unmapped start.
_words_at = np.asarray((ctypes.c_size_t * (sys.maxsize >> 8)).from_address(_WORD)).take


class Footprint:
    """It keeps nothing alive: ask it only while `tensors` and their storages are."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        in_tensor, in_storage = _telling_words()
        self._places = np.concatenate(
            [
                _places([compat.object_address(x) for x in tensors], in_tensor),
                _places([compat.object_address(x.untyped_storage()) for x in tensors], in_storage),
            ]
        )
        self._words = _words_at(self._places).tobytes()

    def is_intact(self) -> bool:
        """Whether they are on the same memory, and still marked as copy-on-write."""
        return _words_at(self._places).tobytes() == self._words


def _places(addresses: Sequence[int], words: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.add.outer(np.array(addresses, np.intp) // _WORD - 1, words).ravel()


@cache
def _telling_words() -> tuple[np.ndarray, np.ndarray]:
    """Found by trial: a tensor's storage and offset, and a storage's memory and its owner."""

    def words_of(owner: object, count: int) -> np.ndarray:
        return _words_at(_places([compat.object_address(owner)], range(count)))

    with torch.inference_mode(False):
        whole = torch.empty(offset := 12345, dtype=torch.uint8, device="cpu")
        part, storage = whole[offset:], whole.untyped_storage()
        own, address = words_of(part, _TENSOR_WORDS), storage.data_ptr()
        unmarked = words_of(storage, _STORAGE_WORDS)
        compat.lazy_clone(whole)
        marked = words_of(storage, _STORAGE_WORDS)
    signs = own == compat.object_address(storage), own == offset, marked == address
    if not all(map(np.any, (*signs, marked != unmarked))):
        raise compat.unsupported("keeps a tensor's memory elsewhere")
    return np.flatnonzero(signs[0] | signs[1]), np.flatnonzero(signs[2] | (marked != unmarked))
