"""Keeping up with the arrays that a captured function uses without being passed them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from opreg.cache import BoundedCache
from opreg.dispatching.dispatcher import Dispatcher
from opreg.tensors.core import Tensor
from opreg.tensors.trees import is_array

MAX_OBJECTS = 50_000

Lookup = Callable[[], Any]  # reads one variable, attribute or item


class Reach:
    """What can be reached from some objects, by variables, attributes and items, nearest first."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._objects = {id(root): root for root in roots}
        self._holders: dict[int, list[tuple[int, Lookup]]] = defaultdict(list)
        pending = deque(self._objects.values())
        while pending and len(self._objects) < MAX_OBJECTS:
            holder = pending.popleft()
            for lookup in _lookups(holder):
                if type(held := lookup()) in (int, float, str, bool, type(None)):
                    continue
                self._holders[id(held)].append((id(holder), lookup))
                if id(held) not in self._objects:
                    self._objects[id(held)] = held
                    pending.append(held)

    def find(self, operand: Any) -> list[Any]:
        """Those in reach of `operand` and the arrays that it is a view of."""
        return [owner for owner in _owners(operand) if id(owner) in self._objects]

    def has_changeable_array(self) -> bool:
        arrays = filter(is_array, self._objects.values())
        return any(not (isinstance(each, Tensor) and each.spec.constant) for each in arrays)

    def bindings(self, targets: Iterable[Any]) -> dict[Lookup, Any]:
        """Every look-up on a way to one of `targets`, with what it gives now."""
        pending = [id(target) for target in targets]
        seen, bindings = set(pending), {}
        while pending:
            key = pending.pop()
            for holder, lookup in self._holders[key]:
                bindings[lookup] = self._objects[key]
                if holder not in seen:
                    seen.add(holder)
                    pending.append(holder)
        return bindings


def _owners(array: Any) -> Iterator[Any]:
    """An array, then what its memory belongs to, in NumPy, in torch or here."""
    while array is not None:
        yield array
        links = (getattr(array, name, None) for name in ("_array", "base", "_base"))
        array = next((link for link in links if link is not None), None)


def _lookups(holder: Any) -> Iterator[Lookup]:
    if isinstance(holder, ModuleType | type | Dispatcher | BoundedCache) or is_array(holder):
        return
    if isinstance(holder, dict):
        yield from (partial(holder.get, key) for key in list(holder))
    elif isinstance(holder, list | tuple):
        yield from (partial(_item, holder, index) for index in range(len(holder)))
    elif isinstance(holder, FunctionType):
        yield from (partial(holder.__globals__.get, name) for name in _names(holder.__code__))
        yield from (partial(_contents, cell) for cell in holder.__closure__ or ())
        yield from _attributes(holder, "__defaults__", "__kwdefaults__", "__wrapped__")
    elif isinstance(holder, MethodType):
        yield from _attributes(holder, "__self__", "__func__")
    elif isinstance(holder, partial):
        yield from _attributes(holder, "func", "args", "keywords")
    else:
        attributes = getattr(holder, "__dict__", {})
        yield from (partial(attributes.get, name) for name in list(attributes))
        yield from _attributes(holder, *getattr(type(holder), "__slots__", ()))
        yield partial(vars(type(holder)).get, "__call__")


def _attributes(holder: Any, *names: str) -> Iterator[Lookup]:
    return (partial(getattr, holder, name, None) for name in names)


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _item(sequence: Any, index: int) -> Any:
    return sequence[index] if index < len(sequence) else None


def _contents(cell: Any) -> Any:
    with suppress(ValueError):  # the variable is unbound
        return cell.cell_contents
    return None
