"""The specs and arrays of what callers pass as inputs."""

from collections.abc import Sequence
from typing import Any

from opreg.devices.core import Spec
from opreg.dtypes import as_dtype, scalar_dtype
from opreg.layouts import as_layout
from opreg.tensors.core import Tensor, as_tensor

SCALARS = (bool, int, float, complex)
_SCALARS = frozenset(SCALARS)


def is_literal(operand: Any) -> bool:
    """Whether an operand is absent or a Python scalar, and so has no array of its own."""
    return operand is None or type(operand) in SCALARS


def arrays_of(operands: Sequence[Any]) -> list[Any]:
    """The array of each operand, as a plan takes them. A literal stands for itself."""
    return [v if is_literal(v) else as_tensor(v)._array for v in operands]


def specs_of(operands: Sequence[Any]) -> list[Spec | None]:
    """The spec of each operand. A spec stands for itself, and None for an absent input."""
    specs = [
        v.spec if isinstance(v, Tensor) else v if is_literal(v) else _spec_of(v) for v in operands
    ]
    if _SCALARS.isdisjoint(map(type, specs)):
        return specs
    dtypes = (spec.dtype for spec in specs if type(spec) is Spec)
    beside = min(dtypes, key=lambda dtype: dtype.kind == "b", default=None)  # the first but masks
    return [Spec((), scalar_dtype(type(s), beside)) if type(s) in SCALARS else s for s in specs]


def _spec_of(value: Any) -> Any:
    if type(value) is not Spec:
        return as_tensor(value).spec
    shape, dtype, layout, device, constant = value
    return Spec(tuple(shape), as_dtype(dtype), layout, device, constant).in_layout(
        as_layout(layout)
    )
