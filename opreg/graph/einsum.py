"""An Einstein sum as a series of matrix products."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from opreg.errors import InvalidArgumentError
from opreg.graph.builder import Builder
from opreg.graph.core import Value
from opreg.graph.idioms import counting, product

Label = str | int  # a letter, or for an axis of the ellipsis, its place from the end


class _Term(NamedTuple):
    value: Value
    labels: Sequence[Label]

    def sizes(self, labels: Sequence[Label]) -> list[Any]:
        return [self.value.sizes[self.labels.index(label)] for label in labels]


def einsum(call: Builder, *inputs: Value, equation: str) -> Value:
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = [_Term(x, _labels(s, x.ndim)) for s, x in zip(given.split(","), inputs, strict=True)]
    everywhere = [label for term in terms for label in term.labels]
    if not arrow:
        once = (each for each in everywhere if type(each) is str and everywhere.count(each) == 1)
        result = "..." + "".join(sorted(map(str, once)))
    unnamed = len({each for each in everywhere if type(each) is int}) if "..." in result else 0
    wanted = _labels(result, len(result.replace("...", "")) + unnamed)
    total, *rest = (_diagonal(call, term) for term in terms)
    while rest:
        other = rest.pop(0)
        needed = {*wanted, *(label for term in rest for label in term.labels)}
        total = _contracted(call, total, other, needed)
    return _arranged(call, _summed(call, total, set(wanted)), wanted)


def _labels(subscripts: str, rank: int) -> list[Label]:
    before, ellipsis, after = subscripts.partition("...")
    unnamed = rank - len(before + after)
    if unnamed < 0 or (unnamed and not ellipsis) or not f"{before}{after}a".isalpha():
        raise InvalidArgumentError(f"expected subscripts for rank {rank}, got {subscripts!r}")
    return [*before, *range(-unnamed, 0), *after]


def _arranged(call: Builder, term: _Term, labels: Sequence[Label]) -> Value:
    return call("transpose", term.value, [term.labels.index(label) for label in labels])


def _diagonal(call: Builder, term: _Term) -> _Term:
    """With one axis for each label that is repeated."""
    for label in dict.fromkeys(term.labels):
        if (count := term.labels.count(label)) > 1:
            perm = sorted(
                range(len(term.labels)), key=[x == label for x in term.labels].__getitem__
            )
            others, (size,) = [x for x in term.labels if x != label], term.sizes([label])
            moved = call("transpose", term.value, perm)
            flat = call("reshape", moved, (*term.sizes(others), size**count))
            places = call("multiply", counting(call, size), sum(size**n for n in range(count)))
            term = _Term(call("gather", flat, places, -1), [*others, label])
    return term


def _summed(call: Builder, term: _Term, kept: set[Label]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    value = call("reduce_sum", term.value, axes) if axes else term.value
    return _Term(value, [label for label in term.labels if label in kept])


def _contracted(call: Builder, x: _Term, y: _Term, needed: set[Label]) -> _Term:
    shared = [label for label in x.labels if label in y.labels]
    batch = [label for label in shared if label in needed]
    # An axis of size 1 broadcasts, and then the other side can be summed over by itself.
    inner = [each for each in shared if each not in needed and x.sizes([each]) == y.sizes([each])]
    x, y = (_summed(call, term, {*needed, *inner}) for term in (x, y))
    rows, columns = ([each for each in term.labels if each not in shared] for term in (x, y))

    def matrices(term: _Term, first: list[Label], second: list[Label]) -> Value:
        shape = *term.sizes(batch), prod(term.sizes(first)), prod(term.sizes(second))
        return call("reshape", _arranged(call, term, [*batch, *first, *second]), shape)

    out = product(call, matrices(x, rows, inner), matrices(y, inner, columns))
    shape = *out.sizes[:-2], *x.sizes(rows), *y.sizes(columns)
    return _Term(call("reshape", out, shape), [*batch, *rows, *columns])
