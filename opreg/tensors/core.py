"""Tensors: a device's array together with the spec that says how to read it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from opreg import dtypes, observers
from opreg.cache import BoundedCache
from opreg.devices import dlpack, host_memory
from opreg.devices.core import HOST, Array, Device, Spec, known_devices
from opreg.errors import InvalidArgumentError, InvalidTypeError
from opreg.layouts import BROADCAST, ELEMENTWISE, NHWC, PLAIN, Layout, Shape, as_layout, plain
from opreg.tensors import hooks
from opreg.tensors.conversions import Conversion
from opreg.tensors.methods import Methods

# A Tensor, a NumPy array, nested lists, a scalar, or any DLPack or CUDA-array-interface producer.
TensorLike: TypeAlias = Any

_FORMS_PER_CONSTANT = 8
_OPERATORS = ("add", "subtract", "multiply", "divide", "matmul")
_conversions: BoundedCache[Hashable, Conversion] = BoundedCache(256)


def _operator(op: str, *, reflected: bool = False) -> Callable[[Tensor, TensorLike], Tensor]:
    if reflected:
        return lambda self, other: hooks.dispatch(op, other, self)
    return lambda self, other: hooks.dispatch(op, self, other)


def _comparison(name: str) -> Callable[..., Any]:
    def compare(self: Tensor, other: Any) -> Any:
        is_numeric = hasattr(other, "__array__") or isinstance(other, int | float | complex | list)
        return getattr(self.numpy(), name)(other) if is_numeric else NotImplemented

    return compare


class Tensor(Methods):
    """What ops return. It stays where and how its kernel left it until its values are read."""

    __slots__ = ("__weakref__", "_array", "_exported", "_forms", "spec")

    _forms: BoundedCache[Hashable, Any]  # only a constant has it

    def __init__(self, array: Array, spec: Spec) -> None:
        self._array = array
        self.spec = spec

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def device(self) -> Device:
        return self.spec.device

    @property
    def layout(self) -> Layout:
        return self.spec.layout

    def to(self, device: str | None = None, layout: str | None = None, dtype: Any = None) -> Tensor:
        """This tensor on another device, or in another layout or dtype. A constant stays one."""
        target = self._spec_in(device, layout, dtype)
        return self if target == self.spec else self._converted(target)

    def _spec_in(self, device: str | None, layout: str | None, dtype: Any) -> Spec:
        target = self.spec
        if device is not None and device != target.device:
            target = target._replace(device=find_device(device))
        if dtype is not None:
            target = target._replace(dtype=dtypes.as_dtype(dtype))
        if layout is not None:
            wanted = as_layout(layout)
            if wanted in (ELEMENTWISE, BROADCAST) or not wanted.fits(self.ndim):
                raise InvalidArgumentError(f"a tensor of shape {self.shape} cannot be {wanted}")
            target = target.in_layout(wanted)
        return target

    def numpy(self) -> np.ndarray:
        """The values, plain and on the host. Shares memory if they lie so, unless a constant."""
        return self._read(self.device if self.device == HOST else HOST).view()

    def _read(self, device: Device) -> Array:
        """The one door by which values leave: as a plain array on `device`."""
        for watcher in observers.active.get():
            watcher.on_read(self)
        target = self.spec.in_layout(PLAIN)._replace(device=device)
        if target == self.spec and not target.constant:
            return self._array
        return self._conversion(target, copies=target.constant)(self._array)

    def _converted(self, target: Spec, *, copies: bool = False) -> Tensor:
        conversion = self._conversion(target, copies)
        array = conversion(self._array)
        result = _constant(array, target) if target.constant else Tensor(array, target)
        for watcher in observers.active.get():
            result = watcher.on_conversion(self, conversion, result)
        return result

    def _view(self, spec: Spec) -> Tensor:
        """The same bytes under another spec."""
        view = Tensor(self._array, spec)
        if spec.constant:
            view._forms = self._forms
        return view

    def _keep_form(self, key: Hashable, device: Device, make: Callable[[], Any]) -> Any:
        """Cache on this constant what `make` computes on `device`."""
        with host_memory.lasting():
            form = make()
        device.synchronize()  # another stream may be the next to read it
        return self._forms.keep(key, form)

    def _conversion(self, target: Spec, copies: bool) -> Conversion:
        key = (self.spec, target, copies, id(self.device), id(target.device))
        known = _conversions.get(key)
        return known or _conversions.keep(key, Conversion(self.spec, target, "tensor", copies))

    @property
    def _is_read_in_place(self) -> bool:
        return self.layout.same_bytes(PLAIN, self.shape) and not self.spec.constant

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        shared = self.device == HOST and self._is_read_in_place
        if copy is False and not shared:
            raise InvalidArgumentError(f"reading {self.spec} as a NumPy array needs a copy")
        return np.array(self.numpy(), dtype, copy=copy if shared else None)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`ndarray + tensor` dispatches, as `tensor + ndarray` does. All else reads the values."""
        if ufunc.__name__ in _OPERATORS and method == "__call__" and not options:
            return hooks.dispatch(ufunc.__name__, *inputs)
        if any(isinstance(out, Tensor) for out in options.get("out", ())):
            return NotImplemented
        is_shared = self.device == HOST and self._is_read_in_place
        if method == "at" and inputs[0] is self and not is_shared:
            raise InvalidArgumentError(
                f"{ufunc.__name__}.at would write to a copy of {self.spec}; call it on .numpy()"
            )
        if "where" in options:
            options["where"] = np.asarray(options["where"])
        arrays = [each.numpy() if isinstance(each, Tensor) else each for each in inputs]
        return getattr(ufunc, method)(*arrays, **options)

    def __dlpack__(self, **options: Any) -> Any:
        device = self._exporter
        is_shared = self.device == HOST or (device is self.device and device.defines("to_dlpack"))
        if options.get("copy") is False and not (is_shared and self._is_read_in_place):
            raise BufferError(f"exporting {self.spec} needs a copy")
        return device.to_dlpack(self._read(device), **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._exporter.dlpack_device()

    @property
    def _exporter(self) -> Device:
        """Its device, unless that holds it in another dtype than it shows."""
        return self.device if self.spec.held == self.spec else HOST

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not hasattr(type(self._array), "__cuda_array_interface__"):
            raise AttributeError(f"a tensor on {self.device} has no __cuda_array_interface__")
        array = getattr(self, "_exported", None) or self._read(self.device)
        # The consumer keeps alive the tensor alone, so the tensor must own what it hands out.
        if self.spec.constant:
            self._exported = array
        elif array is not self._array:
            self._array, self.spec = array, self.spec.in_layout(PLAIN)
        return array.__cuda_array_interface__

    def __reduce__(self) -> tuple[Any, ...]:
        make = constant if self.spec.constant else tensor
        return make, (self.numpy(), str(self.device), self.layout)

    def __repr__(self) -> str:
        name = "Constant" if self.spec.constant else "Tensor"
        values = np.array2string(self.numpy(), separator=", ", threshold=64, prefix=f"{name}(")
        return (
            f"{name}({values}, shape={self.shape}, dtype={self.dtype}, "
            f"device={self.device}, layout={self.layout})"
        )

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.numpy().item())

    def __int__(self) -> int:
        return int(self.numpy().item())

    __hash__ = object.__hash__
    __eq__, __ne__ = _comparison("__eq__"), _comparison("__ne__")
    __lt__, __le__ = _comparison("__lt__"), _comparison("__le__")
    __gt__, __ge__ = _comparison("__gt__"), _comparison("__ge__")
    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)


