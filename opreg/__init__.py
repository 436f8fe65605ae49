"""opreg: an operator registry. Decorators say what exists; registry.yaml says what is preferred."""

import sys as _sys
from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from opreg.devices.core import Device, HostDevice, Spec
from opreg.dtypes import bfloat16
from opreg.errors import (
    BackendUnavailableError,
    CaptureError,
    CaptureWarning,
    ConfigError,
    ConfigWarning,
    Declined,
    FallbackWarning,
    InvalidArgumentError,
    InvalidTypeError,
    KernelNotFoundError,
    KernelResultError,
    ModelFileError,
    NonFiniteError,
    OpregError,
    OutOfMemoryError,
    PluginWarning,
    RegistrationError,
    UnknownNameError,
)
from opreg.kernel.backend import Backend, Options
from opreg.kernel.context import Context
from opreg.kernel.definition import Arg, Kernel, Key
from opreg.layouts import Layout, register_layout
from opreg.moved import Finder as _Finder
from opreg.op.definition import Sample
from opreg.registry import Registry
from opreg.registry import default_registry as _default
from opreg.tensors import hooks as _hooks
from opreg.tensors.core import Tensor, constant, tensor

_sys.meta_path.append(_Finder())
_hooks.dispatch = _default.dispatcher.dispatch
_hooks.find_device = lambda name: _default.dispatcher.scope().find_device(name)

bench = _default.bench
capture = _default.capture
compare = _default.compare
coverage = _default.coverage
define_elementwise = _default.define_elementwise
define_op = _default.define_op
dispatch = _default.dispatch
explain = _default.explain
kernels = _default.kernels
load = _default.load
load_config = _default.load_config
options = _default.options
profile = _default.profile
quantize = _default.quantize
record = _default.record
register_backend = _default.register_backend
register_kernel = _default.register_kernel
register_pattern = _default.register_pattern
trace = _default.trace
tune = _default.tune
use = _default.use

__all__ = [
    "Arg",
    "Backend",
    "BackendUnavailableError",
    "CaptureError",
    "CaptureWarning",
    "ConfigError",
    "ConfigWarning",
    "Context",
    "Declined",
    "Device",
    "FallbackWarning",
    "HostDevice",
    "InvalidArgumentError",
    "InvalidTypeError",
    "Kernel",
    "KernelNotFoundError",
    "KernelResultError",
    "Key",
    "Layout",
    "ModelFileError",
    "NonFiniteError",
    "OpregError",
    "Options",
    "OutOfMemoryError",
    "PluginWarning",
    "RegistrationError",
    "Registry",
    "Sample",
    "Spec",
    "Tensor",
    "UnknownNameError",
    "bench",
    "bfloat16",
    "capture",
    "compare",
    "constant",
    "coverage",
    "define_elementwise",
    "define_op",
    "dispatch",
    "explain",
    "kernels",
    "load",
    "load_config",
    "options",
    "profile",
    "quantize",
    "record",
    "register_backend",
    "register_kernel",
    "register_layout",
    "register_pattern",
    "tensor",
    "trace",
    "tune",
    "use",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("onnx", "ops", "paddle", "quantization", "testing", "torch"):  # on first use
        return _import_module(f"opreg.{name}")
    raise AttributeError(f"module 'opreg' has no attribute {name!r}")
