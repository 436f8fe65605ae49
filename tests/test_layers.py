"""The layers of docs/architecture.md. Late and annotation-only imports count as any other."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A row imports only from itself and the rows above it. "" is the package's own `__init__`.
ROWS = [
    "errors dtypes layouts cache files tables observers moved",
    "devices",
    "config",
    "tensors",
    "op",
    "kernel",
    "codegen",
    "dispatching",
    "graph",
    "runtime",
    "capturing tools quantization",
    "registry",
    "",
    "ops",
    "backends",
    "torch onnx paddle testing",
    "cli __main__",
]
ROW_OF = {name: at for at, row in enumerate(ROWS) for name in row.split() or [""]}

# What docs/backends.md offers to anybody's backend.
FOR_BACKENDS = re.compile(
    r"opreg(\.(cache|codegen|devices|devices\.dlpack|dtypes|files|layouts|op|quantization|tensors))?"
    r"|opreg\.(backends|ops|codegen)(\..*)?"
)


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    parts = parts if parts[0] == "opreg" else ("opreg", *parts)
    return ".".join(parts).removesuffix(".__init__")


FILES = {
    module_name(path): path
    for folder in ("opreg", "ops", "backends")
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                yield member if member in FILES else node.module


IMPORTS = {module: set(imports_of(module)) & FILES.keys() for module in FILES}


def row(module):
    return ROW_OF[f"{module}.".split(".")[1]]


def test_a_layer_imports_only_from_those_above_it():
    upward = [(a, b) for a, imported in IMPORTS.items() for b in imported if row(b) > row(a)]
    assert not upward


def test_no_files_import_each_other_in_a_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == FILES.keys()


def test_the_built_in_backends_import_only_what_the_manual_offers():
    ours = {module: each for module, each in IMPORTS.items() if module.startswith("opreg.backends")}
    assert not [(a, b) for a in ours for b in ours[a] if not FOR_BACKENDS.fullmatch(b)]


@pytest.mark.parametrize("backend", ["cpu", "onednn", "cuda", "xpu"])
def test_a_backend_imports_no_other(backend):
    own = f"opreg.backends.{backend}", "opreg.backends.host"
    imported = {b for a in IMPORTS if a.startswith(own) for b in IMPORTS[a]}
    assert all(b.startswith(own) for b in imported if b.startswith("opreg.backends."))
