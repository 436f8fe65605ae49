"""Cutting tensors, writing into them and padding them."""

import builtins
import numbers
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.checks import Ints
from opreg.ops.composing import Call, moved_back, zeros
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

Bounds = int | Sequence[int | None] | None
Shape = tuple[int, ...]

_MAX_SECTIONS = 2**16


def _bound(name: str, value: Any) -> int | None:
    return None if value is None else checks.integer(name, value, -(2**63), 2**63 - 1)


def _slice_attrs(x: Spec, *, starts: Any, stops: Any, steps: Any, axes: Any) -> Attrs:
    """Bounds for every axis, within the tensor. A stop is None only to run back through 0."""
    starts, stops = checks.items(starts), checks.items(stops)
    steps = (1,) * len(starts) if steps is None else checks.items(steps)
    axes = checks.axes(range(len(starts)) if axes is None else axes, x.ndim)
    counts = [len(each) for each in (starts, stops, steps, axes)]
    checks.expect(len(set(counts)) == 1, "as many starts as stops, steps and axes", counts)
    bounds: list[tuple[int, int | None, int]] = [(0, size, 1) for size in x.shape]
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        checks.expect(_bound("steps", step) != 0, "steps other than 0", steps)
        taken = range(x.shape[axis])[_bound("starts", start) : _bound("stops", stop) : step]
        if len(taken) > 1:
            bounds[axis] = (taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
        else:
            bounds[axis] = (taken.start, taken.start + 1, 1) if taken else (0, 0, 1)
    names = enumerate(("starts", "stops", "steps"))
    normal = {name: tuple(each[at] for each in bounds) for at, name in names}
    return normal | {"axes": tuple(range(x.ndim))}


def region(*, starts: Shape, stops: Shape, steps: Shape, axes: Shape) -> tuple[Any, ...]:
    """The NumPy index of a normalised slice."""
    return tuple(map(builtins.slice, starts, stops, steps))


def _slice_specs(x: Spec, **attrs: Any) -> Spec:
    pairs = zip(x.shape, region(**attrs), strict=True)
    return Spec(tuple(len(range(size)[part]) for size, part in pairs), x.dtype)


def _slice_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 3, 5, 17)
    yield Sample(x, starts=1, stops=None)
    yield Sample(x, starts=2, stops=1, axes=1)
    yield Sample(x, starts=(-9, 1), stops=(2**63 - 1, -1), steps=(3, 2), axes=(-1, 1))
    yield Sample(x, starts=(None, -1, 99), stops=(None, 3, -99), steps=(-1, -1, -4))


def _update_specs(x: Spec, update: Spec, start: Spec, *, axis: int) -> Spec:
    checks.rank("update", update, x.ndim)
    checks.integer(f"the size of update on axis {axis}", update.shape[axis], 0, x.shape[axis])
    checks.shape("update", update, (*x.shape[:axis], update.shape[axis], *x.shape[axis + 1 :]))
    checks.shape("start", start, ())
    checks.dtype("update", update, x.dtype)
    checks.index("start", start)
    return x


def block(x: np.ndarray, update: np.ndarray, start: np.ndarray, axis: int) -> tuple[Any, ...]:
    """The NumPy index of the part of `x` that `update_slice` writes."""
    size = update.shape[axis]
    checks.within("update_slice", "start", start, 0, x.shape[axis] - size)
    return *[np.s_[:]] * axis, np.s_[int(start) : int(start) + size]


def _update_reference(x: np.ndarray, update: np.ndarray, start: np.ndarray, *, axis: int) -> Any:
    out = x.copy()
    out[block(x, update, start, axis)] = update
    return out


def _update_gradients(call: Call, update: Any, start: Any, out_grad: Any, axis: int) -> Any:
    cleared = call("update_slice", out_grad, zeros(call, update.shape, update.dtype), start, axis)
    return cleared, call("gather", out_grad, call("arange", start, 1, update.shape[axis]), axis)


def _update_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 2, 3, 7, 5)
    yield Sample(x, values(rng, dtype, 0, 3, 7, 5), np.array(2))
    yield Sample(x, values(rng, dtype, 2, 3, 1, 5), np.array(6), axis=2)
    yield Sample(x, values(rng, dtype, 2, 3, 7, 3), np.array(1, np.int32), axis=-1)


