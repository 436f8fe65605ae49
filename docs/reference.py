"""`python docs/reference.py` writes the pages that are made from the code."""

import importlib
import inspect
import os
import subprocess
import sys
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
SUPPORT = """# Support matrix

The dtypes of each op's kernels, as `opreg list` prints them. An op without a kernel may still run
by its decomposition, and a kernel may decline a call: `opreg explain` says why.

"""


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


def bullet(name: str, text: str) -> str:
    return f"- `{name}`: {' '.join(text.split())}\n"


def entry(name: str, member: Any) -> str:
    if not own_doc(member):
        raise ValueError(f"the public name {name} has no docstring")
    if not inspect.isclass(member):
        return f"### `{name}{signature(member)}`\n\n{own_doc(member)}\n"
    methods = [
        bullet(key + (signature(each) if inspect.isfunction(each) else ""), text)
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


def matrix() -> str:
    """In a process of its own, where the simulator makes `cuda` available."""
    command, variables = [sys.executable, "-m", "opreg", "list"], {"NUMBA_ENABLE_CUDASIM": "1"}
    return SUPPORT + subprocess.check_output(command, env=os.environ | variables, text=True)


def pages() -> dict[str, str]:
    api = ["# API reference\n", f"{MADE} The ops have [a page of their own](api-ops.md).\n"]
    for module in MODULES:
        api += [f"## `{module}`\n", *entries(module)]
    keywords = "Each also takes `backend=`, `kernel=` and `out=`."
    ops = ["# Op reference\n", f"{MADE} {keywords}\n", *entries("opreg.ops")]
    return {"api.md": "\n".join(api), "api-ops.md": "\n".join(ops), "support.md": matrix()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
