"""`record`: the distinct calls of a model, with their values."""

from collections.abc import Callable, Sequence
from typing import Any

from opreg.dispatching.observing import Observer
from opreg.dispatching.plan import Plan
from opreg.observers import observing, unobserved
from opreg.op.definition import Sample
from opreg.tables import render
from opreg.tensors.core import as_tensor, constant
from opreg.tensors.operands import is_literal


class Workload(dict[str, list[Sample]]):
    """By op, the first call with each set of shapes, dtypes and attributes."""

    def __repr__(self) -> str:
        return render(("op", "call"), [(op, call) for op in self for call in self[op]])


def record(run: Callable[[], Any]) -> Workload:
    with observing(_Collector()) as collector:
        run()
    return collector.workload


class _Collector(Observer):
    only_looks = True

    def __init__(self) -> None:
        self.workload = Workload()
        self._seen: set[str] = set()

    def on_call(self, plan: Plan, operands: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        op, attrs = plan.call.op, plan.call.given_attrs
        forms = [spec and (spec.shape, spec.dtype) for spec in plan.call.inputs]
        if (key := repr((op.key, forms, attrs))) not in self._seen:
            self._seen.add(key)
            with unobserved():
                sample = Sample(*op.regroup(list(map(_kept, operands))), **attrs)
            name = plan.planner.scope().catalog.name_of(op)
            self.workload.setdefault(name, []).append(sample)
        return proceed()


def _kept(operand: Any) -> Any:
    """On the host, and safe from a caller who reuses the buffer."""
    if is_literal(operand):
        return operand
    tensor = as_tensor(operand)
    return constant(tensor.numpy()) if tensor.spec.constant else tensor.numpy().copy()
