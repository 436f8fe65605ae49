"""Values nested in tuples, lists and dicts."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from opreg.tensors.core import Tensor


def is_array(value: Any) -> bool:
    """A NumPy integer or bool is not one: like Python's, it is apt to be an axis or a flag."""
    if isinstance(value, np.generic):
        return not isinstance(value, np.integer | np.bool_)
    return isinstance(value, Tensor | np.ndarray) or (
        hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__")
    )


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        items = [map_leaves(function, item) for item in tree]
        return getattr(type(tree), "_make", type(tree))(items)
    return function(tree)


def flatten(tree: Any, leaves: list[Any]) -> Hashable:
    """Append the leaves in the order of `map_leaves`, and return a key for the nesting."""
    if isinstance(tree, dict):
        return tuple(tree), *[flatten(value, leaves) for value in tree.values()]
    if isinstance(tree, tuple | list):
        return type(tree), *[flatten(item, leaves) for item in tree]
    leaves.append(tree)
    return None
