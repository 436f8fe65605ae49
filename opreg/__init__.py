"""opreg: an operator registry. Decorators say what exists; registry.yaml says what is preferred."""

from opreg.backend import Backend, Options
from opreg.context import Context
from opreg.devices import Device, HostDevice
from opreg.dtypes import bfloat16
from opreg.errors import (
    BackendUnavailableError,
    CaptureError,
    CaptureWarning,
    ConfigError,
    FallbackWarning,
    InvalidArgumentError,
    InvalidTypeError,
    KernelNotFoundError,
    KernelResultError,
    NonFiniteError,
    OpregError,
    OutOfMemoryError,
    RegistrationError,
    UnknownNameError,
)
from opreg.kernel import Arg, Kernel, Key
from opreg.layouts import Layout, register_layout
from opreg.op import Sample
from opreg.registry import DefaultRegistry as _DefaultRegistry
from opreg.registry import Registry
from opreg.spec import Spec
from opreg.tensors import Tensor, constant, tensor
from opreg.tracing import trace

_default = _DefaultRegistry()

capture = _default.capture
define_op = _default.define_op
dispatch = _default.dispatch
explain = _default.explain
kernels = _default.kernels
load_config = _default.load_config
options = _default.options
register_backend = _default.register_backend
register_kernel = _default.register_kernel
use = _default.use

__all__ = [
    "Arg",
    "Backend",
    "BackendUnavailableError",
    "CaptureError",
    "CaptureWarning",
    "ConfigError",
    "Context",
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
    "NonFiniteError",
    "OpregError",
    "Options",
    "OutOfMemoryError",
    "RegistrationError",
    "Registry",
    "Sample",
    "Spec",
    "Tensor",
    "UnknownNameError",
    "bfloat16",
    "capture",
    "constant",
    "define_op",
    "dispatch",
    "explain",
    "kernels",
    "load_config",
    "options",
    "register_backend",
    "register_kernel",
    "register_layout",
    "tensor",
    "trace",
    "use",
]
