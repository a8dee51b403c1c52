"""`slowbook survey`: what it runs, and what its file may hold."""

import getpass
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import nbformat
import pytest

from made_up_surveys import saved, survey
from slowbook import Arm, cli, compare
from slowbook.book import catalog, execute, identity
from slowbook.surveys import extracting, printing, record, running
from support import COUNTING, command, slowbook, wait_for, write_notebook


@pytest.mark.parametrize("name", record.NOTEBOOKS)
def test_a_survey_runs_a_notebooks_own_cells_up_to_the_test_of_the_cause(name, tmp_path):
    whole = nbformat.read(catalog.BUNDLED / f"{name}.ipynb", as_version=4).cells
    _, *kept, _ = nbformat.read(running._shortened(name, tmp_path).path, as_version=4).cells
    assert len(kept) < len(whole) and kept == whole[: len(kept)]
    code = "\n".join(cell.source for cell in kept)
    assert 'role="reported"' in code and "## Why" in code and "## The fix" not in code


@pytest.mark.parametrize("total", running.TOTAL_SECONDS.values())
def test_the_budgets_and_their_overheads_fit_in_the_total(total):
    left = total
    for notebooks_left in range(5, 0, -1):
        left -= running.budget_of_next(left, notebooks_left) + running.OVERHEAD_SECONDS
    assert 0 <= left < 1


@pytest.mark.parametrize("total", running.TOTAL_SECONDS.values())
def test_notebooks_that_are_all_stopped_still_fit_in_the_total(total):
    left = total
    for notebooks_left in range(5, 0, -1):
        limit = running.time_limit_of_next(left, notebooks_left)
        assert limit >= running.budget_of_next(left, notebooks_left)
        left -= limit + running.STOPPING_SECONDS
    assert left == pytest.approx(0)


def test_a_notebook_past_its_time_limit_is_stopped():
    notebook = catalog.read(write_notebook("endless", "__import__('threading').Event().wait()"))
    given = {"device": "cpu", "quick": True, "runs_dir": "runs", "reports_dir": "reports"}
    planned = running._planned(notebook, given, budget=1)
    execute.execute(planned, run := planned.create_run(), alone=False, time_limit=1)
    result = extracting.notebook_result(run)
    assert result.status == "failed" and "Raise --budget" in result.error


def test_a_failure_is_recorded_with_its_traceback_and_the_others_still_run(monkeypatch, capsys):
    shutil.copytree(catalog.BUNDLED, "bundled")
    broken = Path("bundled/missing_prefetch.ipynb")
    failure = "import os; open(os.getcwd() + '/' + os.environ['HF_TOKEN'])\\n    "
    broken.write_text(broken.read_text().replace("batches, train =", f"{failure}batches, train ="))
    monkeypatch.setattr(catalog, "BUNDLED", Path("bundled").absolute())
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)
    monkeypatch.setenv("HF_TOKEN", "hunter-two")
    monkeypatch.setenv("OMP_PLACES", "cores")
    assert cli.main(["survey", "--quick", "--budget", "3600"]) == 1

    (path,) = Path("runs").iterdir()
    written, text = record.read(path), path.read_text()
    statuses = [result.status for result in written.notebooks.values()]
    assert statuses == ["finished", "failed", "finished", "finished"]
    error = written.notebooks["missing_prefetch"].error
    assert re.search(r'File "training.py", line \d+, in build', error)
    assert error.count("in build") == 1
    assert "FileNotFoundError" in error and "FileNotFoundError" in capsys.readouterr().out
    assert written.notebooks["version_slowdown"].main.role == "analogue"
    assert written.notebooks["queue_starvation"].mechanism and len(written.doctor.checks) == 3
    assert not re.search(rf"hunter|OMP_|/\w*[a-z]|\b{socket.gethostname()}\b", text)
    assert not re.search(rf"\b{getpass.getuser()}\b", text)
    assert not Path("cache/environments").exists() and not Path("reports").exists()


