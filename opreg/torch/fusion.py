"""Merging into a convolution the batch norm, residual and activation that follow it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from opreg.dispatching.dispatcher import Dispatcher
from opreg.dtypes import sum_dtype
from opreg.errors import KernelNotFoundError
from opreg.ops.activation import ACTIVATIONS
from opreg.torch.steps import Source, Step, Value, spec_of, substitute

_CONVOLUTIONS = ("conv2d", "fused_conv2d", "conv2d_transpose")
_STATISTICS = ("mean", "variance", "scale", "bias")

Weights = dict[torch.fx.Node, torch.Tensor]


def fuse(
    dispatcher: Dispatcher, steps: list[Step], results: Iterable[Value], frozen: Weights
) -> list[Step]:
    """A merged step runs in the place of its last part, when every input is ready."""
    uses = Counter([*results, *(value for step in steps for value in step.inputs)])
    fused: list[Step] = []
    open_ends: dict[Value, Step] = {}  # convolutions whose result only one step reads
    for step in steps:
        for convolution in filter(None, map(open_ends.get, step.inputs)):
            merged = _merged(dispatcher, convolution, step)
            if merged and (step.op.name != "batch_norm" or _may_fold(dispatcher, merged, frozen)):
                fused.remove(convolution)
                step = merged
                break
        fused.append(step)
        is_open = step.op.name in _CONVOLUTIONS and not step.arguments.get("activation")
        if is_open and step.arguments["data_format"] == "NCHW" and uses[step.outputs[0]] == 1:
            open_ends[step.outputs[0]] = step
    return fused


def _merged(dispatcher: Dispatcher, convolution: Step, follower: Step) -> Step | None:
    (out,), name = convolution.outputs, follower.op.name
    if convolution.choice["kernel"] or convolution.choice != follower.choice:
        return None
    if name == "batch_norm":
        changes = {} if _is_users(dispatcher, follower) else _folded(convolution, follower)
    elif convolution.op.name == "conv2d_transpose":
        return None
    elif name == "add":
        changes = _residual(convolution, [v for v in follower.inputs if v is not out])
    else:
        changes = {"activation": name} if name in ACTIVATIONS and _has_defaults(follower) else {}
    if not changes:
        return None
    op = dispatcher.op("fused_conv2d") if convolution.op.name == "conv2d" else convolution.op
    defaults = {name: parameter.default for name, parameter in op.signature.parameters.items()}
    arguments = defaults | convolution.arguments | changes
    return replace(convolution, op=op, arguments=arguments, outputs=follower.outputs)


def _residual(convolution: Step, others: list[Value]) -> dict[str, Any]:
    if convolution.arguments.get("residual") or len(others) != 1 or others[0].is_guess:
        return {}
    return {"residual": others[0]} if spec_of(others[0]) == spec_of(convolution.outputs[0]) else {}


def _has_defaults(step: Step) -> bool:
    parameters = step.op.signature.parameters
    return all(step.arguments[name] == parameters[name].default for name in step.op.attrs)


def _folded(convolution: Step, norm: Step) -> dict[str, Any]:
    given, filter = convolution.arguments, convolution.arguments["filter"]
    weights = [filter, given.get("bias"), *(norm.arguments[name] for name in _STATISTICS)]
    sources = [weight.source for weight in weights if weight]
    if not all(source and not source.prepare for source in sources):
        return {}
    if given.get("residual") or norm.arguments["data_format"] != "NCHW":
        return {}
    _, bias, mean, variance, scale, shift = nodes = [w and w.source.nodes[0] for w in weights]
    epsilon = norm.arguments["epsilon"]
    groups = given["groups"] if convolution.op.name == "conv2d_transpose" else None
    # A float32 bias keeps the precision that a batch norm in 16 bits works in.
    bias_dtype = filter.dtype if groups else sum_dtype(filter.dtype)
    filter_source = Source((nodes[0], variance, scale), _scaled_filter, (epsilon, groups))
    bias_source = Source(
        (bias, mean, variance, scale, shift),
        _shifted_bias,
        (epsilon, getattr(torch, bias_dtype.name)),
    )
    return {
        "filter": replace(filter, source=filter_source),
        "bias": Value(norm.arguments["mean"].shape, bias_dtype, bias_source),
    }


def _may_fold(dispatcher: Dispatcher, folded: Step, frozen: Weights) -> bool:
    """In 16 bits a user's kernel may take no float32 bias, and float16 weights may overflow."""
    dtype = folded.arguments["filter"].dtype
    if dtype.itemsize == 2 and _is_users(dispatcher, folded):
        return False
    sources = [folded.arguments[name].source for name in ("filter", "bias")]
    return dtype != "float16" or all(
        frozen.keys() >= set(filter(None, source.nodes)) and source.fetch(frozen).isfinite().all()
        for source in sources
    )


def _is_users(dispatcher: Dispatcher, step: Step) -> bool:
    """Whether the step would run a kernel that the user pinned or brought."""
    specs = substitute(step.arguments, spec_of)
    try:
        selection = step.op.bind(dispatcher.select)(**specs, **step.choice)
        return selection.is_favoured
    except KernelNotFoundError:
        return False


def _gain(variance: torch.Tensor, scale: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    precise = variance.to(torch.promote_types(variance.dtype, torch.float32))
    gain = (precise + epsilon).rsqrt_()
    return gain if scale is None else gain * scale


def _scaled_filter(
    filter: torch.Tensor, variance: Any, scale: Any, epsilon: float, groups: int | None
) -> torch.Tensor:
    """`groups` is given for a transposed convolution, whose output channels are axis 1 of each."""
    gain = _gain(variance, scale, epsilon)
    if groups is None:
        return (filter * gain.view(-1, 1, 1, 1)).to(filter.dtype)
    scaled = filter.unflatten(0, (groups, -1)) * gain.view(groups, 1, -1, 1, 1)
    return scaled.flatten(0, 1).to(filter.dtype)


def _shifted_bias(
    bias: Any, mean: Any, variance: Any, scale: Any, shift: Any, epsilon: float, dtype: torch.dtype
) -> torch.Tensor:
    gain = _gain(variance, scale, epsilon)
    centre = mean.to(gain.dtype)
    folded = (-centre if bias is None else bias - centre) * gain
    return (folded if shift is None else folded + shift).to(dtype)
