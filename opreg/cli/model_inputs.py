"""From the words of a command line to a model and its inputs."""

from collections.abc import Callable, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np

from opreg.cli.arguments import load_member, parse_spec, random_tensor
from opreg.cli.options import session
from opreg.devices.core import Spec
from opreg.dtypes import is_inexact
from opreg.errors import InvalidArgumentError, unknown
from opreg.runtime.model import Model, Port

_DAMAGE = (ValueError, EOFError, RuntimeError, BadZipFile, TokenError, ZlibError)


def load_model(target: str, words: Sequence[str] | None) -> tuple[Callable[..., Any], list[Any]]:
    """A model's file or folder, or `FILE.py:NAME`."""
    if target.endswith(".py") or (":" in target and not Path(target).exists()):
        return load_member(target, "function"), list(map(_unnamed, words or ()))
    model = session.registry.load(target)
    return model, inputs_for(model, words)


def _unnamed(word: str) -> Any:
    return read_arrays(word)[""] if word.endswith(".npy") else random_tensor(parse_spec(word))


def inputs_for(model: Model, words: Sequence[str] | None) -> list[Any]:
    """Words without a name fill the inputs in order. Any input that is left gets random values."""
    ports, given = {port.name: port for port in model.inputs}, dict[str, Any]()

    def take(name: str | None, source: str | np.ndarray) -> None:
        name = name or next((each for each in ports if each not in given), None)
        if name is None:
            raise InvalidArgumentError(f"expected only the inputs {', '.join(ports)}")
        if name not in ports:
            raise InvalidArgumentError(unknown("input", name, ports))
        if name in given:
            raise InvalidArgumentError(f"the input {name} is given twice")
        given[name] = _parsed(ports[name], source) if isinstance(source, str) else source

    for word in words or ():
        if word.endswith(".npz"):
            for name, array in matched(read_arrays(word), model.inputs).items():
                take(name, array)
        elif "=" in word and not Path(word).exists():
            take(*word.split("=", 1))
        else:
            take(None, word)
    known = [(ports[name], np.shape(array)) for name, array in given.items()]
    return [
        given[x.name] if x.name in given else _random(x, _shape(x, known)) for x in model.inputs
    ]


def read_arrays(path: str | Path) -> dict[str, np.ndarray]:
    """That of a .npy file has the name ""."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except _DAMAGE as error:
        raise InvalidArgumentError(f"{path}: expected NumPy's arrays of numbers: {error}") from None
    if not arrays or ("" in arrays) != str(path).endswith(".npy"):
        raise InvalidArgumentError(f"{path}: expected one array in a .npy, or some in a .npz")
    return arrays


def matched(arrays: dict[str, np.ndarray], ports: Sequence[Port]) -> dict[str, np.ndarray]:
    """By name. If no name is a port's, by position."""
    names = [port.name for port in ports]
    by_name = {name: arrays[name] for name in names if name in arrays}
    if not by_name and len(arrays) != len(names):
        raise InvalidArgumentError(
            f"expected the arrays {', '.join(names)}, got {', '.join(arrays)}"
        )
    return by_name or dict(zip(names, arrays.values(), strict=True))


def _parsed(port: Port, word: str) -> Any:
    if word.endswith(".npy"):
        return read_arrays(word)[""]
    if port.shape == ():
        try:
            return np.array(float(word)).astype(port.dtype or np.float32)
        except ValueError:
            raise InvalidArgumentError(f"expected a number for {port}, got {word!r}") from None
    if not word[:1].isdigit() or not (spec := parse_spec(word)):
        raise InvalidArgumentError(f"expected a .npy, a .npz or sizes such as 1x3x8, got {word!r}")
    return random_tensor(spec) if ":" in word else _random(port, spec.shape)


def _random(port: Port, shape: tuple[int, ...]) -> Any:
    """Integers are all 1, which is valid as a token and as a mask."""
    spec = Spec(shape, port.dtype or np.dtype(np.float32))
    values = np.asarray(random_tensor(spec.in_layout(spec.layout)))
    return values if is_inexact(spec.dtype) else np.ones_like(values)


def _shape(port: Port, known: Sequence[tuple[Port, tuple[int, ...]]]) -> tuple[int, ...]:
    """Open sizes are those of an input that is declared alike. Failing that, a batch is 1."""
    named: dict[Any, int] = {}
    for other, shape in known:
        if other.shape == port.shape:
            return shape
        named |= {x: n for x, n in zip(other.shape or (), shape, strict=False) if type(x) is str}
    declared = (None, None) if port.shape is None else port.shape
    sizes = [size if type(size) is int else named.get(size) for size in declared]
    if None in sizes[1:]:
        example = "x".join(str(size or (32 if axis else 1)) for axis, size in enumerate(sizes))
        raise InvalidArgumentError(
            f"expected the input {port}; give a .npy, a .npz, or sizes as in {port.name}={example}"
        )
    return tuple(1 if size is None else size for size in sizes)
