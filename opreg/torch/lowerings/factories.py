"""Calls that make a tensor of numbers, or fill one."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Value
from opreg.tensors.trees import flatten
from opreg.torch.lowerings.common import (
    as_value,
    aten,
    cast,
    filled,
    lowers,
    prims,
    require,
    unpacked,
)
from opreg.torch.symbols import Example


def _plain(options: dict[str, Any]) -> None:
    """The others say no more than the result's example does."""
    require(options.get("out") is None, "it writes to `out`")
    require(not options.get("pin_memory"), "opreg pins no memory")


@lowers(torch.tensor, torch.as_tensor, torch.scalar_tensor, aten.scalar_tensor)
def _tensor(call: Builder, data: Any, dtype: Any = None, *, result: Example, **options: Any) -> Any:
    _plain(options)
    flatten(data, leaves := list[Any]())
    is_nested = type(data) is not Value and any(type(leaf) is Value for leaf in leaves)
    require(not is_nested, "it reads the values of tensors")
    return as_value(call, data, result.dtype)


@lowers(aten.full, torch.full)
def _full(call: Builder, size: Any, fill_value: Any, *, result: Example, **options: Any) -> Any:
    _plain(options)
    return filled(call, size, fill_value, result.dtype)


@lowers(aten.new_full, Tensor.new_full)
def _new_full(
    call: Builder, input: Value, size: Any, fill_value: Any, *, result: Example, **options: Any
) -> Any:
    return _full(call, size, fill_value, result=result, **options)


@lowers("full_like", "fill")
def _full_like(
    call: Builder, input: Value, fill_value: Any, *, result: Example, **options: Any
) -> Any:
    return _full(call, input.sizes, fill_value, result=result, **options)


def _register(name: str, value: int, *also_like: str) -> None:
    @lowers(name)
    def of_size(
        call: Builder, *sizes: Any, size: Any = None, result: Example, **options: Any
    ) -> Any:
        return _full(call, size or unpacked(sizes), value, result=result, **options)

    @lowers(f"new_{name}")
    def new(call: Builder, input: Value, *sizes: Any, result: Example, **options: Any) -> Any:
        return of_size(call, *sizes, result=result, **options)

    @lowers(f"{name}_like", *also_like)
    def like(call: Builder, input: Value, *, result: Example, **options: Any) -> Any:
        return _full(call, input.sizes, value, result=result, **options)


_register("empty", 0)
_register("ones", 1)
_register("zeros", 0, "zero")


@lowers(Tensor.copy_, aten.copy_, aten.copy)
def _copy(call: Builder, input: Value, src: Any, non_blocking: bool = False) -> Any:
    source = as_value(call, src, input.dtype)
    if source.ndim > input.ndim:
        source = call("reshape", source, source.sizes[source.ndim - input.ndim :])
    return call("expand", source, input.sizes)


def _count(start: Any, end: Any, step: Any) -> int:
    is_whole = all(type(each) is int for each in (start, end, step))
    return len(range(start, end, step)) if is_whole else max(math.ceil((end - start) / step), 0)


@lowers(torch.arange, aten.arange)
def _arange(
    call: Builder,
    start: Any = 0,
    end: Any = None,
    step: Any = 1,
    *,
    result: Example,
    **options: Any,
) -> Any:
    _plain(options)
    start, end = (0, start) if end is None else (start, end)
    wide = np.dtype(np.float64 if is_inexact(result.dtype) else np.int64)
    count = call.on_host(_count, start, end, step)
    values = call("arange", as_value(call, start, wide), as_value(call, step, wide), count)
    return cast(call, values, result.dtype)


@lowers(prims.iota)
def _iota(call: Builder, length: Any, *, start: Any, step: Any, result: Example, **_: Any) -> Any:
    return _arange(call, start, start + length * step, step, result=result)
