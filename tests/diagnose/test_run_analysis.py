"""Coverage, printed numbers, rising lines and memory, judged from made-up records."""

import sys
import textwrap
from types import SimpleNamespace

import pytest

from slowbook.measure.statistics import Estimate
from slowbook.records.location import Location
from slowbook_diagnose.comparing.rising import rising_lines
from slowbook_diagnose.diagnosis.reporting import tried_fixes
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import Proposal
from slowbook_diagnose.fixes.trying import memory
from slowbook_diagnose.fixes.trying.precondition_checks import check_preconditions
from slowbook_diagnose.fixes.trying.quick_tests import QuickResults
from slowbook_diagnose.training import coverage, printed
from slowbook_diagnose.training.inside.records import (
    CoveredFile,
    LoaderUse,
    Outputs,
    Shortening,
    StepTime,
    TrainingRun,
)

MIB = 1 << 20


def covered(source):
    """Run it, with the line coverage of Pythons before 3.12. It calls `step` for each step."""
    source, ran, steps = textwrap.dedent(source), [], []

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_filename == "train.py":
            ran.append([frame.f_lineno, -1, frame.f_lineno, -1, len(steps)])
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        exec(compile(source, "train.py", "exec"), {"step": lambda: steps.append(1)})
    finally:
        sys.settrace(earlier)
    return {"train.py": CoveredFile(source, ran)}


LOOP = """
    LIMIT = 50
    def later():
        return 1
    for n in range(3):
        step()
        if n > LIMIT:
            later()
    """


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("step()", "step()  # so", set()),
        ("later()\n", "later(); later()\n", {8}),
        ("return 1", "return 2", {4}),
        ("n > LIMIT", "n > 9", {8}),
        ("LIMIT = 50", "LIMIT = 9", {8}),
        ("step()", "step()\n        if n > 9: print()", {7}),
    ],
    ids=["a comment", "a branch", "a function", "a condition", "a constant", "within a line"],
)
def test_changed_code_that_did_not_run_is_found(old, new, lines):
    differing = coverage.differing(covered(LOOP.replace(old, new)), covered(LOOP))
    assert {piece.where.line for piece in differing if not piece.has_run} == lines


@pytest.mark.parametrize(
    ("code", "has_risk"),
    [
        ("print(pool)", False),
        ("best = n", False),
        ("pool.append(n)", True),
        ("data.pool[3] = n", True),
        ("grow()", True),
    ],
)
def test_a_precondition_is_unchecked_if_code_that_could_break_it_did_not_run(code, has_risk):
    source = f"""
        def grow():
            pool.extend([1])
        if len("an option") > 99:
            pool = None
        for n in range(3):
            step()
            if n > 9:
                {code}
        """
    made_at = Location("train.py", 1, "<module>")
    loaders, cuts = [LoaderUse(made_at, True, names=["pool"])], Shortening([(3, 3)])
    run = TrainingRun("finished", shortening=cuts, loaders=loaders, coverage=covered(source))
    fix = Proposal("workers", 0.5, "", preconditions=(Precondition("if", "", made_at),))
    assert bool(check_preconditions([fix], run)[0][0].risk) == has_risk


@pytest.mark.parametrize("ending", ["out of time", "stopped", "failed", "our failure"])
def test_only_a_run_that_finished_clears_a_precondition(ending):
    plain, needy = (
        Proposal("a", 0.5, ""),
        Proposal("b", 0.5, "", preconditions=(Precondition("if"),)),
    )
    kept, _ = check_preconditions([plain, needy], TrainingRun(ending))
    assert [bool(fix.risk) for fix in kept] == [False, True]


