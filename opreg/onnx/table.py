"""The table that maps ONNX's ops to ours."""

import inspect
from collections.abc import Callable, Hashable
from functools import cache

from opreg.onnx.ir import qualified
from opreg.op.definition import F
from opreg.runtime.lowerings import Lowering, Lowerings

table = Lowerings()


def register_lowering(*op_types: str, domain: str = "", since: int = 0) -> Callable[[F], F]:
    """Decorate `lowering(call, *inputs, **attrs)` to have it translate these ops of `domain`.

    It gets a node's inputs, with None for one that is left out, and its attributes by name. A
    keyword-only parameter `outputs` gets the number of outputs, and `random_key` a uint64 that is
    new for each node and call. It returns what `call(op, *inputs, **attrs)` gave it, or a tuple.
    If it raises `opreg.Declined`, the op's function runs instead. It serves the opsets from
    `since` on, in place of earlier registrations.
    """
    names = [qualified(domain, name) if isinstance(name, str) else name for name in op_types]
    return table.register(*names, since=since)


def supported_ops() -> list[str]:
    """Those with a lowering, as "Relu" or "domain::Op". Functions of them need none."""
    return list(table)


class Signature:
    """A lowering's parameters say which inputs and attributes it understands."""

    def __init__(self, lowering: Lowering) -> None:
        self._signature = inspect.signature(lowering)
        self._accepted: set[Hashable] = set()
        self.extras = self._signature.parameters.keys() & {"outputs", "random_key"}

    def check(self, inputs: int, attrs: tuple[str, ...]) -> None:
        if (inputs, attrs) not in self._accepted:
            self._signature.bind(None, *[None] * inputs, **dict.fromkeys((*attrs, *self.extras)))
            self._accepted.add((inputs, attrs))


signature_of = cache(Signature)
