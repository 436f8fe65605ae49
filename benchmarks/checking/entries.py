"""A kernel to be checked in a registry of its own, and the users' ops that some are for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import opreg
from opreg.testing import Checked, check_kernel

Function = Callable[..., Any]
_oracle = opreg.Registry()


def exact(op: str, *inputs: Any, **attrs: Any) -> Any:
    result = _oracle.dispatch(op, *inputs, **attrs, backend="reference")
    return tuple(t.numpy() for t in result) if isinstance(result, tuple) else result.numpy()


def _lookups(rng: np.random.Generator, dtype: Any) -> Iterator[opreg.Sample]:
    for rows, width in ((7, 5), (9, 6)):
        table = rng.standard_normal((rows, width)).astype(dtype)
        yield opreg.Sample(table, rng.integers(0, rows, 11))


def _sorted(rng: np.random.Generator, dtype: Any) -> Iterator[opreg.Sample]:
    edges, x = rng.standard_normal((2, 9)).astype(dtype)
    yield opreg.Sample(np.sort(edges), x)


def _standardize(x: Any, *, epsilon: float = 1e-5) -> Any:
    wide = x.astype(float)
    centred = wide - wide.mean(-1, keepdims=True)
    return (centred / np.sqrt(wide.var(-1, keepdims=True) + epsilon)).astype(x.dtype)


def _total(x: Any, *, axis: int = -1, mode: str = "sum") -> Any:
    total = x.sum(axis, float if x.dtype.kind == "f" else x.dtype)
    return np.asarray(total / x.shape[axis] if mode == "mean" else total).astype(x.dtype)


USERS_OPS: dict[str, tuple[Function, Function | None]] = {
    "my::lookup": (lambda table, ids: table[ids], _lookups),
    "my::bucket": (lambda edges, x: (edges[:, None] < x).sum(0), _sorted),
    "my::standardize": (_standardize, None),
    "my::total": (_total, None),
    "my::argmax": (lambda x: x.argmax(-1), None),
    "my::softplus": (lambda x: np.logaddexp(x, 0), None),
    "my::affine": (lambda x, w, b=None: x @ w + (0 if b is None else b[0]), None),
}


@dataclass
class Entry:
    op: str
    function: Function
    key: dict[str, Any]

    def check(self) -> Checked:
        registry = opreg.Registry()
        if self.op in USERS_OPS:
            reference, samples = USERS_OPS[self.op]
            registry.define_op(self.op, **{"samples": samples} if samples else {})(reference)  # type: ignore[call-overload]
        key: dict[str, Any] = {"dtypes": ["float32"]} | self.key
        registry.register_kernel(self.op, "cpu", name="mine", **key)(self.function)
        return check_kernel(self.op, "cpu", "mine", registry=registry)

    def failure(self) -> str | None:
        try:
            self.check()
        except AssertionError as error:
            return str(error)
        return None


class Entries(dict[str, Entry]):
    def add(self, op: str, **key: Any) -> Callable[[Function], Function]:
        def enter(function: Function) -> Function:
            self[function.__name__] = Entry(op, function, key)
            return function

        return enter


def dense(size: int, block: int = 1) -> Function:
    """The `supports` of a convolution for one filter size, and channels in whole blocks."""

    def supports(ctx: Any, input: Any, filter: Any, *_: Any, **attrs: Any) -> str | None:
        is_plain = attrs["strides"] == attrs["dilations"] == (1, 1) and attrs["groups"] == 1
        fits = filter.shape[2:] == (size, size) and not any(n % block for n in filter.shape[:2])
        return None if is_plain and fits and not any(attrs["paddings"]) else "takes one geometry"

    return supports


def whole_tiles(ctx: Any, x: Any, y: Any, **attrs: Any) -> str | None:
    fits = x.ndim == y.ndim == 2 and not any(n % 32 for n in (*x.shape, *y.shape))
    return None if fits and not any(attrs.values()) else "takes whole tiles"


def untransposed(ctx: Any, x: Any, y: Any, **attrs: Any) -> str | None:
    return None if x.ndim == y.ndim == 2 and not any(attrs.values()) else "takes plain matrices"
