"""Safe YAML within stated limits, with the line of every key."""

import os
import re
from typing import Any

import yaml

from opreg.errors import ConfigError

MAX_BYTES = 1024**2
MAX_DEPTH = 16
MAX_ALIASES = 100
MAX_VALUES = 100_000  # with aliases expanded

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_HINTS = {"'\\t'": "; indent with spaces, not tabs", "scanning an alias": '; write "*" in quotes'}

Path = tuple[str | int, ...]


def read_yaml(path: str | os.PathLike[str]) -> tuple[Any, dict[Path, int]]:
    """The document in a file, and the line on which each of its keys and items stands."""
    name = os.fspath(path)
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{name}: the file is larger than the limit of {MAX_BYTES} bytes")
        loader = _Loader(data)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        loader.survey(root, ())
        return loader.construct_document(root), loader.lines
    except OSError as error:
        raise ConfigError(f"{name}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = "".join(advice for sign, advice in _HINTS.items() if sign in problem)
        raise ConfigError(f"{name}{line}: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{name}: expected UTF-8 text; at position {error.position}: {error.reason}"
        ) from None


class _Loader(yaml.SafeLoader):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.lines: dict[Path, int] = {}
        self._depth = self._aliases = self._values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._aliases += isinstance(event, yaml.AliasEvent)
        self._depth += 1
        _require(self._aliases <= MAX_ALIASES, f"more than {MAX_ALIASES} aliases", event)
        _require(self._depth <= MAX_DEPTH, f"nested deeper than {MAX_DEPTH} levels", event)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:  # such as the date 2026-13-01
            raise yaml.MarkedYAMLError(
                problem=f"cannot read this value: {error}", problem_mark=node.start_mark
            ) from None

    def survey(self, node: yaml.Node, path: Path) -> None:
        """Note each key's line. Aliases are followed, so the limits hold for their expansion."""
        self._values += 1
        _require(self._values <= MAX_VALUES, f"more than {MAX_VALUES} values", node)
        _require(len(path) < MAX_DEPTH, f"nested deeper than {MAX_DEPTH} levels", node)
        if isinstance(node, yaml.SequenceNode):
            for position, item in enumerate(node.value):
                self.lines[(*path, position)] = item.start_mark.line + 1
                self.survey(item, (*path, position))
        elif isinstance(node, yaml.MappingNode):
            for key, item in node.value:
                _require(isinstance(key, yaml.ScalarNode), "expected a plain key", key)
                child = (*path, key.value)
                first = self.lines.get(child)
                _require(not first, f"duplicate key {key.value!r}, first on line {first}", key)
                self.lines[child] = key.start_mark.line + 1
                self.survey(item, child)


def _number(loader: _Loader, node: Any) -> Any:
    """As YAML 1.2 reads it: in PyYAML's 1.1, 010 is eight, 1:30 is ninety and 1.5e3 is text."""
    text = node.value.replace("_", "")
    if ":" in text:
        return node.value
    if node.tag == _FLOAT:
        return loader.construct_yaml_float(node)
    return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


_Loader.add_implicit_resolver(_INT, re.compile(r"^[-+]?(\d+|0o[0-7]+)$"), None)
_Loader.add_implicit_resolver(_FLOAT, re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), None)
_Loader.add_constructor(_INT, _number)
_Loader.add_constructor(_FLOAT, _number)


def _require(condition: bool, problem: str, where: Any) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)
