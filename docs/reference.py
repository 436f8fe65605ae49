"""`python docs/reference.py` writes the API reference from the docstrings of the public names."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MODULES = [
    f"opreg{name}"
    for name in (
        "",
        ".graph",
        ".quantization",
        ".testing",
        ".torch",
        ".onnx",
        ".paddle",
        ".codegen",
    )
]
MADE = "Made from the docstrings by `make docs`."


def signature(function: Any) -> str:
    """Without annotations, which editors show better."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("self", "choice") and not hasattr(function, "op")
    ]
    if op := getattr(function, "op", None):
        parameters = [p.replace(annotation=p.empty) for p in op.signature.parameters.values()]
    return str(inspect.Signature(parameters))


def own_doc(member: Any) -> str:
    return inspect.cleandoc(member.__doc__ or "")


def entry(name: str, member: Any) -> str:
    if not own_doc(member):
        raise ValueError(f"the public name {name} has no docstring")
    if not inspect.isclass(member):
        return f"### `{name}{signature(member)}`\n\n{own_doc(member)}\n"
    methods = [
        f"- `{key}{signature(each) if inspect.isfunction(each) else ''}`: {' '.join(text.split())}\n"
        for key, each in vars(member).items()
        if inspect.isfunction(each) or isinstance(each, property)
        if not key.startswith("_") and (text := own_doc(each)) and member.__name__ != "Registry"
    ]
    return "\n".join(filter(None, (f"### `{name}`\n\n{own_doc(member)}\n", "".join(methods))))


def entries(module: str) -> Iterator[str]:
    imported = importlib.import_module(module)
    for name in sorted(imported.__all__, key=str.lower):
        if inspect.isclass(member := getattr(imported, name)) or inspect.isroutine(member):
            yield entry(name, member)


def pages() -> dict[str, str]:
    api = ["# API reference\n", f"{MADE} The ops have [a page of their own](api-ops.md).\n"]
    for module in MODULES:
        api += [f"## `{module}`\n", *entries(module)]
    keywords = "Each also takes `backend=`, `kernel=` and `out=`."
    ops = ["# Op reference\n", f"{MADE} {keywords}\n", *entries("opreg.ops")]
    return {"api.md": "\n".join(api), "api-ops.md": "\n".join(ops)}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
