"""Every private name of torch's that opreg relies on."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import torch
from torch.fx import Node

from opreg.errors import BackendUnavailableError


def private(name: str) -> Any:
    """The object called `module:attribute`."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise unsupported(f"has no {name}") from error


def unsupported(which: str) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"[opreg.torch] expected torch 2.11 to 2.14, got {torch.__version__}, which {which}"
    )


FakeTensor = private("torch._subclasses:FakeTensor")
tree_leaves = private("torch.utils._pytree:tree_leaves")
contiguous_strides = private("torch._prims_common:make_contiguous_strides_for")
channels_last_strides = private("torch._prims_common:make_channels_last_strides_for")
is_allowed_in_graph = private("torch._dynamo.trace_rules:is_callable_allowed")
version_of = private("torch:Tensor._version").__get__
DispatchMode = private("torch.utils._python_dispatch:TorchDispatchMode")
decompositions = private("torch._decomp:decomposition_table")
python_dispatcher = private("torch._dispatch.python:enable_python_dispatcher")
is_copy_on_write = private("torch._C:_is_cow_tensor")
lazy_clone = private("torch:_lazy_clone")
enter_autocast = private("torch.amp.autocast_mode:_enter_autocast")
exit_autocast = private("torch.amp.autocast_mode:_exit_autocast")
wrap_with_autocast = private("torch._higher_order_ops.wrap:wrap_with_autocast")
wrap_with_set_grad_enabled = private("torch._higher_order_ops.wrap:wrap_with_set_grad_enabled")
# Unlike `data_ptr`, these do not count as a write.
address_of = getattr(torch.Tensor, "const_data_ptr", None) or private("torch._C:_data_address")

_use_count = private("torch._C:_storage_Use_Count")
_compile_id = private("torch._guards:CompileContext.current_compile_id")
_convert_frame = private("torch._dynamo.convert_frame")
_exceeds_limit = private("torch._dynamo.convert_frame:exceeds_recompile_limit")
_set_strategy = private("torch._C._dynamo.eval_frame:set_code_exec_strategy")
_SKIP = private("torch._dynamo.types:FrameAction.SKIP")
_SKIP_ALL = private("torch._dynamo.types:FrameExecStrategy")(_SKIP, _SKIP)
private("torch.autograd.forward_ad:_current_level")


def is_in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_module_state(node: Node) -> bool:
    """Whether an input of a graph is a parameter or a buffer."""
    is_static = "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
    is_parameter = isinstance(node.meta.get("example_value"), torch.nn.Parameter)
    return is_static and (is_parameter or "_buffers_" in node.name)


def is_held_state(node: Node) -> bool:
    """Whether an attribute that a graph reads is a parameter or a buffer."""
    return "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())


def holders(storage: torch.UntypedStorage) -> int:
    """The tensors that share it, and its Python object."""
    return _use_count(storage._cdata)


def object_address(owner: Any) -> int:
    """That of the C++ object behind a tensor or a storage."""
    return owner._cdata


def is_float_in_tensor(node: Node) -> bool:
    return getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)


def overload_packet(target: Any) -> Any:
    """A `torch.library` op has three faces: its definition, its overloads and their packet."""
    overload = getattr(target, "_opoverload", target)
    return getattr(overload, "overloadpacket", overload)


def is_question(op: Any) -> bool:
    """Whether an ATen op only tells a size, a device or the like."""
    schema = op._schema
    return not schema.is_mutable and not any("Tensor" in str(x.type) for x in schema.returns)


def skip_in_dynamo(function: Callable[..., Any]) -> None:
    _set_strategy(function.__code__, _SKIP_ALL)
    vars(function)["_torchdynamo_disable"] = True


def current_frame() -> int | None:
    """Dynamo's number for the function that it is compiling."""
    return getattr(_compile_id(), "frame_id", None)


def on_recompile_limit(callback: Callable[[], None]) -> None:
    """Call back before dynamo gives a function up to eager torch. It has no hook for that."""

    def exceeds_limit(*args: Any, **kwargs: Any) -> Any:
        verdict = _exceeds_limit(*args, **kwargs)
        if verdict[0]:
            callback()
        return verdict

    _convert_frame.exceeds_recompile_limit = exceeds_limit


def raw_stream(index: int) -> int:
    """The current stream of a GPU. Only CUDA builds have this name."""
    return torch._C._cuda_getCurrentRawStream(index)
