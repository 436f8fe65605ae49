"""The manual's code runs, its links lead somewhere, and its generated pages are current."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from processes import run

import opreg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pages_with("python")
def test_python_runs(page, tmp_path):
    if page.name == "cuda.md" and "cuda" not in {each.backend for each in opreg.kernels("relu")}:
        pytest.skip("needs a GPU")
    (script := tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    run(sys.executable, str(script), cwd=tmp_path)


@pages_with("yaml")
def test_yaml_loads(page, configure, registry):
    for text in blocks(page, "yaml"):
        configure(text)
        assert registry.dispatcher.config.layers[-1].values


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_generated_pages_are_current():
    if "onednn" not in {kernel.backend for kernel in opreg.kernels("relu")}:
        pytest.skip("the matrix needs every backend")
    for name, text in runpy.run_path(str(ROOT / "docs/reference.py"))["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, "run `make docs`"
