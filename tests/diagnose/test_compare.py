"""`slowbook compare` and its Python form. Differences are made on a fake clock."""

import json
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest

from slowbook import Arm, compare
from slowbook.book import session
from slowbook.measure import cycles, planning
from slowbook.worker.process.failures import BadSetting
from slowbook.worker.settings import bind
from support import findings, made_up_trial, slowbook

# It replaces the clock of the loop that calls it, and moves that clock by the cost of its work.
COUNTED = """
import itertools, os, random, signal, sys, threading, torch
now, resumed = [0.0], []

def build(device, cost=0.01, rare=0.0, noise=0.0, loader=False, free_start=False, until=99):
    frame = sys._getframe()
    while "recorder" not in frame.f_locals:
        frame = frame.f_back
    frame.f_locals["recorder"].clock = lambda: now[0]
    signal.signal(signal.SIGCONT, lambda *_: resumed.append(True))
    seed = torch.initial_seed()
    cost *= float(os.environ.get("FACTOR", 1)) * (1 + noise) ** ((-1) ** seed * (1 + seed % 7) / 4)
    if loader:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    def batches():
        for number in itertools.count():
            starts_a_turn, resumed[:] = bool(resumed), []
            now[0] += cost if loader and not (free_start and starts_a_turn and seed <= until) else 0
            yield number
    def step(number):
        now[0] += cost + (rare if number % 37 == 36 else 0)
    return batches(), step
"""


@pytest.fixture(autouse=True)
def job():
    Path("job.py").write_text(COUNTED)
    yield
    session._active.clear()


def ratio_of(**candidate):
    shared = {name: candidate[name] for name in ("loader",) if name in candidate}
    return compare(
        Arm("job.py:build", "a", **shared), Arm("job.py:build", "b", **candidate), device="cpu"
    )


def test_three_lines_need_no_start_and_leave_a_finished_run_and_the_theme_alone(monkeypatch):
    monkeypatch.setenv("TEST_REPORT_FILE_PREFIX", "results/bench-")
    matplotlib.rcdefaults()
    result = ratio_of(cost=0.0102)
    assert result.frame.time_ratio[0] == pytest.approx(1.02)
    assert "slower" in result._repr_html_() and len(result.trials) == 18
    assert not matplotlib.rcParams["axes.grid"]
    for pattern in ("runs/*/finding.json", "results/bench-*.json"):
        (path,) = Path().glob(pattern)
        assert json.loads(path.read_text())["comparisons"][0]["verdict"] == "slower"


@pytest.mark.parametrize("cost", [0.04, 0.0025, 0.68])
def test_a_large_difference_is_settled_in_four_pairs_or_fewer(cost):
    row = ratio_of(cost=cost, noise=0.05).frame.iloc[0]
    assert row.pairs <= 4 and row.low < cost / 0.01 < row.high and row.verdict != "inconclusive"


def test_a_rare_cost_is_counted_at_its_true_weight():
    assert ratio_of(rare=0.037).frame.time_ratio[0] == pytest.approx(1.1)


def test_a_loader_is_interleaved_if_it_runs_as_it_does_alone():
    assert ratio_of(loader=True).frame.method[0] == "turns"


def test_a_loader_that_gains_from_pauses_runs_whole():
    result = ratio_of(loader=True, free_start=True)
    assert result.frame.method[0] == "whole" and "differently when interleaved" in repr(result)
    assert {trial.method for trial in result.counted()} == {"whole"}


@pytest.mark.parametrize(("until", "method"), [(1, "turns"), (2, "whole")])
def test_a_regression_check_runs_sequentially_only_if_a_second_pair_disagrees_too(until, method):
    baseline = Arm("job.py:build", "a", loader=True)
    result = compare(baseline, baseline.but("b", free_start=True, until=until), limit=5)
    assert result.frame.method[0] == method
    assert result.frame.time_ratio[0] == pytest.approx(1.0)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["--vary", "cost=0.01,0.0103,0.009"], 0),
        (["--env", "FACTOR=1,1.2", "--budget", 600], 3),
        (["--vary", "noise=0,1"], 4),
    ],
)
@pytest.mark.matrix
def test_the_regression_check_sets_the_exit_code(arguments, code):
    done = slowbook(
        "compare", "job.py:build", *arguments, "--fail-if-slower", 5, "--steps", 4, "--json"
    )
    (finding,) = findings(done)
    assert done.returncode == code and "regression check at 5% slower" in done.stderr
    pairs = [row["pairs"] for row in finding["comparisons"]]
    assert pairs == {0: [10, 10], 3: [4], 4: [60]}[code]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py:build", "job.py:build"], "no Python file absent.py"),
        (["job.py:make", "job.py:build"], "There is no make() in job.py"),
        (["job.py:build"], "just one of"),
        (["job.py:build", "--vary", "cots=1,2"], "Did you mean cost"),
        (["job.py:build", "--python", sys.executable], "only one variant"),
        (["job.py:build", "--vary", "cost=1,2", "--precision", "fine"], "takes a number"),
    ],
)
def test_bad_input_exits_2_and_leaves_no_run(arguments, message):
    done = slowbook("compare", *arguments)
    assert done.returncode == 2 and message in done.stderr, done.stderr
    assert not list(Path().glob("r*/*"))


def test_settings_are_typed_by_their_defaults():
    def build(device, n=1, rate=0.1, fast=True, name="a", other=None, path: str | None = None): ...

    given = {"n": "2", "rate": "1e-3", "fast": "no", "name": "007", "other": "[1]", "path": "12"}
    typed = {"n": 2, "rate": 0.001, "fast": False, "name": "007", "other": [1], "path": "12"}
    assert bind(build, given, "build()") == typed
    with pytest.raises(BadSetting, match="takes a whole number"):
        bind(build, {"n": "2.5"}, "build()")


@pytest.mark.parametrize("length", [1, 3, 16, 50])
def test_a_stalls_period_is_found_in_noise(length):
    rng = np.random.default_rng(length)
    for _ in range(20):
        times = rng.lognormal(0, 0.1, 110)
        times[rng.integers(length) :: length] += 5 * (length > 1)
        times[rng.integers(110)] += 3
        assert cycles.period(times) == length


def test_arms_with_different_epochs_each_cover_whole_ones():
    calibrations = [
        made_up_trial("a", 0, 0.01, epoch_steps=97),
        made_up_trial("b", 0, 0.02, epoch_steps=49),
    ]
    steps = planning.for_comparison(calibrations, 60).steps
    assert (steps[0] % 97, steps[1] % 49) == (0, 0)
