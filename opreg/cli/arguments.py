"""From the words of a command line to modules, functions and the arguments of a call."""

import importlib
import re
import sys
from ast import literal_eval
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from opreg.devices.core import Spec, outline
from opreg.dtypes import ALL, as_dtype, is_inexact
from opreg.errors import InvalidArgumentError, InvalidTypeError, OpregError, raised, unknown
from opreg.layouts import as_layout
from opreg.op.definition import Op
from opreg.registry import Registry
from opreg.tensors.core import Tensor, constant, tensor

_SHAPE = re.compile(r"\d+([x,]\d+)*")
_WORDS = {"true": True, "false": False, "none": None}
_MAX_BYTES = 2**33


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Report an exception in the user's own code by its line, without a traceback."""
    try:
        yield
    except OpregError:
        raise
    except Exception as error:
        raise OpregError(f"{what} {raised(error)}") from None


def load_module(name: str) -> ModuleType:
    """Import a module by its name, or a Python file by its path."""
    if name.endswith(".py"):
        return _load_file(Path(name).resolve(strict=True))
    if Path(f"{name}.py").is_file():
        return load_module(f"{name}.py")
    with users_code(f"importing {name}"):
        return importlib.import_module(name)


@cache
def _load_file(path: Path) -> ModuleType:
    """Under its own name, unless that is taken, and able to import its neighbours."""
    name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else str(path)
    loader = SourceFileLoader(name, str(path))
    sys.path.append(str(path.parent))
    sys.modules[name] = module = module_from_spec(ModuleSpec(name, loader, origin=str(path)))
    module.__file__ = str(path)
    with users_code(f"importing {path.name}"):
        loader.exec_module(module)
    return module


def load_member(target: str, kind: Literal["function", "registry"]) -> Any:
    source, _, name = target.rpartition(":")
    if not source:
        expected = f"FILE.py:{kind.upper()} or MODULE:{kind.upper()}"
        raise InvalidArgumentError(f"expected {expected}, got {target!r}")
    members = {
        key: value
        for key, value in vars(load_module(source)).items()
        if (callable(value) if kind == "function" else isinstance(value, Registry))
    }
    if name not in members:
        raise InvalidArgumentError(unknown(f"{kind} in {source}", name, members))
    return members[name]


def parse_spec(word: str) -> Spec | None:
    """`1x3x224x224`, then any of `:float16`, `:nChw16c` and `:const`; or `none`."""
    if word.lower() == "none":
        return None
    sizes, *qualifiers = word.split(":")
    if not _SHAPE.fullmatch(sizes):
        raise InvalidArgumentError(
            f"expected an input such as 1x3x224x224:float16:const, or NAME=VALUE, got {word!r}"
        )
    spec = Spec(tuple(map(int, re.split("[x,]", sizes))), np.dtype(np.float32))
    for qualifier in map(str.lower, qualifiers):
        if qualifier == "const":
            spec = spec._replace(constant=True)
        elif qualifier in ALL or re.match("b?f|u?int", qualifier):
            spec = spec._replace(dtype=as_dtype(qualifier))
        elif (layout := as_layout(qualifier)).fits(spec.ndim):
            spec = spec._replace(layout=layout)
        else:
            raise InvalidArgumentError(f"a tensor of shape {spec.shape} cannot be {layout}")
    return spec.in_layout(spec.layout)


def with_size(word: str, size: int) -> str:
    """`1xNxN:NHWC` or `shape=N,-1`, with `size` for each N that stands alone."""
    return re.sub(r"(?<![^x,=])N(?![^x,:])", str(size), word)


def random_tensor(spec: Spec | None) -> Tensor | None:
    """Positive floats or zero integers, which are valid as variances and as indices."""
    if spec is None:
        return None
    if spec.nbytes > _MAX_BYTES:
        raise InvalidArgumentError(f"expected an input of at most 8 GiB, got {outline(spec)}")
    values = np.random.default_rng(0).random(spec.shape, np.float32) * is_inexact(spec.dtype)
    return (constant if spec.constant else tensor)(values, layout=spec.layout, dtype=spec.dtype)


def parse_call(
    op: Op, words: Sequence[str], make: Callable[[Spec | None], Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    inputs = [make(parse_spec(word)) for word in words if "=" not in word]
    pairs = (word.partition("=") for word in words if "=" in word)
    attrs = {name: _parse_value(text) for name, _, text in pairs}
    if op.list_input is None and len(inputs) > len(op.inputs):
        raise InvalidTypeError(
            f"[{op.name}] expected the inputs {', '.join(op.inputs)} alone, then NAME=VALUE"
        )
    op.check_arguments(op.regroup(inputs), attrs)
    return op.regroup(inputs), attrs


def _parse_value(text: str) -> Any:
    try:
        return literal_eval(text)
    except (ValueError, SyntaxError):
        return _WORDS.get(text.lower(), text)