def _split_attrs(x: Spec, *, sections: Any, axis: Any) -> Attrs:
    """The size of each section is worked out."""
    axis = checks.axis("axis", axis, x.ndim)
    total = x.shape[axis]
    if isinstance(sections, int | np.integer):
        count = checks.integer("sections", sections, 1, _MAX_SECTIONS)
        size = -(-total // count)
        sizes = [min(max(total - at * size, 0), size) for at in range(count)]
    else:
        sizes = [checks.integer("sections", size, -1) for size in checks.items(sections)]
        if -1 in sizes:
            sizes[sizes.index(-1)] = total - sum(sizes) - 1
    adds_up = sizes and min(sizes) >= 0 and sum(sizes) == total
    checks.expect(adds_up, f"sections that add up to {total}", sections)
    return {"sections": tuple(sizes), "axis": axis}


def _split_specs(x: Spec, *, sections: Shape, axis: int) -> list[Spec]:
    return [Spec((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype) for size in sections]


def _split_reference(x: np.ndarray, *, sections: Shape, axis: int) -> Any:
    return tuple(np.split(x, np.cumsum(sections[:-1]), axis)) if len(sections) > 1 else x


def _split_parts(call: Call, x: Any, *, sections: Shape, axis: int) -> Any:
    edges = pairwise(accumulate(sections, initial=0))
    parts = tuple(call("slice", x, start, stop, axes=axis) for start, stop in edges)
    return parts if len(parts) > 1 else parts[0]


def _split_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 2, 7, 5)
    yield Sample(x, sections=1)
    yield Sample(x, sections=3, axis=1)
    yield Sample(x, sections=(1, 0, -1), axis=-1)


def _pad_attrs(x: Spec, *, paddings: Any, mode: Any, value: Any, axes: Any) -> Attrs:
    """Two paddings for every axis."""
    given = [checks.integer("paddings", pad, -checks.MAX_EXTENT) for pad in checks.items(paddings)]
    axes = checks.axes(range(-(len(given) // 2), 0) if axes is None else axes, x.ndim)
    checks.expect(len(given) == 2 * len(axes), "two paddings for each axis", paddings)
    checks.choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    checks.expect(isinstance(value, numbers.Real | np.bool_), "a number for value", repr(value))
    if x.dtype.kind in "iu":
        bits = 8 * x.dtype.itemsize
        least = -(2 ** (bits - 1)) if x.dtype.kind == "i" else 0
        checks.expect(least <= value < least + 2**bits, f"a value that {x.dtype} holds", value)
    pads = [0] * (2 * x.ndim)
    for at, axis in enumerate(axes):
        pads[2 * axis : 2 * axis + 2] = given[2 * at : 2 * at + 2]
    return {"paddings": tuple(pads), "axes": tuple(range(x.ndim))}


def _pad_specs(x: Spec, *, paddings: Shape, mode: str, **_: Any) -> Spec:
    sizes = []
    for size, before, after in zip(x.shape, paddings[::2], paddings[1::2], strict=True):
        kept = size + min(before, 0) + min(after, 0)
        least = int(mode != "constant" and max(before, after) > 0)
        checks.expect(
            kept >= least, f"paddings that leave {least} or more of {size}", (before, after)
        )
        sizes.append(size + before + after)
    return checks.output(sizes, x.dtype)


@np.errstate(all="ignore")
def padded(x: np.ndarray, *, paddings: Shape, mode: Any, value: float, axes: Shape) -> np.ndarray:
    pairs = list(zip(paddings[::2], paddings[1::2], strict=True))
    crops: list[Any] = [np.s_[max(-before, 0) : min(after, 0) or None] for before, after in pairs]
    kept = x[*crops, ...]
    added = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if mode != "constant" and x.ndim:
        return np.pad(kept, added, mode)
    sizes = list(zip(kept.shape, added, strict=True))
    out = np.full([size + sum(pads) for size, pads in sizes], value, x.dtype)
    out[tuple(np.s_[before : before + size] for size, (before, _) in sizes)] = kept
    return out


def _pad_samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    x = values(rng, dtype, 2, 3, 5)
    yield Sample(x[:0], paddings=(1, 0), axes=0)
    yield Sample(x, paddings=(1, -1, -2, 3), value=1)
    for mode in ("reflect", "edge", "wrap"):
        yield Sample(x, paddings=(-1, 2, 7, 1), mode=mode, axes=(2, 1))


@define_op(
    inputs=["x"],
    normalize=_slice_attrs,
    infer=_slice_specs,
    reference=lambda x, **attrs: x[region(**attrs)],
    gradient=lambda call, x, out_grad, **attrs: moved_back(call, x, out_grad, "slice", **attrs),
    samples=_slice_samples,
)
def slice(
    x: TensorLike,
    starts: Bounds,
    stops: Bounds,
    steps: Ints | None = None,
    axes: Ints | None = None,
    **choice: Unpack[Choice],
) -> Tensor:
    """`x[start:stop:step]` on each of `axes`, by default the first ones.

    As in Python, a bound may be negative, past the end, or None.
    """


@define_op(
    inputs=["x", "update", "start"],
    normalize=lambda x, *_, axis: {"axis": checks.axis("axis", axis, x.ndim)},
    infer=_update_specs,
    reference=_update_reference,
    gradient=_update_gradients,
    samples=_update_samples,
    overwrites="x",
)
def update_slice(
    x: TensorLike, update: TensorLike, start: TensorLike, axis: int = 0, **choice: Unpack[Choice]
) -> Tensor:
    """A copy of `x` with `update` written along `axis` from `start`, where it must fit.

    `start` is an integer of rank 0, such as `np.int64(2)`: it is data, so one plan fills a cache.
    """


@define_op(
    inputs=["x"],
    normalize=_split_attrs,
    infer=_split_specs,
    reference=_split_reference,
    decompose=_split_parts,
    gradient=lambda call, output_grads, axis: call("concat", output_grads, axis),
    samples=_split_samples,
)
def split(
    x: TensorLike, sections: Ints, axis: int = 0, **choice: Unpack[Choice]
) -> tuple[Tensor, ...] | Tensor:
    """Cut along an axis. `sections` lists the sizes, of which one may be -1, or counts sections of
    `ceil(size / count)`, the last ones taking what is left. A single section comes without a tuple.
    """


@define_op(
    inputs=["x"],
    normalize=_pad_attrs,
    infer=_pad_specs,
    reference=padded,
    gradient=lambda call, x, out_grad, **attrs: moved_back(
        call, x, out_grad, "pad", **attrs | {"value": -1}
    ),
    samples=_pad_samples,
)
def pad(
    x: TensorLike,
    paddings: Sequence[int],
    mode: str = "constant",
    value: float = 0,
    axes: Ints | None = None,
    **choice: Unpack[Choice],
) -> Tensor:
    """Pad by (before, after, before, after...) on `axes`, by default the last ones.

    `mode` is "constant", "reflect", "edge" or "wrap", as in NumPy. Negative paddings crop first.
    """
