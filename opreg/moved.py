"""The earlier names of modules, by which stored pickles know their classes."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "opreg.backend": "opreg.kernel.backend",
    "opreg.comparing": "opreg.tools.comparing",
    "opreg.conversions": "opreg.tensors.conversions",
    "opreg.selection": "opreg.dispatching.selection",
    "opreg.spec": "opreg.devices.core",
    "opreg.tracing": "opreg.tools.tracing",
}


class Finder:
    """For `sys.meta_path`: importing an earlier name gives today's module."""

    def find_spec(self: Any, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _MOVED else None

    def create_module(self, spec: ModuleSpec) -> None:
        """The default, which `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_MOVED[module.__name__])
