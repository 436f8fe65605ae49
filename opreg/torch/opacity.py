"""Keeping dynamo out of opreg's own code, for models that call ops themselves.

It would trace the dispatcher and rewrite kernels' NumPy as torch. `torch.compiler.disable` returns
a wrapper, which could not take the place of what is bound already and would slow every call.
"""

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy

from opreg.capturing import Captured
from opreg.dispatching.dispatcher import Dispatcher
from opreg.registry import Registry
from opreg.tensors.core import Tensor, constant, tensor

_ENTRANCES = (
    Dispatcher.call,
    Dispatcher.dispatch,
    Registry.dispatch,
    Captured.__call__,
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
        set_code_exec_strategy(
            function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
        )
        vars(function)["_torchdynamo_disable"] = True
