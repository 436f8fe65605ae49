"""`out=`: running a plan so that its results land in the caller's arrays."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg import observers
from opreg.devices import dlpack
from opreg.devices.core import HOST, Array, Spec
from opreg.dispatching.observing import run_fully
from opreg.dispatching.plan import Plan
from opreg.dtypes import bfloat16
from opreg.errors import InvalidArgumentError, InvalidTypeError
from opreg.tensors.conversions import Conversion, Transform
from opreg.tensors.core import Tensor, as_tensor, outputs_of
from opreg.tensors.operands import is_literal
from opreg.tensors.trees import is_array


def run_into(plan: Plan, operands: Sequence[Any], arrays: list[Any], out: Any) -> Any:
    """A kernel writes straight to an array that has its form and overlaps none of its inputs."""
    call, given = plan.call, out if isinstance(out, tuple | list) else (out,)
    targets = [_Destination(call.op.name, each) for each in given]
    if call.outputs:
        _check(plan, targets, [call.as_returned(at, spec) for at, spec in enumerate(call.outputs)])
    taken = [as_tensor(operand) for operand in operands if not is_literal(operand)]
    buffers = {}
    for at, (target, left) in enumerate(
        zip(targets, plan.site.placement.outputs or (), strict=False)
    ):
        if target.suits(call.as_returned(at, left), taken):
            buffers[at] = target.tensor._array.reshape(left.physical_shape)
        taken.append(target.tensor)
        for watcher in observers.active.get():
            watcher.on_write(target.tensor)
    offered = dict(buffers)
    results = list(map(as_tensor, outputs_of(run_fully(plan, operands, arrays, buffers))))
    _check(plan, targets, [result.spec for result in results])
    for at, (target, result) in enumerate(zip(targets, results, strict=True)):
        target.fill(result, offered.get(at))
    filled = [t.tensor if call.op.returns == "tensor" else t.given for t in targets]
    return filled[0] if len(filled) == 1 else tuple(filled)


class _Destination:
    def __init__(self, op: str, given: Any) -> None:
        if not is_array(given) or isinstance(given, np.generic):
            raise InvalidTypeError(f"[{op}] expected an array for out, got {type(given).__name__}")
        self.given, self.tensor = given, as_tensor(given)
        self._strided: np.ndarray | None = None  # the caller's, if `tensor` is a dense copy of it
        device, array = self.tensor.device, self.tensor._array
        if self.tensor.spec.constant:
            raise InvalidArgumentError(
                f"[{op}] expected an out that may be written, got a constant"
            )
        if device == HOST:
            own = array if given is self.tensor else _on_host(given)
            if not own.flags.writeable or (own.size and 0 in _strides_in_use(own)):
                raise InvalidArgumentError(
                    f"[{op}] expected an out that may be written, got a read-only or broadcast one"
                )
            self._strided = None if device.overlaps(own, array) else own
        elif self.tensor.size and not device.overlaps(array, as_tensor(given)._array):
            raise InvalidArgumentError(f"[{op}] expected an out without gaps on {device}")

    def suits(self, left: Spec, others: Sequence[Tensor]) -> bool:
        spec, array = self.tensor.spec, self.tensor._array
        if (spec.shape, spec.dtype, spec.device) != (left.shape, left.dtype, left.device):
            return False
        near = (other._array for other in others if other.device == spec.device)
        is_apart = not any(spec.device.overlaps(array, other) for other in near)
        return is_apart and spec.layout.same_bytes(left.layout, spec.shape)

    def fill(self, result: Tensor, offered: Array | None) -> None:
        tensor, spec = self.tensor, self.tensor.spec
        if result._array is not offered:
            array = Conversion(result.spec, spec, "out")(result._array)
            Transform("copy", spec, spec, "out").apply(self._overwrite, array)
        if self._strided is not None:
            self._strided[...] = spec.layout.unpack(tensor._array, spec.shape)
        torch = sys.modules.get("torch")
        if torch and isinstance(self.given, torch.Tensor):
            torch.autograd.graph.increment_version(self.given)

    def _overwrite(self, array: Array) -> None:
        device = self.tensor.device
        if device.defines("copy_into"):
            device.copy_into(self.tensor._array, array)
        else:  # its tensors are the only way to its memory
            self.tensor._array = array


def _check(plan: Plan, targets: Sequence[_Destination], specs: Sequence[Spec]) -> None:
    name = plan.call.op.name
    if len(targets) != len(specs):
        raise InvalidArgumentError(f"[{name}] expected {len(specs)} out(s), got {len(targets)}")
    for target, spec in zip(targets, specs, strict=True):
        shape, dtype = target.tensor.shape, target.tensor.dtype
        if None not in spec.shape and shape != spec.shape:
            raise InvalidArgumentError(f"[{name}] expected out of shape {spec.shape}, got {shape}")
        made, held = (np.float32 if each == bfloat16 else each for each in (spec.dtype, dtype))
        if not np.can_cast(made, held, casting="same_kind"):
            raise InvalidArgumentError(f"[{name}] expected out to hold {spec.dtype}, got {dtype}")


def _on_host(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    return dlpack.borrow(array.detach() if hasattr(array, "detach") else array)


def _strides_in_use(array: np.ndarray) -> list[int]:
    return [stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