@pytest.mark.parametrize(
    ("original", "changed", "repeated", "differs"),
    [
        ("loss 0.50", "train loss: 0.50", None, False),
        ("loss 0.50", "loss 0.51", None, False),
        ("loss 0.50", "loss 0.53", None, True),
        ("right 57", "right 58", None, True),
        ("loss 0.50", "loss nan", None, True),
        ("loss 0.5 in 3 s", "loss 0.5 in 1 s", "loss 0.5 in 6 s", False),
        ("loss 0.5 in 3 s", "loss 0.9 in 1 s", "loss 0.5 in 6 s", True),
        ("12:59:59 loss 1e-05", "13:00:07 loss 1e-05", None, False),
        ("loss 1.2e-05", "loss 3.2e-05", None, True),
        ("loss 0.5", "loss 0.5\nused 4 workers", None, False),
        ("loss 0.5\nloss 0.4", "loss 0.4", None, True),
        ("step:5 of 9.", "step:6 of 9.", None, True),
    ],
)
def test_printed_numbers_are_compared_whatever_their_words(original, changed, repeated, differs):
    ours, theirs, again = (
        printed.group_lines(list(enumerate(text.splitlines())), 99)
        for text in (original, changed, repeated or original)
    )
    assert (
        bool(list(printed.differences(ours, theirs, lambda: again, ours, 10, 0, True))) == differs
    )


@pytest.mark.parametrize(
    ("cost", "drift", "is_rising"),
    [
        (lambda step: 1e-4, 0, False),
        (lambda step: 1e-4, 0.01, False),
        (lambda step: 1e-5 + 1e-7 * step, 0, True),
        (lambda step: 1.0 * (step % 200 == 199), 0, True),
        (lambda step: 0.01 * (step % 10 == 9), 0, False),
    ],
    ids=["level", "the machine slows down", "growing", "after the timed steps", "within them"],
)
def test_a_line_rises_only_against_the_rest_of_its_step(cost, drift, is_rising):
    own = {str(n): cost(n) * (1 + drift * n) for n in range(600)}
    times = [StepTime(0.005 * (1 + drift * n) + own[str(n)], 0, 0, False) for n in range(600)]
    run = TrainingRun("out of time", times=times, line_seconds={"train.py:8": own})
    assert bool(rising_lines(run, timed_steps=100)) == is_rising


def using(mebibytes, field="memory_bytes"):
    readings = [{"memory_bytes": 0, "gpu_bytes": 0, field: each * MIB} for each in mebibytes]
    snapshots = [SimpleNamespace(step=n, **each) for n, each in enumerate(readings, start=1)]
    peak = {"peak_bytes" if field == "memory_bytes" else "gpu_peak_bytes": max(mebibytes) * MIB}
    times = [StepTime(1, 0, 0, False)] * len(mebibytes)
    return TrainingRun("finished", times=times, outputs=Outputs(snapshots=snapshots, **peak))


@pytest.mark.parametrize("field", ["memory_bytes", "gpu_bytes"])
@pytest.mark.parametrize(
    ("before", "after", "has_risk"),
    [
        ([400] * 6, [600] * 6, False),
        ([400] * 6, [700] * 6, True),
        ([9000] * 6, [9700] * 6, False),
        ([400] * 6, [400, 420, 440, 460, 480, 500], True),
        ([400, 420, 440, 460, 480, 500], [400, 420, 440, 460, 480, 500], False),
        ([400] * 6, [400, 400, 400, 400, 600, 400], False),
    ],
)
def test_a_fix_may_add_little_memory_and_no_rise(before, after, has_risk, field):
    runs = using(before, field), using(after, field)
    assert bool(memory.risk(*runs, is_only_fix=True)) == has_risk
    assert memory.risk(*runs, is_only_fix=False).startswith("Together with") == has_risk


@pytest.mark.parametrize(
    ("low", "high", "outcome"),
    [(0.62, 1.82, "undecided"), (1.02, 1.3, "slower"), (0.97, 1.04, "no gain")],
)
def test_a_tried_fix_has_the_outcome_of_its_interval(low, high, outcome):
    quick_tested = QuickResults(0.05, {"fused": Estimate((low + high) / 2, low, high)})
    (row,) = tried_fixes.TriedFixes([Proposal("fused", 0.5, "")], quick_tested, []).rows
    assert row["outcome"] == outcome
