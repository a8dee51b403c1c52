"""Published pages in a real browser. `make test-browser` runs these; they need Chromium."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from made_up_surveys import saved, survey
from slowbook.publish import site
from support import ROOT
from test_jupyterlab import lab  # noqa: F401
from test_machines import run_on
from test_pages import EDITS, QUEUE, full_run
from test_publish import REPORTS, shown

pytestmark = pytest.mark.browser

CUT_OFF = """[...document.querySelectorAll('table, th, td')].filter(each =>
    each.getBoundingClientRect().right > innerWidth || each.scrollWidth > each.clientWidth + 1
).map(each => each.innerText)"""


def test_no_table_is_cut_off_on_a_phone():
    from playwright.sync_api import sync_playwright

    long = "torch.nn.functional.scaled_dot_product_attention_" * 2
    frames = [
        pd.DataFrame({f"column_{n}": [1234.5678] for n in range(12)} | {"verdict": "slower"}),
        pd.DataFrame({long: [long], "ratio": 1.5}),
        pd.DataFrame({"a": [1], "b": 2}),
    ]
    outputs = [shown({"text/html": frame.to_html()}) for frame in frames]
    for number, device in enumerate(("Chip", "Card", "Another card")):
        run = full_run(device=device, outputs=outputs, details={"listing": {long: long}})
        point = {"width": number, "batch_size": 100, "precision": 0.5}
        grid = {"name": "grid", "number": number, "points": 3, "point": point}
        run.write("run.json", run.read("run.json") | {"grid": grid})
    run_on("111111")
    full_run(edits=EDITS, workloads_digest="aa")
    saved("runs", *(survey(number, ["cpu", "cuda"][number % 2]) for number in range(30)))
    assert not site.rebuild([Path("runs"), ROOT / "tests/fixtures/format-1"], Path(), REPORTS)[1]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 844})
        for path in REPORTS.glob("*.html"):
            page.goto(path.absolute().as_uri())
            assert page.evaluate(CUT_OFF) == [], path
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
        page.goto((REPORTS / "index.html").absolute().as_uri())
        assert page.locator(".machines td a").count() == 1
        assert page.locator(".in-viewer >> visible=true").count() == 0
        page.locator(f"#{QUEUE}").get_by_role("link", name="Read the report").first.click()
        page.get_by_role("heading", name="The claim").wait_for()


def test_a_report_opens_from_the_index_in_jupyterlab(lab):  # noqa: F811
    earlier = site.publish(full_run(), REPORTS)
    site.publish(full_run(why="The latest cause."), REPORTS)
    refused = []
    lab.page.on("response", lambda reply: reply.status == 403 and refused.append(reply.url))
    lab.page.goto(lab.address.format("reports/index.html"))
    index = lab.page.frame_locator(".jp-HTMLViewer iframe >> visible=true")
    index.locator("summary").get_by_text("Read the report").click(timeout=120_000)
    report = index.frame_locator("iframe")
    report.get_by_text("The latest cause.").wait_for()
    assert report.get_by_role("link").count() == 0

    index.get_by_text("Back to the index").click()
    index.get_by_text("Other runs: 1").click()
    index.get_by_text(earlier.name).wait_for()
    assert index.get_by_role("link").count() == 0

    lab.page.goto(lab.address.format(earlier))
    page = lab.page.frame_locator(".jp-HTMLViewer iframe >> visible=true")
    page.get_by_text("Threads wait.").wait_for(timeout=120_000)
    assert page.get_by_role("link").count() == 0 and not refused
