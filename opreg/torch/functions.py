"""Ops as functions of torch tensors, which take part in autograd."""

from __future__ import annotations

import contextvars
import json
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from typing import Any

import numpy as np
import torch

from opreg.devices.core import Spec
from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.gradients import input_gradients, needed_names
from opreg.dtypes import as_dtype
from opreg.errors import InvalidArgumentError, InvalidTypeError, KernelNotFoundError
from opreg.op.call import Call
from opreg.op.definition import Attrs, Op
from opreg.registry import default_dispatcher
from opreg.tensors.core import outputs_of
from opreg.tensors.operands import specs_of
from opreg.tensors.trees import flatten, map_leaves
from opreg.torch.compat import channels_last_strides, contiguous_strides
from opreg.torch.table import register_lowering
from opreg.torch.tensors import from_torch, on_current_stream, to_torch

MAX_WRAPPED = 256
_REAL = (torch.Tensor, torch.nn.Parameter)
# Gradients read only the shapes of these, so that they may be overwritten, as in torch.
_SHAPE_ONLY = {"col2im": "col", "im2col": "im", "max_pool2d_v2": "out", "unfold": "x"}


def wrap(op: str | Callable[..., Any]) -> Callable[..., Any]:
    """An op, as a function that takes and returns torch tensors and uses the op's `gradient`."""
    return _wrapped(default_dispatcher.op(op))


@lru_cache(MAX_WRAPPED)
def _wrapped(definition: Op) -> Callable[..., Any]:
    name = definition.name

    @wraps(definition.function, updated=())
    def function(*inputs: Any, **attrs: Any) -> Any:
        return dispatch(default_dispatcher, name, *inputs, **attrs)

    if definition.infer is None:
        return torch.compiler.disable(function)  # a graph needs the shapes ahead of the values
    torch.compiler.allow_in_graph(function)
    register_lowering(function)(
        lambda call, /, *args, **attrs: call(definition.key, *args, **attrs)
    )
    return function


