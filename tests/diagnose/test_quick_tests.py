"""How the quick A/B tests spend their time, and what is said of their results."""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from slowbook.explain.comparison import Comparison, Question
from slowbook.measure.progress import Progress
from slowbook.measure.statistics import Estimate
from slowbook_diagnose.diagnosis.reporting import tried_fixes
from slowbook_diagnose.diagnosis.reporting.outcome import Benchmarked
from slowbook_diagnose.fixes.proposal import Proposal
from slowbook_diagnose.fixes.trying import quick_tests
from slowbook_diagnose.fixes.trying.checking import CheckedFixes, Checker
from support import made_up_experiment


def quick_tested(monkeypatch, ratios, has_budget=False):
    """Test fixes whose rounds give these ratios. Return their rows, and each one's rounds."""
    now, rounds = [0.0], dict.fromkeys(ratios, 0)

    def ask(running, command):
        now[0] += 1.0
        for switch in command.switches:
            rounds[switch.change] = rounds.get(switch.change, 0) + 1
        changes = [switch.change for switch in command.switches]
        return [{change: [next(ratios[change]) if change else 1.0] for change in changes}]

    monkeypatch.setattr(quick_tests, "ask", ask)
    opened = SimpleNamespace(folder=""), SimpleNamespace(startup_seconds=0.0)
    bench = SimpleNamespace(
        progress=SimpleNamespace(budget=600, seconds_left=lambda: 600),
        clock=lambda: now[0],
        quick=False,
        opened=lambda *_: nullcontext(opened),
        run=SimpleNamespace(write=lambda *_: None),
    )
    fixing = SimpleNamespace(
        context=SimpleNamespace(bench=bench, precision=0.05, has_budget=has_budget),
        measured=SimpleNamespace(
            total=0.01, whole=0.01, breakdown=SimpleNamespace(rollout_steps=0)
        ),
        job=SimpleNamespace(span=SimpleNamespace(most_steps=None)),
        original=None,
        cycle_steps=0,
    )
    fixes = [Proposal(name, 0.5, "", switch=name) for name in ratios]
    result = quick_tests.QuickTester(fixing, 5.0).of(fixes)
    tried = tried_fixes.TriedFixes(fixes, result, [])
    return tried, rounds


def test_a_change_that_wins_in_two_groups_is_kept_once():
    bench = SimpleNamespace(progress=Progress(300, 1500, lambda: print), clock=float)
    context = SimpleNamespace(bench=bench, precision=0.05)
    fixing = SimpleNamespace(context=context, can_apply=lambda fix: True)
    fixing.counts_everything = True
    fixes = [Proposal("one thread", 0.5, "", group=g, ratios=[0.5] * 5) for g in "ab"]
    assert quick_tests.QuickTester(fixing, 5.0).of(fixes).winners == fixes[:1]


def test_a_fix_that_was_timed_is_never_called_untried():
    results = quick_tests.QuickResults(0.05, {"timed": Estimate(0.5)})
    results.untried = dict.fromkeys(["timed", "skipped"], "the time ran out")
    fixes = [Proposal(name, 0.5, "") for name in results.untried]
    text = tried_fixes.TriedFixes(fixes, results, []).why_no_patch(0.05)
    assert "Not tested further: timed (the time ran out). Not tried: skipped (the time" in text


def noisy_and_then(later):
    return itertools.chain([0.7, 1.5, 0.7, 1.5, 1.0], itertools.cycle(later))


def test_an_undecided_fix_gets_a_second_look_and_its_gain_is_printed(monkeypatch):
    tried, _ = quick_tested(monkeypatch, {"fused": noisy_and_then([0.8, 0.81])})
    assert tried.rows[0]["high"] < 1
    assert "fused was 1.24× faster" in tried.other_gains()[0]


@pytest.mark.parametrize(("has_budget", "decided"), [(False, 2), (True, 3)])
def test_only_a_budget_that_the_user_gave_is_spent_on_all_of_them(monkeypatch, has_budget, decided):
    ratios = {name: noisy_and_then([1.3, 1.31]) for name in "abc"}
    tried, _ = quick_tested(monkeypatch, ratios, has_budget)
    assert [row["outcome"] for row in tried.rows].count("slower") == decided


def test_a_fix_that_is_many_times_slower_is_stopped_at_once(monkeypatch):
    tried, rounds = quick_tested(monkeypatch, {"workers": itertools.repeat(9.0)})
    assert (rounds["workers"], tried.rows[0]["outcome"]) == (1, "slower")


@pytest.mark.parametrize("ratio, is_suggested", [(0.9, True), (1.1, False)])
def test_an_undecided_fix_is_suggested_only_if_it_seemed_faster(ratio, is_suggested):
    experiment = made_up_experiment([1.0] * 6, [ratio * noise for noise in (0.7, 1.4) * 3])
    comparison = Comparison(experiment, Question("the fix", "fix", threshold=0.95))
    tried = Benchmarked(
        None, None, CheckedFixes([Proposal("a fix", 0.5, "")], [], None), comparison, False
    )
    assert tried.is_undecided
    assert bool(tried.suggested) == is_suggested


@pytest.mark.parametrize("seconds, expected", [(10, ["first", "second"]), (100, ["first"])])
@pytest.mark.parametrize("unsafe, risk", [("it fails", ""), ("", "It could not be checked.")])
def test_runners_up_are_checked_only_within_half_of_the_budget(seconds, expected, unsafe, risk):
    fixes = [Proposal(change, 0.5, "", group="loader") for change in ("first", "second")]
    results = {"first": Estimate(0.5), "second": Estimate(0.6)}
    checked, quick_tested = [], quick_tests.QuickResults(0.05, results, fixes[:1])
    progress = Progress(300, 1500, lambda: print)
    bench = SimpleNamespace(progress=progress, clock=lambda: seconds * len(checked))
    fixing = SimpleNamespace(context=SimpleNamespace(bench=bench, note=print))
    checker = Checker(fixing, quick_tested, None, fixes)

    def check(fixes, on_top_of):
        checked.append(fixes[0].change)
        return None, unsafe, risk

    checker._checked = check
    assert checker._choose(fixes[:1], []) is None
    assert list(dict.fromkeys(checked)) == expected
    assert set(quick_tested.untried) == {"first", "second"} - set(expected)
