"""The call that builds a graph: its constants, and as much of its data as anyone asks to see."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from opreg import observers
from opreg.devices import host_memory
from opreg.devices.core import HOST
from opreg.graph.core import TO, Node, Stage, Value
from opreg.graph.favourites import is_favoured
from opreg.graph.sizes import Guards, Size, examples
from opreg.op.call import Call
from opreg.tensors.conversions import Conversion
from opreg.tensors.core import Tensor, as_constant, as_tensor, outputs_of

SMALL = 4096  # elements

# By `Value.key`, the constants that a model's graphs have made and still use.
Folded: TypeAlias = "WeakValueDictionary[Hashable, Tensor]"


class NoExample(LookupError):
    """An input was described by its spec alone."""


class Examples:
    def __init__(self, folded: Folded | None = None) -> None:
        self.guards = Guards()
        self.reads: dict[Value, None] = {}
        self.tensors: dict[Value, Tensor] = {}
        self.constants: dict[Hashable, Value] = {}  # by key
        self._folded: Folded = WeakValueDictionary() if folded is None else folded

    def forget(self) -> None:
        for table in (self.tensors, self.constants, self.guards.sizes):
            table.clear()

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        tensor = self._folded.get(key)
        if tensor is None:
            with observers.unobserved(), host_memory.lasting():
                tensor = self._folded[key] = make()
        return tensor

    def array(self, value: Value) -> np.ndarray:
        """The contents, plain, on the host and not to be written."""
        if value.array is not None:
            return value.array
        tensor = self.tensor(value)
        with observers.unobserved():
            array = tensor.layout.unpack(tensor.device.copy_out(tensor._array), tensor.shape)
            array = array.astype(tensor.dtype, copy=False)
        if array.size <= SMALL:
            value.array = array
        return array

    def tensor(self, value: Value) -> Tensor:
        """Runs the nodes that it depends on. They may be thousands deep, hence no recursion."""
        pending = [value]
        while pending:
            last, origin = pending[-1], pending[-1].origin
            if last in self.tensors:
                pending.pop()
            elif last.is_constant and (known := self._folded.get(last.key)) is not None:
                self.tensors[last] = known
            elif isinstance(origin, Size):
                self.tensors[last] = as_tensor(np.asarray(origin.example, last.dtype))
            elif origin is None:
                raise NoExample(f"the values of the input {last!r} are not known yet")
            elif missing := [each for each in origin.values if each not in self.tensors]:
                pending += missing
            else:
                self.keep(origin, self.run(origin))
        return self.tensors[value]

    @np.errstate(all="ignore")  # as in a kernel
    def run(self, node: Node) -> Sequence[Tensor]:
        operands = [self.tensor(x) if type(x) is Value else x for x in node.inputs]
        op, attrs, request = node.op, examples(node.attrs), node.request
        stage = node.outputs[0].stage if node.outputs else Stage.DATA
        with observers.unobserved():
            if op is TO:
                return [operands[0].to(**attrs)]
            if stage is Stage.SIZES:
                arrays = [self.array(x) if type(x) is Value else x for x in node.inputs]
                return list(map(as_tensor, by_reference(node.call, arrays)))
            if stage is Stage.CONSTANT and (view := _viewed(node.call, operands[0])) is not None:
                return [view]
            if stage is Stage.CONSTANT and node.call.device == HOST and not is_favoured(node):
                request = request._replace(backend="reference")  # exact, and compiles nothing
            return outputs_of(request.plan(op, operands, attrs).run_on(operands))

    def keep(self, node: Node, results: Sequence[Tensor]) -> None:
        for value, result in zip(node.outputs, results, strict=True):
            if value.is_constant:
                result = self._folded.setdefault(value.key, as_constant(result))
            self.tensors[value] = result


@np.errstate(all="ignore")
def by_reference(call: Call, operands: Sequence[Any]) -> list[np.ndarray]:
    """For shape arithmetic, which is too small to be worth a plan."""
    arrays = [
        spec and np.asarray(operand, call.dtype if call.promotes else spec.dtype)
        for spec, operand in zip(call.inputs, operands, strict=True)
    ]
    results = call.op.reference(*call.op.regroup(arrays), **call.attrs)
    results = results if isinstance(results, tuple | list) else [results]
    return [np.asarray(x, spec.dtype) for x, spec in zip(results, call.outputs or (), strict=True)]


def _viewed(call: Call, x: Tensor) -> Tensor | None:
    """A weight that is only reshaped or transposed is not copied."""
    if not (forms := call.op.view and call.op.view(x.spec, **call.attrs)):
        return None
    taken, result = forms
    array = Conversion(x.spec, taken, call.names[0])(x._array)
    return Tensor(array.reshape(result.physical_shape), result._replace(constant=False))
