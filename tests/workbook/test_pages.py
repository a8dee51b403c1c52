import html
import json
import re
import runpy

import nbformat
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from slowbook import stock
from slowbook.explain import figures
from slowbook.publish import site, viewer
from support import ROOT
from test_publish import REPORTS, SCRIPT, shown, stored_run

QUEUE = "queue_starvation"
FIX = {"change": "whole batches", "baseline": "a", "about": "", "predicted_time_ratio": None}
FIX |= {"time_ratio": 0.625, "low": 0.5, "high": 0.8}
EDITS = [{"workload": "feeds", "diff": f"@@ -1 +1 @@\n-width = 128\n+width = {SCRIPT}\n"}]


def row(role, ratio=1.5, low=1.4, high=1.6, verdict="slower"):
    sides = {"baseline": "a", "candidate": "b", "baseline_seconds": 1.0, "candidate_seconds": ratio}
    how = {"role": role, "about": "", "method": "turns", "pairs": 7, "unit": "step"}
    found = {"time_ratio": ratio, "low": low, "high": high, "verdict": verdict, "negligible": False}
    return sides | how | found


def full_run(name=QUEUE, **fields):
    rows = [row("reported"), row("analogue", 3, 2, 4), row("fix", 0.625, 0.5, 0.8, "faster")]
    told = {"headline": "It is slower.", "why": "Threads wait.", "advice": "Fetch batches."}
    found = {"reported": stock.notebooks()[QUEUE].reported, "comparisons": rows, "fixes": [FIX]}
    return stored_run(name, **told | found | fields)


