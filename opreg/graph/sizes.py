"""Numbers that differ with a call's shapes, and the guards that deciding on them leaves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

from opreg.cache import freeze


class Known(Protocol):
    """What the host can tell about one call. Values and nodes are those of `graph.core`."""

    def resolve(self, tree: Any) -> Any: ...
    def number(self, position: int) -> Any: ...
    def shape(self, value: Any) -> tuple[int, ...]: ...
    def contents(self, value: Any) -> Any: ...
    def validated(self, node: Any) -> Any: ...


class Guards:
    """What a graph takes for granted. A call for which any of it is untrue needs another graph."""

    def __init__(self) -> None:
        self.expected: dict[Size, Hashable] = {}
        self.sizes: dict[Hashable, Size] = {}  # by how each is computed, so that none is twice

    def hold(self, known: Known) -> bool:
        return all(freeze(known.resolve(size)) == was for size, was in self.expected.items())


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Size, Any], Any]:
    return lambda self, other: derive(function, self, other)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Size, Any], Any]:
    return lambda self, other: derive(function, other, self)


class Size:
    """A number, or any Python object, that the host works out anew for each shape of call.

    It may stand in an op's attributes, or as a scalar input. Arithmetic gives another `Size`.
    `int`, `bool`, `len` and `fixed` give what it is in the call that builds the graph, and keep
    that as a guard.
    """

    __slots__ = ("compute", "example", "guards")

    def __init__(self, compute: Callable[[Known], Any], example: Any, guards: Guards) -> None:
        self.compute, self.example, self.guards = compute, example, guards

    def __repr__(self) -> str:
        return f"~{self.example!r}"

    def __bool__(self) -> bool:
        return fixed(self if type(self.example) is bool else derive(bool, self))

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __float__(self) -> float:
        return float(fixed(self))

    def __len__(self) -> int:
        return fixed(derive(len, self))

    def __iter__(self) -> Iterator[Size]:
        return (self[at] for at in range(len(self)))

    def __neg__(self) -> Size:
        return derive(operator.neg, self)

    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that NumPy's numbers leave arithmetic to us
    __getitem__ = _binary(operator.getitem)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __add__, __radd__ = _binary(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _binary(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul), _reflected(operator.mul)
    __mod__, __rmod__ = _binary(operator.mod), _reflected(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow), _reflected(operator.pow)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _reflected(operator.floordiv)


def derive(function: Callable[..., Any], /, *args: Any) -> Any:
    """`function(*args)`, as a `Size` if there is one among the arguments, however nested."""
    sizes = sizes_in(args)
    if not sizes:
        return function(*args)
    guards, key = sizes[0].guards, (function, freeze(args))
    try:
        return guards.sizes[key]
    except KeyError:
        pass
    except TypeError:  # an argument cannot be hashed
        key = (function, object())
    example = function(*examples(args))
    guards.sizes[key] = Size(lambda known: function(*known.resolve(args)), example, guards)
    return guards.sizes[key]


def fixed(tree: Any) -> Any:
    """`tree` with plain objects for its sizes. The graph then serves only calls that agree."""
    for size in sizes_in(tree):
        size.guards.expected[size] = freeze(size.example)
    return examples(tree)


def examples(tree: Any) -> Any:
    return substituted(tree, operator.attrgetter("example"))


def sizes_in(tree: Any) -> list[Size]:
    substituted(tree, (found := list[Size]()).append)
    return found


def substituted(tree: Any, function: Callable[[Size], Any]) -> Any:
    kind = type(tree)
    if kind is Size:
        return function(tree)
    if kind is tuple or kind is list:
        return kind([x if type(x) is int else substituted(x, function) for x in tree])
    if kind is dict:
        return {key: substituted(item, function) for key, item in tree.items()}
    return tree
