"""Keeping up with the arrays that a captured function uses without being passed them."""

import inspect
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from opreg.cache import BoundedCache
from opreg.dispatching.dispatcher import Dispatcher
from opreg.op.definition import Op
from opreg.tensors.core import Tensor
from opreg.tensors.trees import is_array

MAX_OBJECTS = 50_000

Lookup = Callable[[], Any]  # reads one variable, attribute or item


class Reach:
    """What can be reached from some objects, by variables, attributes and items, nearest first."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._objects = {id(root): root for root in roots}
        self._holders: dict[int, list[tuple[int, Lookup]]] = defaultdict(list)
        self._pending = deque(self._objects.values())
        # Modules and classes hold too much to search: only the names that some code uses count.
        names, unasked = {"__call__", "__getitem__", "__getattr__", "__iter__"}, []
        while self._pending:
            while self._pending and len(self._objects) < MAX_OBJECTS:
                holder = self._pending.popleft()
                self._follow(holder, _lookups(holder))
                if isinstance(holder, FunctionType):
                    names |= _names(holder.__code__)
                elif shared := _shared_names(holder):
                    unasked.append((holder, shared))
            self._pending.clear()
            for holder, shared in unasked if len(self._objects) < MAX_OBJECTS else ():
                self._follow(holder, (partial(_static, holder, name) for name in shared & names))
                shared -= names
        self._constants: dict[int, list[Tensor]] = {}
        for each in self._objects.values():
            if isinstance(each, Tensor) and each.spec.constant:
                self._constants.setdefault(id(each._forms), []).append(each)

    def _follow(self, holder: Any, lookups: Iterable[Lookup]) -> None:
        for lookup in lookups:
            if type(held := lookup()) in (int, float, str, bool, type(None)):
                continue
            self._holders[id(held)].append((id(holder), lookup))
            if id(held) not in self._objects:
                self._objects[id(held)] = held
                self._pending.append(held)

    def find(self, operand: Any) -> list[Any]:
        """Those in reach of `operand` and the arrays that it is a view of."""
        if isinstance(operand, Tensor) and operand.spec.constant:  # it may be a view of another
            return self._constants.get(id(operand._forms), [])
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
    if isinstance(holder, ModuleType | type) or _is_opaque(holder):
        return
    if isinstance(holder, dict):
        yield from (partial(holder.get, key) for key in list(holder))
    elif isinstance(holder, list | tuple | deque):
        yield from (partial(_item, holder, index) for index in range(len(holder)))
    elif isinstance(holder, FunctionType):
        yield from (partial(holder.__globals__.get, name) for name in _names(holder.__code__))
        yield from (partial(_contents, cell) for cell in holder.__closure__ or ())
        yield from _attributes(holder, "__defaults__", "__kwdefaults__", "__wrapped__")
    elif isinstance(holder, MethodType):
        yield from _attributes(holder, "__self__", "__func__")
    elif isinstance(holder, property | staticmethod | classmethod):
        yield from _attributes(holder, "fget", "__func__")
    elif isinstance(holder, partial):
        yield from _attributes(holder, "func", "args", "keywords")
    else:
        attributes = getattr(holder, "__dict__", {})
        yield from (partial(attributes.get, name) for name in list(attributes))
        for kind in type(holder).__mro__:
            yield from _attributes(holder, *vars(kind).get("__slots__", ()))


def _is_opaque(holder: Any) -> bool:
    return isinstance(holder, Dispatcher | BoundedCache | Op) or is_array(holder)


def _shared_names(holder: Any) -> set[str]:
    """The attributes of a module or a class, or those that an instance has from its class."""
    if isinstance(holder, ModuleType):
        return set() if _is_library(holder.__name__) else set(vars(holder))
    kinds = (holder if isinstance(holder, type) else type(holder)).__mro__
    return {name for kind in kinds if not _is_library(kind.__module__) for name in vars(kind)}


def _is_library(module: str) -> bool:
    package = str(module).partition(".")[0]
    return package in ("opreg", "numpy", "torch") or package in sys.stdlib_module_names


def _static(holder: Any, name: str) -> Any:
    """An attribute as it is stored, so that no property runs and no method is bound."""
    if isinstance(holder, ModuleType):
        return vars(holder).get(name)
    return inspect.getattr_static(holder, name, None)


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
