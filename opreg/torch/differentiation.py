"""A call that needs a gradient: each of its ops becomes a node of torch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from opreg.dtypes import is_inexact
from opreg.graph import Builder, Value
from opreg.graph.sizes import examples
from opreg.tensors.core import outputs_of
from opreg.torch import functions, table
from opreg.torch.program import Env
from opreg.torch.subgraph import Result
from opreg.torch.translation import Translation

NO_GRADIENT = "opreg has no gradient for it; for inference, call the model under torch.no_grad()"

# Where torch has a call of its own, its backward pass is the better one, but for these.
_PREFERRED = ("fold", "max_pool2d_v2", "unfold")


def require_gradients(node: Node, call: Builder) -> None:
    lowering = table.find_lowering(node)
    is_asked_for = lowering and not table.is_built_in(lowering)
    for made in call.nodes:
        is_wanted = made.op.gradient and (is_asked_for or made.op.name in _PREFERRED)
        if not is_wanted and any(is_inexact(x.dtype) for x in made.values):
            raise NotImplementedError(NO_GRADIENT)


class Differentiated:
    """For the sizes that it was translated with."""

    def __init__(self, call: Builder, translation: Translation, results: Sequence[Result]) -> None:
        self._inputs = {node: x for node, x in translation.given.items() if type(x) is Value}
        self._results = [(result, translation.read(result.node)) for result in results]
        self._nodes, self._known, self.reads = call.nodes, call.known, list(self._inputs)

    def __call__(self, env: Env) -> None:
        tensors = {value: env[node] for node, value in self._inputs.items()}
        for node in self._nodes:
            operands = [self._tensor(x, tensors) if type(x) is Value else x for x in node.inputs]
            dispatcher, _, backend, kernel = node.request
            attrs = examples(node.attrs) | {"backend": backend, "kernel": kernel}
            made = functions.dispatch(dispatcher, node.op.key, *node.op.regroup(operands), **attrs)
            tensors.update(zip(node.outputs, outputs_of(made), strict=True))
        for (node, example, _), value in self._results:
            tensor = tensors[value]
            if tensor.stride() != example.strides:
                tensor = tensor.new_empty_strided(example.shape, example.strides).copy_(tensor)
            env[node] = tensor

    def _tensor(self, value: Value, tensors: dict[Value, Any]) -> torch.Tensor:
        if value in tensors:
            return tensors[value]
        return torch.tensor(self._known.array(value), device=self._results[0][0].example.device)
