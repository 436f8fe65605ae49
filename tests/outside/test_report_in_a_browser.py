"""The profile's page, in Chromium."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from small_models import classifier

import opreg

NAME = """'"></td></svg><script>document.title=1</script><img src=x onerror=alert(1)>{{ 7 * 7 }}"""


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page(offline=True)


def test_the_report(page, tmp_path):
    x = np.ones((2, 8, 6, 6), np.float32)
    path = classifier(tmp_path / "model.onnx", stem=NAME)
    baseline = opreg.profile(opreg.load(path, backend="cpu"), x)
    with opreg.options(rules=[{"op": "linear", "backend": "xpu"}], fallback="allow"):
        profile = opreg.profile(opreg.load(path), x)
    profile.save(report := tmp_path / "report.html", baseline)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.goto(report.as_uri())

    assert [url for url in requests if not url.startswith("data:")] == [report.as_uri()]
    assert (complaints, page.title(), page.locator("script").count()) == ([], "opreg profile", 0)
    widths = page.locator("img").evaluate_all("images => images.map(each => each.naturalWidth)")
    assert len(widths) == 2 and all(widths)

    stem = page.locator(".graph tr.kernel").first
    assert f"{NAME}, stem_relu" in stem.inner_text()
    assert stem.locator(".fused").inner_text() == "2 fused"
    assert (
        page.locator(".graph rect").count()
        == page.locator("tr.conversion, tr.transfer").count()
        > 0
    )

    colours = page.locator("tr.kernel .tag").evaluate_all(
        "tags => tags.map(tag => getComputedStyle(tag).backgroundColor)"
    )
    backends = [step.backend for step in profile.steps if step.kind == "kernel"]
    assert len({*zip(backends, colours, strict=True)}) == len({*colours}) == len({*backends}) > 1

    middles = "all => all.map(each => each.getBoundingClientRect()).map(at => at.y + at.height / 2)"
    dots, rows = (page.locator(each).evaluate_all(middles) for each in (".graph g g", ".graph tr"))
    assert dots == pytest.approx(rows, abs=1)

    page.get_by_role("link", name="By layer").click()
    heading = page.get_by_role("heading", name="By layer").bounding_box()
    assert 0 <= heading["y"] + 1 < page.viewport_size["height"]
