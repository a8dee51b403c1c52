import html
import os
import re
import socket
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

from slowbook import analyse, load_runs
from slowbook.explain import wording
from slowbook.explain.comparison import Comparison, Question
from slowbook.explain.results import TextResult
from slowbook.publish import site
from slowbook.store import Run, find_runs
from support import ROOT, findings, made_up_experiment, slowbook, write_notebook

SCRIPT = "<script>alert(1)</script>"
REPORTS = Path("reports")


def stored_run(name="example", device="Chip", outputs=(), **fields):
    run = Run.create(Path("runs"), name, {})
    comparison = Comparison(made_up_experiment([1] * 7, [1.5] * 7), Question("c", "reported"))
    finished = {"status": "finished", "error": None, "outcome": "reproduced"}
    finished |= {"device": {"type": "cuda", "name": device}, "comparisons": comparison.rows()}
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
        shown({"text/html": TextResult(SCRIPT)._repr_html_()}),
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


def test_the_index_has_each_device_and_leads_with_a_full_run():
    full, quick, other = stored_run(), stored_run(quick=True), stored_run(device="Card")
    for run in (full, quick, other):
        site.publish(run, REPORTS)
    index = (REPORTS / "index.html").read_text()
    assert "On Card</p>" in index and "On Chip</p>" in index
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


def test_only_new_and_changed_runs_are_rendered(monkeypatch):
    kept, changed = stored_run(), stored_run()
    site.rebuild([], Path("runs"), REPORTS)
    changed.amend_finding(headline="another")
    new, rendered, render = stored_run(), [], site.pages.report
    monkeypatch.setattr(site.pages, "report", lambda run: rendered.append(run.name) or render(run))
    site.rebuild([], Path("runs"), REPORTS)
    assert set(rendered) == {changed.name, new.name}
    index = (REPORTS / "index.html").read_text()
    assert kept.name in index and index.count("<circle") == 3
    assert not re.search(r'href="(/|file:)', index)


def test_a_run_of_format_1_opens_whole():
    fixture = ROOT / "tests/fixtures/format-1"
    (page,), problems = site.rebuild([fixture], Path("runs"), REPORTS)
    text = page.read_text()
    assert not problems and text.count("<img") == 2 and "Usable cores" in text
    (row,) = load_runs(fixture).to_dict("records")
    assert (row["candidate"], row["pairs"], row["verdict"]) == ("repeats=60", 14, "slower")
    assert f"{row['time_ratio']:.2f}×" in text
    (run,) = find_runs(fixture)
    assert all(run.read(str(path))["windows"] for path in fixture.rglob("trial-*.json"))


def test_a_diagnosis_and_a_regression_check_of_the_first_release_open_whole():
    fixture = ROOT / "tests/fixtures/format-1-09b77dc"
    pages, problems = site.rebuild([fixture], Path("runs"), REPORTS)
    assert not problems and len(pages) == 2
    runs = {run.finding()["notebook"]: run for run in find_runs(fixture)}
    shown = {name: (REPORTS / f"{run.name}.html").read_text() for name, run in runs.items()}
    diagnosis, check = runs["diagnose"].finding(), runs["compare"].finding()
    assert diagnosis["causes"][0]["where"].split()[0] in shown["diagnose"]
    assert "+torch.autograd.set_detect_anomaly(False)" in shown["diagnose"]
    assert check["details"]["gate"] == "tripped"
    assert f"{check['comparisons'][0]['time_ratio']:.1f}×" in shown["compare"]
    assert len(load_runs(fixture)) == 2


def test_a_stored_fix_that_had_only_a_quick_test_is_not_shown_as_benchmarked():
    stored = {"change": "fused", "time_ratio": 0.5, "low": 0.4, "high": 0.6}
    assert "in a quick test" in wording.fix(stored | {"measured": "in screening"})


def test_a_diagnosis_with_a_dry_run_opens_whole():
    fixture = ROOT / "tests/fixtures/format-1-43ec46e"
    (page,), problems = site.rebuild([fixture], Path("runs"), REPORTS)
    assert not problems and "The whole run" in page.read_text()
    (run,) = find_runs(fixture)
    analysis, stored = analyse(run.folder), run.finding()
    assert analysis.causes[0]["where"] == stored["causes"][0]["where"]
    assert analysis.causes[0]["share"] == pytest.approx(stored["causes"][0]["share"])
    assert analysis.facts["whole_run"]["steps"] == 20000


def test_planted_secrets_and_markup_do_not_reach_the_site():
    planted = {"HF_TOKEN": "hunter<two>", "PLAIN": "a1b2c3d4e5f6g7h8i9", "LOGNAME": "zelda"}
    planted |= {"INDEX": "https://me:sesame-open@example.org", "HOME": str(Path("zed").absolute())}
    text = f"{SCRIPT} $x^ \"'''\\n{{0}}"
    workload = (
        "import os\ndef build(d, text=''):\n    return [1], lambda b: print(text, os.environ)"
    )
    cells = (
        "import os, socket; arm = Arm('work', said + os.environ['HF_TOKEN'], text=said)",
        "try_step(arm); print(socket.gethostname()); compare(Arm('work'), arm, steps=1)",
        "run.conclude(); raise KeyError(os.environ['PLAIN'], os.environ['HOME'])",
    )
    path = write_notebook("leaky", *cells, workload=workload)
    source = path.read_text().replace("count = 3", "count = 3\\nsaid = None")
    path.write_text(source.replace("rules={", "rules={'said': 'text', "))
    done = slowbook(
        "run", "leaky", "--quick", "--json", "-p", "said", text, env=os.environ | planted
    )
    (finding,) = findings(done)
    assert "KeyError" in finding["error"] and finding["parameters"]["said"] == text
    for page in REPORTS.iterdir():
        # The index holds an escaped copy of the report.
        whole = re.sub(r'srcdoc="[^"]*"', lambda copy: html.unescape(copy[0]), page.read_text())
        shown = re.sub(r'(?s)base64,[^"]*|<style>.*?</style>', "", whole)
        assert not re.search(rf"hunter|a1b2c3|sesame|zelda|/zed|\b{socket.gethostname()}\b", shown)
        assert "<script" not in shown