def tensor(
    values: TensorLike, device: str | None = None, layout: str | None = None, dtype: Any = None
) -> Tensor:
    """Make a tensor, sharing the memory of `values` where it already suits."""
    return as_tensor(values).to(device, layout, dtype)


def constant(
    values: TensorLike, device: str | None = None, layout: str | None = None, dtype: Any = None
) -> Tensor:
    """Make an immutable copy. Its packed, cast and device forms are cached on it."""
    source = as_tensor(values.detach() if _is_torch(values) else values)
    if source.spec.constant:
        return source.to(device, layout, dtype)
    for watcher in observers.active.get():
        watcher.on_read(source)
    target = source._spec_in(device, layout, dtype)._replace(constant=True)
    return _constant(source._conversion(target, copies=True)(source._array), target)


def as_constant(own: Tensor) -> Tensor:
    """Without a copy, for a tensor whose array nobody else will write."""
    return own if own.spec.constant else _constant(own._array, own.spec._replace(constant=True))


def _constant(array: Array, spec: Spec) -> Tensor:
    result = Tensor(read_only(array), spec)
    result._forms = BoundedCache(_FORMS_PER_CONSTANT)
    return result


def read_only(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        array.setflags(write=False)
    return array


def find_device(name: str) -> Device:
    return name if isinstance(name, Device) else hooks.find_device(name)


# By another library's type, the latest device's way to take its usual arrays. That may give None.
_quick_takers: dict[type, Callable[[Any], Tensor | None]] = {}


def as_tensor(values: TensorLike) -> Tensor:
    if (take := _quick_takers.get(type(values))) and (tensor := take(values)) is not None:
        return tensor
    if isinstance(values, Tensor):
        return values
    if isinstance(values, np.ndarray):
        return _from_numpy(values)
    if _is_torch(values):
        values = _without_autograd(values)
    with _reading(values):
        place = dlpack.device_name(values) if hasattr(values, "__dlpack__") else None
    if place is None and hasattr(values, "__cuda_array_interface__"):
        place = "cuda"
    if place is not None and place != HOST:
        device = known_devices.get(place) or find_device(place)
        if _is_torch(values) and hasattr(device, "take_from_torch"):
            _quick_takers[sys.modules["torch"].Tensor] = device.take_from_torch
        array, layout = device.borrow(values)
        has_shape = hasattr(values, "shape")
        shape = tuple(values.shape if has_shape else values.__cuda_array_interface__["shape"])
        return Tensor(array, Spec(shape, array.dtype, device=device).in_layout(layout))
    with _reading(values):
        host = dlpack.borrow(values) if place else np.asarray(values)
    return _from_numpy(host)


@contextmanager
def _reading(values: TensorLike) -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read this {type(values).__name__}: {error}") from error


def outputs_of(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def each_tensor(function: Callable[[Tensor], Any], result: Any) -> Any:
    """Apply `function` to an op's result, be that one tensor or a tuple."""
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


def like(example: TensorLike, result: Tensor) -> Any:
    """`result` as the kind of array that `example` is."""
    if isinstance(example, Tensor):
        return result
    for kind in type(example).__mro__:
        library = sys.modules.get(kind.__module__.partition(".")[0])
        if library is not np and hasattr(library, "from_dlpack"):
            return library.from_dlpack(result)  # type: ignore[union-attr]
    return result.numpy()


def _from_numpy(array: np.ndarray) -> Tensor:
    if type(array) is not np.ndarray and np.ma.isMaskedArray(array):
        raise InvalidTypeError("a masked array would lose its mask; pass its .filled(value)")
    array = np.asarray(array)
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype not in dtypes.SUPPORTED:
        raise InvalidTypeError(f"expected an array of numbers, got one of dtype {array.dtype}")
    layout, stored = plain(array.ndim), array
    if array.ndim == 4 and not array.flags.c_contiguous:
        channels_last = array.transpose(NHWC.order)
        if channels_last.flags.c_contiguous:
            layout, stored = NHWC, channels_last
    suits = stored.flags.c_contiguous and stored.flags.aligned and stored.dtype.isnative
    stored = stored.view() if suits else stored.astype(dtype, order="C")
    return Tensor(stored, Spec(array.shape, dtype, layout))


def _is_torch(values: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(values, torch.Tensor)


def _without_autograd(values: Any) -> Any:
    torch = sys.modules["torch"]
    if torch.autograd.forward_ad.unpack_dual(values).tangent is not None:
        raise InvalidArgumentError(
            "this torch tensor has a forward-mode tangent, which the result would lose; "
            "pass its .detach()"
        )
    if values.requires_grad:
        if torch.is_grad_enabled():
            raise InvalidArgumentError(
                "this torch tensor requires grad, which the result would lose; "
                "pass its .detach(), or call under torch.no_grad()"
            )
        values = values.detach()
    return values.resolve_conj().resolve_neg() if values.is_conj() or values.is_neg() else values