def parsed(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def page_of(run):
    return parsed(site.publish(run, REPORTS))


def index_of(*runs):
    for run in runs:
        site.publish(run, REPORTS)
    return {each["id"]: each for each in parsed(REPORTS / "index.html").select("tr[id]")}


def test_the_record_of_the_bundled_notebooks_is_up_to_date():
    fresh = runpy.run_path(str(ROOT / "scripts/write_stock.py"))["record"]()
    up_to_date = stock.RECORD.read_text() == fresh
    assert up_to_date, "A notebook changed. Run .venv/bin/python scripts/write_stock.py."


def test_only_bundled_notebooks_have_stock_workloads():
    assert stock.workloads("queue_starvation") and stock.workloads("mine") == {}


def test_the_first_screen_is_in_order_and_folds_caveats():
    caveats = [{"code": "c", "text": f"Caveat {n}."} for n in range(4)]
    page = page_of(full_run(caveats=caveats, not_run=[{"what": "a sweep", "why": "No time."}]))
    headings = [each.text for each in page.select(".summary h2")]
    assert headings == ["The claim", "What was measured", "Why", "What to do", "Caveats"]
    assert "3.00× the time" in page.select_one(".summary").text
    folded = [each.text for each in page.select(".summary details li")]
    assert folded == ["Caveat 3.", "Not run: a sweep. No time."]


@pytest.mark.parametrize("roles", [("reported", "fix"), ("fix",)])
def test_a_fix_is_a_speed_up_on_every_page(roles):
    rows = {"reported": row("reported"), "fix": row("fix", 0.625, 0.5, 0.8, "faster")}
    for number in range(2):
        run = full_run(comparisons=[rows[role] for role in roles])
        grid = {"name": "grid", "number": number, "points": 2, "point": {"width": number}}
        run.write("run.json", run.read("run.json") | {"grid": grid})
        site.publish(run, REPORTS)
    for path in REPORTS.iterdir():
        assert not re.search(r"0\.6[23]×", path.read_text())
        assert "1.60× faster" in path.read_text() or (path.stem == "grid" and "reported" in roles)


def test_answers_stand_in_for_a_missing_notebook():
    answers = [{"question": "Is it the GIL?", "answer": "It is."}]
    run = full_run(answers=answers, outputs=[shown({"text/plain": "1"})])
    assert "Is it the GIL?" not in page_of(run).text
    run.notebook_path.unlink()
    assert page_of(run).select_one("dd").text == "It is."


def test_an_edited_run_shows_its_edit_and_has_its_own_row_and_history():
    shipped = full_run()
    edited = [full_run(edits=EDITS, workloads_digest=digest) for digest in ("aa", "aa", "bb")]
    page = page_of(edited[0])
    assert page.select_one("h1 .edited") and SCRIPT in page.select_one(".diff .added").text
    rows = index_of(shipped, *edited)
    assert [a["href"] for a in rows[QUEUE].select("td a")] == [f"{shipped.name}.html"]
    points = [len(rows[QUEUE + end].select("circle")) for end in ("", "-edited-aa", "-edited-bb")]
    assert points == [0, 2, 0]


def test_a_users_own_notebook_keeps_its_row_but_not_its_history_when_it_changes():
    rows = index_of(*(stored_run("mine", workloads_digest=digest) for digest in "abb"))
    assert len(rows["mine"].select("circle")) == 2


def test_the_index_leads_with_the_workbook_whether_or_not_it_was_run():
    rows = index_of(stored_run("a_first"))
    assert list(rows) == [*list(stock.notebooks())[:6], "a_first"]
    reported = stock.notebooks()[QUEUE].reported
    assert f"slowbook run {QUEUE}" in rows[QUEUE].text and reported["claim"][1:] in rows[QUEUE].text
    assert rows[QUEUE].a["href"] == reported["url"]


def test_original_results_come_from_the_latest_full_unedited_run():
    def originals(ratio, **fields):
        found = {"framework": "TensorFlow 0.12.1", "outcome": "reproduced"}
        found |= {"time_ratio": ratio, "low": 2, "high": 9}
        return stored_run("original_frameworks", details={"originals": {QUEUE: found}}, **fields)

    table = {"variable-size convolution": {"original framework": "1.58× (1.5 to 1.7): reproduced"}}
    rows = index_of(stored_run("original_frameworks", details={"table": table}))
    assert "1.58× (1.5 to 1.7)" in rows["variable_size_convolution"].text
    rows = index_of(
        originals(3),
        originals(4),
        originals(5, quick=True),
        originals(6, status="failed"),
        originals(7, edits=EDITS, workloads_digest="aa"),
    )
    assert "4.00× the time" in rows[QUEUE].text and "TensorFlow 0.12.1" in rows[QUEUE].text


def test_a_page_from_before_the_newer_fields_is_still_indexed():
    def without_them(match):
        summary = json.loads(html.unescape(match[2]))
        for name in ("edited", "workloads_digest", "originals"):
            del summary[name]
        return match[1] + html.escape(json.dumps(summary))

    old = [full_run(), stored_run("original_frameworks")]
    for page in (site.publish(run, REPORTS) for run in old):
        page.write_text(re.sub(r'(slowbook-run" content=")([^"]*)', without_them, page.read_text()))
    rows = index_of(stored_run())
    assert old[0].name in str(rows[QUEUE]) and old[1].name in str(rows["original_frameworks"])


def test_wide_tables_are_labelled_across_spans_and_narrow_ones_are_left():
    index = pd.MultiIndex.from_product([["conv"], [1, 2]], names=["model", "size"])
    columns = pd.MultiIndex.from_product([["time"], ["low", "high"]])
    frames = pd.DataFrame([[3, 4], [5, 6]], index, columns), pd.DataFrame({"a": [1]})
    page = page_of(stored_run(outputs=[shown({"text/html": each.to_html()}) for each in frames]))
    (table,) = page.select(".notebook .cards")
    last = {cell["data-heading"]: cell.text for cell in table.select("tbody tr")[1](["th", "td"])}
    assert last == {"model": "conv", "size": "2", "time, low": "5", "time, high": "6"}


def test_the_index_embeds_only_what_it_has_room_for(monkeypatch):
    first, second = full_run(), full_run("missing_prefetch")
    monkeypatch.setattr(viewer, "EMBEDDED_BYTES", 1.5 * len(site.pages.report(first)))
    rows = index_of(first, second)
    assert "It is slower." in rows[QUEUE].iframe["srcdoc"] and not rows["missing_prefetch"].iframe
    assert f"({second.name}.html)" in rows["missing_prefetch"].text


def test_the_index_says_when_no_gpu_has_been_measured():
    index_of(full_run(device="Chip", quick=True))
    assert "version slowdown: reported on a GPU" in parsed(REPORTS / "index.html").header.text
    rows = index_of(full_run("version_slowdown", device="Card"))
    assert "reported on a GPU" not in parsed(REPORTS / "index.html").text
    assert all(cell.text.strip() for row in rows.values() for cell in row("td"))


def test_advice_has_its_code_and_the_contents_lead_to_every_section():
    page = page_of(full_run(advice_code=f"x = '{SCRIPT}'"))
    assert page.select_one(".summary pre").text == f"x = '{SCRIPT}'"
    targets = [page.select_one(link["href"]) for link in page.select("nav.contents a")]
    assert targets == page.select("main h2") != []


def test_a_fix_is_drawn_on_the_side_and_in_the_colour_of_what_it_did():
    rows = [row("fix", 0.625, 0.5, 0.8, "faster"), row("fix", 1.5, 1.4, 1.6, "slower")]
    drawn = figures._forest(None, rows, str).axes[0].lines
    points = [(each.get_xdata()[0], each.get_color()) for each in drawn if each.get_marker() == "o"]
    assert points == list(
        zip([0.625, 1.5], map(figures.VERDICT_COLOURS.get, ["faster", "slower"]), strict=True)
    )


def test_the_figure_comes_first_with_the_mechanism_and_any_prediction_that_failed():
    mechanism = {"claim": "it runs dry", "outcome": "not reproduced", "seen": "It was full."}
    predictions = [{"prediction": name, "holds": name == "A", "seen": ""} for name in "AB"]
    run = full_run(details={"mechanism": mechanism, "predictions": predictions})
    run.figure_path.write_bytes(b"png")
    page = page_of(run)
    badges = [each.text for each in page.select("h1 .badge")]
    assert badges == ["symptom reproduced", "mechanism not reproduced"]
    (failed,) = page.select(".summary > figure:first-child .notice")
    assert "We predicted that B." in failed.text
    assert "It was full." in index_of(run)[QUEUE].text


def test_a_failed_regression_check_looks_failed_on_its_page_and_in_the_index():
    run = stored_run("compare", outcome=None, details={"gate": "tripped"})
    for place in (page_of(run), index_of(run)["compare"]):
        assert place.select_one(".badge.failed").text == "regression check failed"


@pytest.mark.parametrize("target", [None, "train.py"])
def test_a_page_describes_only_what_ran(target):
    run = stored_run(parameters={"target": target})
    cells = [
        new_markdown_cell("## The example", metadata={"tags": ["unless-target"]}),
        new_markdown_cell("## Measured"),
        new_code_cell("result", outputs=[shown({"text/plain": "2"})]),
        new_markdown_cell("## Skipped"),
        new_code_cell("None"),
    ]
    nbformat.write(new_notebook(cells=cells), run.notebook_path)
    headings = [each.text for each in page_of(run).select(".notebook h2")]
    assert headings == (["Measured"] if target else ["The example", "Measured"])


def test_the_index_holds_only_the_first_screen_of_a_report():
    run = full_run(outputs=[shown({"text/plain": "far down the page"})])
    copy = index_of(run)[QUEUE].select_one("iframe")["srcdoc"]
    assert "It is slower." in copy and "far down the page" not in copy
