"""Keeping dynamo out of opreg's own code, for models that call ops themselves.

It would trace the dispatcher and rewrite kernels' NumPy as torch. `torch.compiler.disable` returns
a wrapper, which could not take the place of what is bound already and would slow every call.
"""

from opreg.capturing import Captured
from opreg.dispatching.dispatcher import Dispatcher
from opreg.registry import Registry
from opreg.runtime.model import Model
from opreg.tensors.core import Tensor, constant, tensor
from opreg.torch.compat import skip_in_dynamo

_ENTRANCES = (
    Dispatcher.call,
    Dispatcher.dispatch,
    Registry.dispatch,
    Registry.load,
    Captured.__call__,
    Model.__call__,
    Tensor.to,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    constant,
    tensor,
)


def hide_from_dynamo() -> None:
    """A call of any of these breaks the graph, and runs as plain Python all the way down."""
    for function in _ENTRANCES:
        skip_in_dynamo(function)
