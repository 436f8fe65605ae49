"""What a pattern looks for, as the tree of calls that its function makes."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from opreg.dispatching.catalog import Catalog
from opreg.errors import OpregError, RegistrationError
from opreg.op.definition import Attrs, Op
from opreg.op.pattern import Pattern

REST = "..."  # the key under which `**attrs` reaches a call


@dataclass(eq=False)
class Hole:
    """A parameter of the function. One after the `*` is an attribute, or as an input a number."""

    name: str
    is_tensor: bool
    is_optional: bool


@dataclass(eq=False)
class Template:
    op: Op
    inputs: tuple[Any, ...]  # flattened
    attrs: Attrs  # those that the call names
    takes_rest: bool


@dataclass(eq=False)
class Output:
    template: Template
    index: int

    __iter__ = None  # it cannot tell how many there are

    def __getitem__(self, index: int) -> Output:
        """Another result of an op that gives any number of them."""
        return Output(self.template, index)


def traced(pattern: Pattern, catalog: Catalog) -> Output:
    def call(name: Any, /, *args: Any, **kwargs: Any) -> Any:
        op = catalog.op(name.op.key if hasattr(name, "op") else name, caller=pattern.origin)
        takes_rest = kwargs.pop(REST, False)
        named = op.signature.bind_partial(*args, **kwargs).arguments
        defaults = {name: op.signature.parameters[name].default for name in op.inputs}
        inputs = op.flatten([named.pop(name, default) for name, default in defaults.items()])
        if inspect.Parameter.empty in inputs:
            raise TypeError(f"{op.name} takes the inputs {', '.join(op.inputs)}")
        template = Template(op, inputs, dict(named), takes_rest)
        outputs = tuple(Output(template, at) for at in range(len(op.outputs)))
        return outputs[0] if len(outputs) == 1 else outputs

    holes: dict[str, Any] = {}
    for name, parameter in list(inspect.signature(pattern.find).parameters.items())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            holes[REST] = True
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            is_tensor = parameter.kind is not parameter.KEYWORD_ONLY
            holes[name] = Hole(name, is_tensor, parameter.default is None)
    try:
        root = pattern.find(call, **holes)
    except (OpregError, TypeError, AttributeError) as error:
        raise RegistrationError(
            f"[{pattern.name}] expected a function that only passes its arguments to "
            f"`call(op, ...)`, as what to find: {error}"
        ) from error
    if type(root) is not Output:
        raise RegistrationError(f"[{pattern.name}] expected what to find to return one result")
    return root


def check(pattern: Pattern, catalog: Catalog) -> None:
    """Refuse a pattern where it is written, and not where a model first meets it."""
    traced(pattern, catalog)
    parameters = list(inspect.signature(pattern.find).parameters.values())[1:]
    named = {p.name: None for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for function, leading in ((pattern.replace, [None]), (pattern.supports, [])):
        try:
            if function:
                inspect.signature(function).bind(*leading, **named)
        except TypeError as error:
            raise RegistrationError(
                f"[{pattern.name}] expected {getattr(function, '__name__', function)} to take "
                f"{', '.join(named)}, as what to find does: {error}"
            ) from None