def dispatch(dispatcher: Dispatcher, name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """`opreg.dispatch` for torch tensors."""
    op = dispatcher.op(name)
    choice = {key: attrs.pop(key) for key in ("backend", "kernel") if key in attrs}
    try:
        bound = op.signature.bind(*inputs, **attrs)
    except TypeError as error:
        raise InvalidTypeError(f"[{name}] {error}") from None
    bound.apply_defaults()
    tensors: list[torch.Tensor] = []
    arguments = map_leaves(partial(_set_aside, tensors), bound.arguments | choice)
    if not tensors:
        raise InvalidTypeError(f"[{name}] expected a torch tensor among the inputs, got none")
    results = _Differentiable.apply(dispatcher, op, arguments, *tensors)
    return results[0] if len(results) == 1 else results


class _Slot(int):
    """Stands among a call's arguments for one of its tensors."""


def _set_aside(tensors: list[torch.Tensor], leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt | torch.SymFloat):
        return leaf.node.pytype(leaf)  # attributes are fixed in a graph
    if not isinstance(leaf, torch.Tensor):
        return leaf
    tensors.append(leaf)
    return _Slot(len(tensors) - 1)


def _filled(arguments: Attrs, tensors: Sequence[Any]) -> Attrs:
    return map_leaves(lambda leaf: tensors[leaf] if type(leaf) is _Slot else leaf, arguments)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, dispatcher: Dispatcher, op: Op, arguments: Attrs, *tensors: torch.Tensor
    ) -> Any:
        if all(type(tensor) in _REAL for tensor in tensors):
            results = _compute(dispatcher, op.name, arguments, tensors)
        else:  # a compiler is tracing, and must find an op of torch's
            results = _traceable(op.name, _encoded(op, arguments), list(tensors))
        ctx.dispatcher, ctx.op, ctx.arguments, ctx.count = dispatcher, op, arguments, len(tensors)
        ctx.thread, ctx.context = threading.get_ident(), contextvars.copy_context()
        names = [*_names(op, arguments, len(tensors)), *map(op.output_name, range(len(results)))]
        wanted = needed_names(dispatcher, op) if any(ctx.needs_input_grad) else ()
        pairs = zip(names, (*tensors, *results), strict=True)
        ctx.save_for_backward(*(_saved(op, n, x) if n in wanted else None for n, x in pairs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        # On a GPU torch has a thread of its own for this, which knows no `use` and no `trace`.
        if threading.get_ident() != ctx.thread:
            return ctx.context.copy().run(_backward, ctx, grads)
        return _backward(ctx, grads)


def _saved(op: Op, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`data` has a version counter of its own."""
    return tensor.data if _SHAPE_ONLY.get(op.name) == name and type(tensor) in _REAL else tensor


def _names(op: Op, arguments: Attrs, count: int) -> list[str]:
    """The argument that each tensor belongs to."""
    names = [""] * count
    for name, value in arguments.items():
        flatten(value, leaves := list[Any]())
        for slot in (leaf for leaf in leaves if type(leaf) is _Slot):
            if name not in op.inputs:
                raise InvalidTypeError(f"[{op.name}] expected no tensor for the attribute {name}")
            names[slot] = name
    return names


def _backward(ctx: Any, grads: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    op, saved = ctx.op, ctx.saved_tensors
    arguments = _filled(ctx.arguments, saved)
    run = partial(dispatch, ctx.dispatcher, backend=arguments.get("backend"))

    def call(name: str, /, *inputs: Any, **attrs: Any) -> Any:
        if inputs and isinstance(inputs[0], np.ndarray | np.generic):  # a constant of the gradient
            inputs = _constant(inputs[0], _device(grads)), *inputs[1:]
        return run(name, *inputs, **attrs)

    found = input_gradients(ctx.dispatcher, op, arguments, saved[ctx.count :], grads, call)
    members = {name: iter(g if isinstance(g, list | tuple) else [g]) for name, g in found.items()}
    results = []
    names = _names(op, ctx.arguments, ctx.count)
    for name, is_needed in zip(names, ctx.needs_input_grad[3:], strict=True):
        if is_needed and name not in members:
            raise KernelNotFoundError(f"[{op.name}] expected a gradient for {name}, got none")
        results.append(next(members[name]) if name in members else None)
    return None, None, None, *results


def _constant(value: np.ndarray | np.generic, device: torch.device) -> torch.Tensor:
    return torch.tensor(value.tolist(), dtype=getattr(torch, value.dtype.name), device=device)


def _compute(
    dispatcher: Dispatcher, name: str, arguments: Attrs, tensors: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    device = _device(tensors)
    with on_current_stream(device):
        result = dispatcher.dispatch(name, **_filled(arguments, list(map(from_torch, tensors))))
        outputs = outputs_of(result)
        return [to_torch(out, device, _strides(out.shape, tensors[0])) for out in outputs]


def _device(tensors: Sequence[torch.Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)


def _strides(shape: tuple[int, ...], first: torch.Tensor) -> tuple[int, ...]:
    """As in torch, images are channels-last if the first input is."""
    is_last = first.is_contiguous(memory_format=torch.channels_last) and not first.is_contiguous()
    if is_last and len(shape) == 4:
        return channels_last_strides(shape)
    return contiguous_strides(shape)


def _encoded(op: Op, arguments: Attrs) -> str:
    marked = map_leaves(lambda leaf: {"": leaf} if type(leaf) is _Slot else leaf, arguments)
    try:
        return json.dumps(marked)
    except TypeError as error:
        raise InvalidTypeError(f"[{op.name}] an attribute cannot be in a graph: {error}") from None


def _decoded(text: str) -> Attrs:
    return json.loads(text, object_hook=lambda entry: _Slot(entry[""]) if "" in entry else entry)


@torch.library.custom_op("opreg::call", mutates_args=())
def _traceable(op: str, arguments: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return _compute(default_dispatcher, op, _decoded(arguments), tensors)


def _validated(op: Op, arguments: str, tensors: list[torch.Tensor], size: Any) -> Call:
    specs = [Spec(tuple(map(size, tensor.shape)), as_dtype(tensor.dtype)) for tensor in tensors]
    given = _filled(_decoded(arguments), specs)
    inputs = specs_of(op.flatten([given[name] for name in op.inputs]))
    return Call.validate(op, inputs, [given[name] for name in op.attrs])


@_traceable.register_fake
def _empty_results(name: str, arguments: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    op = default_dispatcher.op(name)
    try:  # most shape rules work on torch's symbols, and then one graph serves every size
        call = _validated(op, arguments, tensors, lambda size: size)
    except (TypeError, ValueError, AttributeError):
        call = _validated(op, arguments, tensors, int)
    if call.outputs is None:
        raise InvalidArgumentError(f"[{op.name}] expected a shape rule, to be part of a graph")
    results, new_size = [], torch.library.get_ctx().new_dynamic_size
    for at, spec in enumerate(call.outputs):
        shape = tuple(new_size() if n is None else n for n in call.as_returned(at, spec).shape)
        kind = {"dtype": getattr(torch, spec.dtype.name), "device": _device(tensors)}
        results.append(torch.empty_strided(shape, _strides(shape, tensors[0]), **kind))
    return results
