import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from slowbook.explain.comparison import Comparison, Question
from slowbook.explain.results import Shown
from slowbook.publish import site
from slowbook.store import Run
from support import made_up_experiment

SCRIPT = "<script>alert(1)</script>"
REPORTS = Path("reports")


def stored_run(name="example", device="Chip", outputs=(), **fields):
    run = Run.create(Path("runs"), name, {})
    comparison = Comparison(made_up_experiment([1] * 7, [1.5] * 7), Question("c", "reported"))
    finished = {"status": "finished", "error": None, "outcome": "reproduced"}
    finished |= {"device": {"type": "cuda", "name": device}, "comparisons": comparison._rows()}
    run.amend_finding(**finished | fields)
    nbformat.write(
        new_notebook(cells=[new_code_cell("x", outputs=list(outputs))]), run.notebook_path
    )
    return run


def shown(data):
    return new_output("display_data", data)


def test_users_text_stays_text_and_nothing_loads():
    outputs = [
        new_output("stream", text=SCRIPT),
        shown({"text/html": SCRIPT + '<img src="https://example.org/x.png">'}),
        shown({"text/html": Shown(SCRIPT)._repr_html_()}),
        shown(
            {"text/markdown": SCRIPT, "application/javascript": "alert(1)", "text/plain": SCRIPT}
        ),
    ]
    run = stored_run(SCRIPT, SCRIPT, outputs, headline=SCRIPT, error=SCRIPT)
    for page in (site.publish(run, REPORTS), REPORTS / "index.html"):
        text = page.read_text()
        assert "<script" not in text and "&lt;script" in text
        assert not re.search(r'<[^<>]*\bsrc="(?!data:)', text)


def test_private_words_are_left_out(monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: "zelda")
    monkeypatch.setattr("socket.gethostname", lambda: "node17.lab.example")
    monkeypatch.setenv("HOME", "/home/staff/zed")
    secret = "zelda on node17 in \x1b[32m/home/staff/zed/work"
    outputs = [
        new_output("stream", text=secret),
        new_output("error", ename="E", evalue=secret, traceback=[secret]),
        shown({"text/html": f"<p>{secret}</p>"}),
    ]
    text = site.publish(stored_run(outputs=outputs, error=secret), REPORTS).read_text()
    assert "~/work" in text and not re.search("zelda|node17|staff", text)


def test_the_index_has_a_column_a_device_and_leads_with_a_full_run():
    full, quick, other = stored_run(), stored_run(quick=True), stored_run(device="Card")
    for run in (full, quick, other):
        site.publish(run, REPORTS)
    index = (REPORTS / "index.html").read_text()
    assert "<th>Card</th><th>Chip</th>" in index
    assert f'{full.name}.html">Read the report' in index and f"{quick.name}.html" in index


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "Cannot read"), ('{"format": 99}', "Upgrade"), ('{"format": 1}', "damaged")],
)
def test_a_bad_run_is_named_and_skipped(content, message):
    good, bad = stored_run(), stored_run()
    (bad.folder / "finding.json").write_text(content)
    pages, (problem,) = site.rebuild([], Path("runs"), REPORTS)
    assert [page.stem for page in pages] == [good.name]
    assert message in problem and bad.name in problem
