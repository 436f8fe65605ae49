"""The specs of what callers pass as inputs."""

from collections.abc import Sequence
from typing import Any

from opreg.dtypes import scalar_dtype
from opreg.spec import Spec
from opreg.tensors import as_tensor

SCALARS = (bool, int, float, complex)


def specs_of(operands: Sequence[Any]) -> list[Spec | None]:
    """The spec of each operand. A spec stands for itself, and None for an absent input."""
    specs = [
        value
        if value is None or type(value) is Spec or type(value) in SCALARS
        else as_tensor(value)._spec
        for value in operands
    ]
    beside = next((spec.dtype for spec in specs if type(spec) is Spec), None)
    return [Spec((), scalar_dtype(type(s), beside)) if type(s) in SCALARS else s for s in specs]
