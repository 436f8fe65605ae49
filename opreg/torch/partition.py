"""Deciding, node by node, what runs through the registry and what stays in torch."""

from __future__ import annotations

import inspect
import operator
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from opreg.dispatching.dispatcher import Dispatcher
from opreg.dispatching.selection import Fallback
from opreg.errors import InvalidArgumentError
from opreg.torch.fusion import fuse
from opreg.torch.graph import (
    Example,
    Graph,
    Symbols,
    example_of,
    is_arithmetic,
    is_number,
    name_of,
    tensors_of,
)
from opreg.torch.program import Differentiated, Freeze, Part, Program, Replayed, Result, TorchCall
from opreg.torch.steps import Source, Step, Value, Writer, values_in
from opreg.torch.table import find_lowering

_QUESTIONS = ("getattr", "item", "numel", "size", "stride", "sym_size.int")


class Partition:
    """Nodes keep their order. Only what computes nothing, such as a view, overtakes our steps.

    `backend` is given to each op, and `asked` names it in fallbacks. `weights` are to be frozen.
    """

    def __init__(
        self,
        dispatcher: Dispatcher,
        graph: Graph,
        symbols: Symbols,
        backend: str | None,
        asked: str,
        weights: dict[Node, torch.Tensor],
        freeze: Freeze,
    ) -> None:
        self._graph, self._symbols, self._backend, self._asked = graph, symbols, backend, asked
        self._dispatcher, self._frozen, self._freeze = dispatcher, set(weights), freeze
        self._weights = weights
        # Dynamo gives a batch norm its input's odd strides, which torch's kernels may not keep.
        self._misdescribed: set[Node] = set()
        self._parts: list[Part] = []
        self._numbers: dict[Node, Any] = {}  # those that the sizes decide
        self._fallbacks: list[Fallback] = []
        # The stretch that is being written: its steps, what its nodes gave and what it was given.
        self._steps: list[Step] = []
        self._made: dict[Node, Any] = {}
        self._given: dict[Node, Value] = {}
        self._unpacked: set[Node] = set()  # the members of tuples that were lowered
        for node in graph.nodes:
            if node.op != "placeholder" and node not in self._unpacked:
                self._add(node)
        self.program = Program(graph, self._parts, self._numbers, self._fallbacks)

    def _add(self, node: Node) -> None:
        graph, inputs = self._graph, node.all_input_nodes
        is_waiting = any(given in self._made for given in inputs)
        if name_of(node) == "batch_norm" or not self._misdescribed.isdisjoint(inputs):
            with suppress(NotImplementedError):
                if any(_is_odd(graph.describe(node, t, self._symbols)) for t in tensors_of(node)):
                    self._misdescribed.add(node)
        if node.op == "output":
            self._keep(node)
        elif (number := self._answer(node)) is not None:
            self._numbers[node] = number
        elif (
            node.op == "get_attr" or is_arithmetic(node) or (graph.is_view(node) and not is_waiting)
        ):
            self._parts.append(TorchCall(node, graph.module))
            if inputs and self._frozen.issuperset(inputs):
                self._frozen.add(node)
        elif graph.is_view(node) and not self._leads_to_work(node):
            self._keep(node)
        else:
            try:
                self._lower(node, is_waiting)
            except (NotImplementedError, InvalidArgumentError) as reason:
                self._keep(node)
                self._report(node, str(reason))

    def _answer(self, node: Node) -> Any:
        """What a question such as `x.size()` gives, if that is known without the tensor."""
        if name_of(node) in _QUESTIONS and is_number(node):
            with suppress(NotImplementedError):
                return self._symbols.evaluate(example_of(node))
        return None

    def _leads_to_work(self, view: Node) -> bool:
        """A view is free in torch and a copy here, which pays only to keep a stretch going."""
        return any(
            find_lowering(user) and (not self._graph.is_view(user) or self._leads_to_work(user))
            for user in view.users
        )

    def _lower(self, node: Node, is_waiting: bool) -> None:
        if not (lowering := find_lowering(node)) or not tensors_of(node):
            raise NotImplementedError("no op is mapped to it")
        if node in self._misdescribed:
            raise NotImplementedError("only torch knows the strides of its result")
        members = [] if isinstance(example_of(node), torch.Tensor) else list(node.users)
        if any(member.target is not operator.getitem for member in members):
            raise NotImplementedError("its results are used as one tuple")
        expected = [self._graph.describe(node, t, self._symbols) for t in tensors_of(node)]
        needs_grad = any(example.requires_grad for example in expected)
        if needs_grad:
            self._end_stretch()  # autograd must see the inputs, too
        args, kwargs = map_arg((node.args, node.kwargs), self._argument)
        args, kwargs = _as_builtins(args), _as_builtins(kwargs)
        writer = Writer(self._dispatcher, self._backend, needs_grad)
        try:
            inspect.signature(lowering).bind(writer, *args, **kwargs)
        except TypeError as error:
            raise NotImplementedError(f"its lowering {error}") from None
        result = lowering(writer, *args, **kwargs)
        _check(list(values_in(result)), expected)
        is_exposed = self._graph.is_alias(node) and not self._graph.may_copy(node)
        if not writer.steps and (is_exposed or needs_grad or not is_waiting):
            return self._keep(node)  # it computes nothing, and torch knows if it copies
        if is_exposed:
            raise NotImplementedError("it writes in place to a tensor that is used elsewhere")
        self._steps += writer.steps
        self._made[node] = result
        self._made |= {member: result[member.args[1]] for member in members}
        self._unpacked.update(members)
        if needs_grad:
            self._end_stretch(needs_grad=True)
        return None

    def _argument(self, node: Node) -> Any:
        example = example_of(node)
        if node in self._made:
            return self._made[node]
        if is_number(node):
            return self._symbols.number(node)
        if not isinstance(example, torch.Tensor):
            raise NotImplementedError(f"its argument {node.name} is no tensor and no number")
        if node not in self._given:
            shape, _, dtype, _, requires_grad = self._graph.describe(node, example, self._symbols)
            self._given[node] = Value(shape, dtype, Source((node,)), requires_grad)
        return self._given[node]

    def _keep(self, node: Node) -> None:
        self._end_stretch()
        self._parts.append(TorchCall(node, self._graph.module))

    def _report(self, node: Node, reason: str) -> None:
        """What returns no tensor, such as a change of grad mode, is no work that we could do."""
        tensors = tensors_of(node.args[0] if node.target is operator.setitem else node)
        if tensors and not self._graph.is_view(node):
            dtype = str(tensors[0].dtype).removeprefix("torch.")
            fallback = Fallback(name_of(node), self._asked, dtype, "torch", reason)
            self._fallbacks.append(fallback)

    def _end_stretch(self, needs_grad: bool = False) -> None:
        results = [
            Result(node, value, self._graph.describe(node, example_of(node), self._symbols))
            for node, value in self._made.items()
            if type(value) is Value
            and any(user not in self._made and user not in self._numbers for user in node.users)
        ]
        if results and needs_grad:
            self._parts.append(Differentiated(self._dispatcher, self._steps, results))
        elif results:
            steps = fuse(
                self._dispatcher, self._steps, [result.value for result in results], self._weights
            )
            self._parts.append(
                Replayed(self._dispatcher, steps, results, self._frozen, self._freeze)
            )
        self._steps, self._made, self._given = [], {}, {}


def _is_odd(example: Example) -> bool:
    """Whether the tensor is neither contiguous nor channels-last."""
    like = torch.empty_strided(example.shape, example.strides, device="meta")
    return not (like.is_contiguous() or like.is_contiguous(memory_format=torch.channels_last))


def _as_builtins(tree: Any) -> Any:
    """fx holds arguments in immutable kinds of list and dict."""
    if isinstance(tree, list | tuple):
        return tuple(map(_as_builtins, tree))
    return {k: _as_builtins(v) for k, v in tree.items()} if isinstance(tree, dict) else tree


def _check(values: list[Value], expected: list[Example]) -> None:
    """Where torch promotes or rounds a size otherwise than our op does, torch is right."""
    if len(values) != len(expected):
        raise NotImplementedError(f"it has {len(expected)} result(s), its lowering {len(values)}")
    for value, example in zip(values, expected, strict=True):
        if value.is_guess or None in value.shape:
            value.shape, value.dtype, value.is_guess = example.shape, example.dtype, False
        if (value.shape, value.dtype) != (example.shape, example.dtype):
            raise NotImplementedError(
                f"it gives {example.dtype}{list(example.shape)} in torch, "
                f"and {value.dtype}{list(value.shape)} here"
            )
