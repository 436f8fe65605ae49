"""No rewrite hides a kernel that the user pinned or brought."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from opreg.dispatching.menus import Menu, is_customised
from opreg.graph.core import TO, Node, Value
from opreg.graph.requests import Request
from opreg.graph.sizes import derive, examples, fixed
from opreg.kernel.definition import Kernel
from opreg.op.definition import Attrs, Op

if TYPE_CHECKING:
    from opreg.dispatching.scope import Scope
    from opreg.dispatching.selection import Selection


def is_favoured(node: Node) -> bool:
    """On the example."""
    return is_favoured_on(node.request, node.op, node.specs, examples(node.attrs))


def is_favoured_on(request: Request, op: Op, operands: Sequence[Any], attrs: Attrs) -> bool:
    return _may_be_favoured(request, op) and request.select(op, operands, attrs).is_favoured


def hidden_kernel(old: Sequence[Node], new: Sequence[Node]) -> Kernel | None:
    """The favourite that would no longer run if `new` took the place of `old`, unless `new` runs
    a favourite of its own. Rules and `supports` look at shapes, so a None is kept as a guard.
    """
    if not (old := [node for node in old if _may_be_favoured(node.request, node.op)]):
        return None

    def hidden(before: Sequence[Any], after: Sequence[Any]) -> Kernel | None:
        were = [k for n, call in zip(old, before, strict=True) for k in _of(n, call)]
        if not were:
            return None
        chosen = [_selection(n, *call) for n, call in zip(new, after, strict=True)]
        if any(each.is_favoured and not each.parts for each in chosen):
            return None
        remaining = [kernel for each in chosen for kernel in _favourites(each)]
        return next((kernel for kernel in were if kernel not in remaining), None)

    answer = derive(hidden, list(map(_sized, old)), list(map(_sized, new)))
    return examples(answer) or fixed(answer)


def _may_be_favoured(request: Request, op: Op) -> bool:
    if op is TO or request.kernel:
        return op is not TO
    scope = request.scope()
    return scope.memo(is_customised) and scope.memo(_is_singled_out, op)


def _is_singled_out(scope: Scope, op: Op) -> bool:
    ruled = any(scope.means(rule.op, op) for rule, _ in scope.config.rules)
    return bool(ruled or op.decompose or scope.memo(Menu, op).users)


def _sized(node: Node) -> tuple[list[Any], Attrs]:
    return [x.sized_spec if type(x) is Value else x for x in node.inputs], node.attrs


def _selection(node: Node, operands: Sequence[Any], attrs: Attrs) -> Selection:
    return node.request.select(node.op, operands, attrs)


def _of(node: Node, call: tuple[Sequence[Any], Attrs]) -> Iterator[Kernel]:
    return _favourites(_selection(node, *call))


def _favourites(selection: Selection) -> Iterator[Kernel]:
    if selection.is_favoured and not selection.parts:
        yield selection.require().kernel
    for part in selection.parts:
        yield from _favourites(part)
