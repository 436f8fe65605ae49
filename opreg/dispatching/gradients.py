"""How an op's `gradient` is called.

It is the name of an op, or a function `gradient(call, ...)` that runs ops by `call(name, ...)`.
Either gets its arguments by name, from the forward call's inputs, attributes and outputs, and
`<output>_grad`, or `output_grads` for the list of them all. Its results belong to the inputs in
order, unless an op names them `<input>_grad`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opreg.errors import RegistrationError
from opreg.tensors.core import outputs_of

if TYPE_CHECKING:
    from opreg.dispatching.dispatcher import Dispatcher
    from opreg.op.definition import Op


def needed_names(dispatcher: Dispatcher, op: Op) -> list[str]:
    """What the gradient asks for. A function's `**attrs` asks for every attribute."""
    if op.gradient is None:
        return []
    if isinstance(op.gradient, str):
        return list(dispatcher.op(op.gradient, op).signature.parameters)
    _, *parameters = inspect.signature(op.gradient).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    return named if len(named) == len(parameters) else [*named, *op.attrs]


def input_gradients(
    dispatcher: Dispatcher,
    op: Op,
    arguments: Mapping[str, Any],
    outputs: Sequence[Any],
    output_grads: Sequence[Any],
    call: Callable[..., Any],
) -> dict[str, Any]:
    """By name, for the inputs that have one. `arguments` holds every input and attribute."""
    if op.gradient is None:
        return {}
    known = {"output_grads": list(output_grads), **arguments}
    for at, (output, grad) in enumerate(zip(outputs, output_grads, strict=True)):
        known |= {op.output_name(at): output, f"{op.output_name(at)}_grad": grad}
    given = {name: known[name] for name in needed_names(dispatcher, op) if name in known}
    receivers = op.inputs
    if isinstance(op.gradient, str):
        gradient = dispatcher.op(op.gradient, op)
        if missing := set(gradient.inputs) - gradient.optional - known.keys():
            raise RegistrationError(
                f"[{op.name}] expected the inputs of {gradient.name} to be among {list(known)}, "
                f"got {sorted(missing)}"
            )
        result = call(dispatcher.catalog.name_of(gradient), **given)
        named = [name.removesuffix("_grad") for name in gradient.outputs]
        receivers = named if set(named) <= set(op.inputs) else receivers
    else:

        def call_as_meant(name: Any, /, *inputs: Any, **attrs: Any) -> Any:
            return call(dispatcher.catalog.name_of(dispatcher.op(name, op)), *inputs, **attrs)

        result = op.gradient(call_as_meant, **given)
    results = outputs_of(result)
    return {name: grad for name, grad in zip(receivers, results, strict=False) if grad is not None}
