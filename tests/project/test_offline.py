"""The stages of scripts/offline.py on a fake clock, and one opt-in run of the real thing."""

import importlib.util
import io
import json
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from slowbook.environments import releases as environments
from slowbook_sandbox import protection
from support import ROOT

SCRIPT, ARCHIVE = ROOT / "scripts/offline.py", Path("slowbook-results.tar.gz")
_spec = importlib.util.spec_from_file_location("offline", SCRIPT)
offline = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(offline)
QUEUE, PREFETCH, SHAPES, VERSIONS, REWRITES = offline.NOTEBOOKS


class Machine:
    """Each stage takes the time that `needs` says, or its budget, and then has no interval."""

    def __init__(self):
        self.now, self.runs = 0.0, 0
        self.needs = {"survey": 100, "tests": 20}
        self.codes, self.findings, self.commands = {}, {}, {}
        self.doctor_checks = [{"check": "timer", "result": "passed"}]

    def call(self, *arguments):
        """Return the budget of each stage that the call started."""
        self.budgets = {}
        self.code = offline.main(["run", "--wheels=wheels", *arguments])
        return self.budgets

    def run_stage(self, log, seconds, env, arguments):
        name, given = log.stem, dict(word.split("=", 1) for word in arguments if "=" in word)
        budget = self.budgets[name] = int(given["--budget"]) if "--budget" in given else None
        self.commands[name], self.guard = arguments, env.get("SLOWBOOK_GUARD")
        log.write_text("output")
        if isinstance(code := self.codes.get(name, 0), BaseException):
            raise code
        needed = self.needs.get(name, 300)
        taken = min(needed, budget or needed)
        self.now += min(taken, seconds)
        if name == "survey":
            Path(given["--output"]).parent.mkdir(exist_ok=True)
            Path(given["--output"]).write_text(
                json.dumps({"doctor": {"checks": self.doctor_checks}})
            )
        if "--runs" in given:
            self.runs += 1
            finding = {
                "comparisons": [{"role": "reported", "low": 1.5 if taken == needed else None}],
                "not_run": [],
                "causes": [{"kind": "sync"}],
            }
            folder = Path(given["--runs"], f"{self.runs}-{name}")
            (folder / "experiments/001").mkdir(parents=True)
            (folder / "experiments/001/trial-001.json").write_text("{}")
            (folder / "finding.json").write_text(json.dumps(finding | self.findings.get(name, {})))
        return code if taken <= seconds else None


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    Path("wheels").mkdir()
    zipfile.ZipFile("wheels/empty.whl", "w").close()
    monkeypatch.setattr(offline, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(offline, "_run_stage", machine.run_stage)
    monkeypatch.setattr(offline.signal, "signal", lambda *arguments: None)
    return machine


def archived_findings():
    with tarfile.open(ARCHIVE) as content:
        names = sorted(name for name in content.getnames() if name.endswith("/finding.json"))
        return {Path(name).parent.name: json.load(content.extractfile(name)) for name in names}


def test_our_own_scripts_are_diagnosed_at_the_level_that_the_machine_has(machine):
    machine.call(offline.GPU_SCRIPTS)
    assert machine.guard == protection.level()


def test_the_survey_comes_first_and_later_calls_go_on_from_the_archive(machine, capsys):
    machine.needs |= dict.fromkeys(offline.NOTEBOOKS, 180)
    assert machine.call() == {"survey": 525, "tests": None, QUEUE: 405, PREFETCH: 225}
    said = capsys.readouterr().out
    assert f"{PREFETCH}: ok\nRemaining:\n  {SHAPES}\n" in said
    assert "run the same command again" in said and machine.code == offline.UNFINISHED
    assert machine.call() == {SHAPES: 525, VERSIONS: 345, "copies": 45, "launches": 45, "reads": 45}
    assert "reads.py: ok; its causes: sync" in capsys.readouterr().out
    assert machine.call() == {REWRITES: 525} and machine.code == 0


def test_raw_trials_are_packed_once_and_apart(machine):
    machine.call(QUEUE)
    machine.call(QUEUE)
    with tarfile.open(ARCHIVE) as content:
        assert not any("trial-" in name for name in content.getnames())
    with tarfile.open(f"slowbook-results-trials-1-{QUEUE}.tar.gz") as content:
        assert content.getnames() == [f"runs/1-{QUEUE}/experiments/001/trial-001.json"]


@pytest.mark.parametrize(("survey_seconds", "starts"), [(407, True), (408, False)])
def test_a_notebook_needs_a_quarter_of_a_call(machine, survey_seconds, starts):
    machine.needs["survey"] = survey_seconds
    assert (QUEUE in machine.call()) == starts


def test_a_notebook_without_an_interval_gets_one_whole_call(machine, capsys):
    machine.needs[QUEUE] = 900
    assert [machine.call(QUEUE).get(QUEUE) for _ in range(3)] == [405, 525, None]
    assert "no interval, in a whole call" in capsys.readouterr().out and machine.code == 1
    assert machine.call(QUEUE, "--seconds=1000") == {QUEUE: 955} and machine.code == 0


def test_a_second_try_never_gets_part_of_a_call(machine):
    machine.needs |= {QUEUE: 10, PREFETCH: 10}
    unsettled = {"comparisons": [{"role": "reported", "low": None}]}
    machine.findings = {QUEUE: unsettled, PREFETCH: unsettled}
    machine.call(QUEUE, PREFETCH)
    assert [machine.call(QUEUE, PREFETCH) for _ in range(3)] == [{QUEUE: 525}, {PREFETCH: 525}, {}]


def test_tests_that_run_out_of_time_get_a_whole_call(machine):
    machine.needs["tests"] = 500
    assert [list(machine.call(QUEUE)) for _ in range(2)] == [["survey", "tests"], ["tests"]]


def test_a_missing_release_is_not_retried_until_interpreters_are_named(machine, capsys):
    machine.findings[VERSIONS] = {"comparisons": [], "not_run": [{"what": "torch 2.1.2"}]}
    machine.call(VERSIONS)
    assert machine.code == 0 and "--interpreter" in capsys.readouterr().out
    machine.call(VERSIONS, QUEUE, *["--interpreter", sys.executable] * 2)
    assert f"{sys.executable},{sys.executable}" in machine.commands[VERSIONS]
    machine.call(QUEUE, *["--interpreter", sys.executable] * 2)
    assert "interpreters" not in machine.commands[QUEUE]


def test_the_rest_still_runs_after_the_survey_fails(machine, capsys):
    machine.codes["survey"] = 1
    assert QUEUE in machine.call(QUEUE)
    assert machine.code == 1 and "survey: failed" in capsys.readouterr().out


def test_a_failed_check_of_the_machine_fails_the_survey_stage(machine, capsys):
    machine.doctor_checks.append({"check": "known ratio", "result": "FAILED"})
    machine.call(QUEUE)
    assert machine.code == 1
    assert "survey: failed doctor's checks: known ratio" in capsys.readouterr().out


def test_a_notebook_that_fails_is_not_repeated(machine):
    machine.codes[QUEUE] = 1
    machine.call(QUEUE)
    assert machine.call(QUEUE) == {} and machine.code == 1


def test_an_absent_device_stops_the_call_and_finishes_nothing(machine):
    machine.codes["survey"] = 2
    assert list(machine.call()) == ["survey"] and machine.code == offline.REFUSED
    machine.codes.clear()
    assert "survey" in machine.call("--device=cpu")


def test_an_interrupt_keeps_the_finished_stages(machine):
    machine.codes[QUEUE] = KeyboardInterrupt()
    machine.call(QUEUE)
    machine.codes.clear()
    assert machine.call(QUEUE) == {QUEUE: 525}


def test_a_failure_while_packing_leaves_the_last_archive(machine, monkeypatch):
    machine.call()
    before = ARCHIVE.read_bytes()

    def full(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(tarfile.TarFile, "add", full)
    with pytest.raises(OSError, match="No space"):
        machine.call()
    assert ARCHIVE.read_bytes() == before and not list(Path().glob("*.part"))


@pytest.mark.parametrize("kind", ["text", "another archive", "cut short", "another device"])
def test_a_file_that_cannot_be_resumed_is_refused_and_kept(machine, capsys, kind):
    machine.call("--device=cpu" if kind == "another device" else "--device=cuda")
    if kind == "text":
        ARCHIVE.write_text("notes")
    elif kind == "cut short":
        ARCHIVE.write_bytes(ARCHIVE.read_bytes()[:-200])
    elif kind == "another archive":
        with tarfile.open(ARCHIVE, "w:gz") as content:
            content.addfile(tarfile.TarInfo("notes"), io.BytesIO())
    before = ARCHIVE.read_bytes()
    assert machine.call() == {} and machine.code == offline.REFUSED
    assert ARCHIVE.read_bytes() == before and "--archive" in capsys.readouterr().err


def test_an_absent_interpreter_is_refused_before_any_stage(machine):
    assert machine.call("--interpreter=absent/python") == {} and machine.code == offline.REFUSED


def test_a_stage_past_its_time_is_stopped(tmp_path):
    endless = ["timeit", "import threading; threading.Event().wait()"]
    assert offline._run_stage(tmp_path / "stage.log", 0, None, endless) is None


@pytest.mark.offline
def test_calls_of_ten_minutes_give_every_reported_comparison_an_interval(monkeypatch, capsys):
    monkeypatch.delenv("SLOWBOOK_CACHE")  # the two releases are too large to install each time
    pythons = [environments.interpreter(version, None, print) for version in ("2.1.2", "2.3.1")]
    script, wheels = [sys.executable, SCRIPT], f"--wheels={Path('wheels').absolute()}"
    version = "{}.{}".format(*sys.version_info)
    subprocess.run([*script, "prepare", wheels, f"--python={version}"], check=True)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"), prepend=":")
    monkeypatch.setenv("FAKE_GPU_CONTEXT_SECONDS", "2")
    command = [*script, "run", wheels, *(f"--interpreter={python}" for python in pythons)]
    with capsys.disabled():
        print(f"\nThe archive is {ARCHIVE.absolute()}")
        for call in range(1, 2 * (len(offline.NOTEBOOKS) + 5)):  # each stage has two tries at most
            began = time.monotonic()
            done = subprocess.run(command, capture_output=True, text=True)
            print(f"Call {call} took {time.monotonic() - began:.0f} s.")
            print(done.stdout.rpartition("Done:\n")[2], done.stderr, flush=True)
            if done.returncode != offline.UNFINISHED:
                break
        latest = {name.split("-")[2]: finding for name, finding in archived_findings().items()}
        for name, finding in latest.items():
            for row in finding.get("comparisons", []):
                shown = ("role", "candidate", "time_ratio", "low", "high", "pairs", "verdict")
                print(name, *(f"{key}={row.get(key)}" for key in shown))
    assert {check["result"] for check in latest["doctor"]["details"]["checks"]} == {"passed"}
    for name in offline.NOTEBOOKS:
        lows = [row["low"] for row in latest[name]["comparisons"] if row["role"] == "reported"]
        assert lows and None not in lows, name
    assert done.returncode == 0
