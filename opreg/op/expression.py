"""Expressions: elementwise ops applied to one another's results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from opreg.cache import cached_property, freeze
from opreg.errors import InvalidArgumentError
from opreg.op.definition import Attrs, Op

Scalar = bool | int | float


class Expr:
    """Input number `index` if `op` is None, else `op(*args, **attrs)`.

    Equal expressions are one object, so comparing and hashing them costs nothing.
    """

    _known: ClassVar[WeakValueDictionary[Hashable, Expr]] = WeakValueDictionary()

    def __init__(
        self, op: Op | None, args: tuple[Expr | Scalar, ...], attrs: Attrs, index: int = -1
    ) -> None:
        self.op, self.args, self.attrs, self.index = op, args, attrs, index

    @classmethod
    def input(cls, index: int) -> Expr:
        if type(index) is not int or index < 0:
            raise InvalidArgumentError(f"expected the position of an input, got {index!r}")
        return cls._known.setdefault(index, cls(None, (), {}, index))

    @classmethod
    def apply(cls, op: Op | Callable[..., Any], /, *args: Expr | Scalar, **attrs: Any) -> Expr:
        """`op` is an elementwise op, or its function. Attributes left out have their defaults."""
        definition: Any = getattr(op, "op", op)
        if not getattr(definition, "formula", None):
            name = getattr(definition, "name", repr(op))
            raise InvalidArgumentError(f"expected an elementwise op, got {name}")
        are_operands = all(type(arg) in (Expr, bool, int, float) for arg in args)
        if len(args) != len(definition.inputs) or not are_operands:
            raise InvalidArgumentError(
                f"[{definition.name}] expected an Expr or a Python number for each of "
                f"{', '.join(definition.inputs)}, got {args}"
            )
        if attrs.keys() != set(definition.attrs):
            definition.check_arguments(args, attrs)
        parameters = definition.signature.parameters
        attrs = {name: attrs.get(name, parameters[name].default) for name in definition.attrs}
        attrs |= definition.normalize(*args, **attrs)
        key = (definition, freeze(args), freeze(tuple(attrs.values())))
        return cls._known.setdefault(key, cls(definition, args, attrs))

    def nodes(self) -> list[Expr]:
        """Each subexpression once, after those that it reads."""
        done: dict[Expr, None] = {}
        pending = [self]
        while pending:
            unread = [arg for arg in pending[-1].args if isinstance(arg, Expr) and arg not in done]
            if unread:
                pending.append(unread[0])
            else:
                done[pending.pop()] = None
        return list(done)

    @cached_property
    def inputs(self) -> frozenset[int]:
        """The positions of the inputs that it reads."""
        return frozenset(node.index for node in self.nodes() if node.op is None)

    def evaluate(self, call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Run `call(op, *args, **attrs)` for each op in turn. `Expr.apply` substitutes inputs."""
        values: dict[Expr, Any] = {}
        for node in self.nodes():
            args = [values[arg] if isinstance(arg, Expr) else arg for arg in node.args]
            values[node] = call(node.op, *args, **node.attrs) if node.op else inputs[node.index]
        return values[self]

    def __repr__(self) -> str:
        """As `t0 = add(x0, x1); multiply(t0, relu(t0))`: what is read twice has a name."""
        nodes = self.nodes()
        readers = Counter(arg for node in nodes for arg in node.args)
        texts: dict[Expr, str] = {}
        lines: list[str] = []
        for node in nodes:
            args = [texts[arg] if isinstance(arg, Expr) else repr(arg) for arg in node.args]
            args += [f"{name}={value}" for name, value in node.attrs.items()]
            texts[node] = f"{node.op.name}({', '.join(args)})" if node.op else f"x{node.index}"
            if node.op and readers[node] > 1:
                lines.append(f"t{len(lines)} = {texts[node]}")
                texts[node] = f"t{len(lines) - 1}"
        return "; ".join((*lines, texts[self]))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.op is None:
            return Expr.input, (self.index,)
        function = self.op.function
        return _restored, (f"{function.__module__}:{function.__qualname__}", self.args, self.attrs)

    def __deepcopy__(self, memo: Any) -> Expr:
        return self


def _restored(op: str, args: Sequence[Expr | Scalar], attrs: Attrs) -> Expr:
    from pkgutil import resolve_name

    return Expr.apply(resolve_name(op), *args, **attrs)
