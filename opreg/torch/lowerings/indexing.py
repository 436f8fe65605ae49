"""Reading and writing at places that a tensor gives."""

from typing import Any

import numpy as np
from torch.nn import functional

from opreg.graph import Builder, Value
from opreg.torch.lowerings.common import as_value, aten, cast, filled, lowers, require, with_size

_INDEX = np.dtype(np.int64)
_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


@lowers(aten.embedding)
def _embedding(call: Builder, weight: Value, indices: Value, *for_the_gradient: Any) -> Any:
    return call("embedding", indices, weight)


@lowers(functional.embedding)
def _functional_embedding(
    call: Builder, input: Value, weight: Value, padding_idx: Any = None, max_norm: Any = None,
    norm_type: Any = 2.0, scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Any:  # fmt: skip
    require(max_norm is None, "max_norm writes to the weight")
    return call("embedding", input, weight)


@lowers("index_select")
def _index_select(call: Builder, input: Value, dim: int, index: Value) -> Any:
    return call("gather", input, call("reshape", index, -1), dim)


@lowers("gather")
def _gather(call: Builder, input: Value, dim: int, index: Value, *, sparse_grad: Any = 0) -> Any:
    return call("gather_elements", input, index, dim)


def _scattered(call: Builder, x: Value, axis: int, index: Value, src: Any, reduction: str) -> Any:
    if type(src) is Value and src.ndim:
        updates = call("slice", src, (0,) * index.ndim, index.sizes)
    else:
        updates = filled(call, index.sizes, src, x.dtype)
    return call("scatter_elements", x, index, updates, axis, reduction)


@lowers(aten.scatter, aten.scatter_)
def _scatter(call: Builder, input: Value, dim: int, index: Value, src: Any) -> Any:
    return _scattered(call, input, dim, index, src, "none")


@lowers(aten.scatter_add, aten.scatter_add_)
def _scatter_add(call: Builder, input: Value, dim: int, index: Value, src: Value) -> Any:
    return _scattered(call, input, dim, index, src, "add")


@lowers(aten.scatter_reduce, aten.scatter_reduce_)
def _scatter_reduce(
    call: Builder, input: Value, dim: int, index: Value, src: Value, reduce: str,
    *, include_self: bool = True,
) -> Any:  # fmt: skip
    require(include_self and reduce in _REDUCTIONS, "opreg combines updates with what was there")
    return _scattered(call, input, dim, index, src, _REDUCTIONS[reduce])


def _along(call: Builder, index: Value, like: Value, axis: int) -> Value:
    line = [-1 if at == axis % like.ndim else 1 for at in range(like.ndim)]
    return call("expand", call("reshape", index, line), like.sizes)


@lowers("index_copy")
def _index_copy(call: Builder, input: Value, dim: int, index: Value, source: Value) -> Any:
    if index.ndim == 1 and index.sizes[0] == 1:  # a step of decoding, which can then be in place
        return call("update_slice", input, source, call("reshape", index, ()), dim)
    return call("scatter_elements", input, _along(call, index, source, dim), source, dim)


@lowers(aten.index_add, aten.index_add_)
def _index_add(call: Builder, input: Value, dim: int, index: Value, source: Value) -> Any:
    return call("scatter_elements", input, _along(call, index, source, dim), source, dim, "add")


class _Places:
    """NumPy's advanced indexing, with the indexed axes moved to the front."""

    def __init__(self, call: Builder, x: Value, indices: tuple[Value | None, ...]) -> None:
        given = {axis: each for axis, each in enumerate(indices) if each is not None}
        are_masks = any(each.dtype in (bool, np.uint8) for each in given.values())
        require(not are_masks, "the number of elements that a mask picks depends on the data")
        rank = max(each.ndim for each in given.values())
        columns = [cast(call, each, _INDEX) for each in given.values()]
        for _ in range(2):  # there and back again, so that each has met all the others
            for at in range(1, len(columns)):
                columns[at] = call("expand", columns[at], columns[at - 1].sizes)
            columns.reverse()
        stacked = [call("reshape", each, (*each.sizes, 1)) for each in columns]
        self.indices = call("concat", stacked, -1)
        self.perm = (*given, *(axis for axis in range(x.ndim) if axis not in given))
        self.sizes = (*columns[0].sizes, *(x.sizes[axis] for axis in self.perm[len(given) :]))
        # Indexed axes that are neighbours keep their place in the result.
        before = min(given) if max(given) - min(given) < len(given) else 0
        rest = range(rank + before, len(self.sizes))
        self.result_perm = (*range(rank, rank + before), *range(rank), *rest)


@lowers(aten.index, aten._unsafe_index)
def _index(call: Builder, input: Value, indices: tuple[Value | None, ...]) -> Any:
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) == 1 and given[0][1].dtype.kind == "i":
        return call("gather", input, given[0][1], given[0][0])
    places = _Places(call, input, indices)
    picked = call("gather_nd", call("transpose", input, places.perm), places.indices)
    return call("transpose", picked, places.result_perm)


@lowers(aten.index_put, aten.index_put_, aten._unsafe_index_put)
def _index_put(
    call: Builder, input: Value, indices: Any, values: Value, accumulate: bool = False
) -> Any:
    values, (*skipped, last) = as_value(call, values, input.dtype), indices
    if last and last.dtype == bool and not (any(skipped) or values.ndim or accumulate):
        trailing = [1] * (input.ndim - len(skipped) - last.ndim)
        return call("where", call("reshape", last, (*last.sizes, *trailing)), values, input)
    places = _Places(call, input, indices)
    spread = call("expand", values, [places.sizes[axis] for axis in places.result_perm])
    updates = call("transpose", spread, np.argsort(places.result_perm).tolist())
    front = call("transpose", input, places.perm)
    out = call("scatter_nd", front, places.indices, updates, "add" if accumulate else "none")
    return call("transpose", out, np.argsort(places.perm).tolist())


@lowers(aten.one_hot)
def _one_hot(call: Builder, input: Value, num_classes: Any = -1) -> Any:
    require(num_classes > 0, "the number of classes depends on the data")
    index = call("reshape", input, (*input.sizes, 1))
    zeros = filled(call, with_size(index, -1, num_classes), 0, _INDEX)
    return _scattered(call, zeros, -1, index, 1, "none")
