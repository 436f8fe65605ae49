"""Attention on the result of one product that made the queries, keys and values together."""

from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from opreg import Sample, Spec, Tensor, define_op
from opreg.dtypes import FLOATS
from opreg.op import Attrs, Choice
from opreg.ops import checks
from opreg.ops.composing import Call
from opreg.ops.dot_product_attention import attention
from opreg.ops.sampling import DType, Rng, values
from opreg.tensors import TensorLike

_ATTENTION: Any = attention.op  # type: ignore[attr-defined]


def sections(x: Any, heads: int) -> tuple[int, int, int]:
    """How many heads are the query's, the key's and the value's."""
    groups = (x.shape[1] - heads) // 2
    return heads, groups, groups


def unpacked(x: Spec, heads: int) -> list[Spec]:
    return [x._replace(shape=(x.shape[0], count, *x.shape[2:])) for count in sections(x, heads)]


def _normalize(x: Spec, mask: Spec | None, *, heads: Any, **attrs: Any) -> Attrs:
    checks.rank("x", x, 4)
    heads = x.shape[1] // 3 if heads is None else checks.integer("heads", heads)
    is_whole = 0 < heads < x.shape[1] == sum(sections(x, heads))
    checks.expect(is_whole, f"{heads} heads and then as many keys as values", x.shape)
    return {"heads": heads, **_ATTENTION.normalize(x, **attrs)}


def _specs(x: Spec, mask: Spec | None, *, heads: int, **_: Any) -> Spec:
    return _ATTENTION.infer(*unpacked(x, heads), mask, None)


def _reference(x: np.ndarray, mask: Any, *, heads: int, **attrs: Any) -> np.ndarray:
    parts = np.split(x, np.cumsum(sections(x, heads)[:2]), 1)
    return _ATTENTION.reference(*parts, mask, None, **attrs)


def _parts(call: Call, x: Any, mask: Any, *, heads: int, **attrs: Any) -> Any:
    return call("attention", *call("split", x, sections(x, heads), 1), mask, **attrs)


def _samples(rng: Rng, dtype: DType) -> Iterator[Sample]:
    yield Sample(values(rng, dtype, 1, 3, 1, 8))
    yield Sample(values(rng, dtype, 2, 3, 0, 8))
    yield Sample(values(rng, dtype, 2, 6, 17, 5), scale=0.5)
    yield Sample(values(rng, dtype, 2, 8, 19, 8), heads=4, causal=True, softcap=1.5)
    yield Sample(values(rng, dtype, 2, 4, 6, 8), rng.random((2, 1, 6, 6)) < 0.6, heads=2)
    yield Sample(values(rng, dtype, 2, 6, 7, 8), values(rng, dtype, 2, 7, 7))


@define_op(
    inputs=["x", "mask"],
    dtypes=FLOATS,
    normalize=_normalize,
    infer=_specs,
    reference=_reference,
    decompose=_parts,
    samples=_samples,
)
def packed_attention(
    x: TensorLike,
    mask: TensorLike | None = None,
    heads: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    alignment: str = "top_left",
    softcap: float = 0.0,
    **choice: Unpack[Choice],
) -> Tensor:
    """`attention` on the parts of `x`, which is `[batch, all heads, positions, depth]`.

    The first `heads`, by default a third, are the query. Half of the rest are the key, and the
    last half the value. No part is copied out.
    """