@pytest.mark.parametrize(
    ("original", "expected"),
    [
        ('File "/opt/Zelda\'s Lab/a/conv.py", line 3', 'File "conv.py", line 3'),
        ("File /home/zed/My Secret Work/lib/conv.py:12 in f", "File conv.py:12 in f"),
        ("No such file: '/data/secret set/rows.csv'", "No such file: '<path>'"),
        ("see ~/thesis/draft, or data/private", "see <path>, or <path>"),
        ("from https://me:open-sesame@proxy.lab/x", "from <path>"),
        ("at (/pytorch/c10/Alloc.cpp:42)", "at (Alloc.cpp:42)"),
        ("I/O error on a Ryzen w/ Radeon", "I/O error on a Ryzen w/ Radeon"),
        ("zelda on node17.lab.example", "<user> on <host>"),
        ("\x1b[31m1/16\x1b[0m of a / b\x07", "1/16 of a / b "),
    ],
)
def test_text_loses_paths_and_names(original, expected, monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: "zelda")
    monkeypatch.setattr("socket.gethostname", lambda: "node17.lab.example")
    monkeypatch.setenv("HOME", "/home/zed/My Secret Work")
    assert extracting.anonymous(original) == expected


def test_the_machines_id_follows_the_host_and_cannot_be_guessed_from_its_name(monkeypatch):
    first = identity.machine_id()
    assert identity.machine_id() == first
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    second = identity.machine_id()
    Path("cache/machine-key").unlink()
    assert len({first, second, identity.machine_id()}) == 3


def test_the_digest_follows_the_code_settings_and_steps_but_not_what_is_fitted(open_run):
    def digest(source=COUNTING, steps=2, fitted=None, **settings):
        run = open_run({"quick": True}, work=source)
        run.sizes(cpu={}, gpu={}, large_gpu={}, quick={}, fitted=fitted)
        run.predict(1.1, claim="it is slower")
        compare(Arm("work", "a"), Arm("work", "b", **settings), role="reported", steps=steps)
        run.conclude()
        return run._state.run.finding()["details"]["main_workload_digest"]

    usual = digest()
    assert digest(offset=5, fitted={"offset": 5}) == usual
    others = digest(offset=5), digest(steps=3), digest(COUNTING.replace("* 2", "* 3"))
    assert len({usual, *others}) == 4


def test_published_results_are_called_comparable_only_if_they_are():
    made_up = survey(0), survey(1), survey(2, digest="bbbbbb"), survey(4, "cpu")
    own, alike, *unlike = map(record.read, saved("all", *made_up))
    both = printing.summary(own, [alike, *unlike], Path("x.json"))
    assert both.count("published: ") == both.count(alike.machine.device) == 4
    assert "Not comparable" not in both
    assert printing.summary(own, unlike, Path("x.json")).count("Not comparable") == 4

    failed = own.notebooks["missing_prefetch"].model_copy(update={"comparisons": []})
    own.notebooks["missing_prefetch"] = failed
    assert printing.summary(own, unlike, Path("x.json")).count("Not comparable") == 3


@pytest.mark.parametrize(
    "arguments",
    [["--output", "notes.json"], ["--budget", "-3"], ["--device", "tpu"], ["--output", "."]],
)
def test_bad_input_measures_nothing_and_loses_nothing(arguments):
    Path("notes.json").write_text("mine")
    done = slowbook("survey", *arguments)
    assert done.returncode == 2 and "Nothing was measured" in done.stderr
    assert Path("notes.json").read_text() == "mine" and not Path("runs").exists()


@pytest.mark.parametrize("has_an_earlier_file", [False, True])
def test_an_interrupt_writes_what_there_is_but_replaces_no_earlier_survey(has_an_earlier_file):
    if has_an_earlier_file:
        Path("out.json").write_text(json.dumps(survey(0)))
    arguments = command("survey", "--quick", "--output", "out.json", "--keep", "kept")
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: list(Path().glob("kept/*/environment.json")))
        os.kill(process.pid, signal.SIGTERM)
    assert process.returncode == 1
    assert record.read(Path("out.json")).quick != has_an_earlier_file
