"""The rules of diagnosis, on made-up recordings."""

from collections import defaultdict
from types import SimpleNamespace

import pytest

from slowbook.measure.progress import Progress
from slowbook.records.location import Location
from slowbook.records.steps import Step
from slowbook_diagnose.causes.kinds import input as input_cause
from slowbook_diagnose.causes.weighing import find_causes
from slowbook_diagnose.fixes.kinds import no_cleanup
from slowbook_diagnose.fixes.proposal import propose_fixes
from slowbook_diagnose.fixes.trying import final_benchmark
from slowbook_diagnose.profile.inside.evidence import (
    Evidence,
    LoaderAlone,
    LoaderTimes,
    ReplayTime,
    ThreadTime,
)
from slowbook_diagnose.profile.inside.recording import Loader, Recording
from slowbook_diagnose.profile.inside.timeline import LineTime, Moment, Place, Timeline
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.traces.inside.traced import Charge, TraceSummary

LOADER = Loader(0, False, 2, False, False, Location("/work/job.py", 9, "main"), False)
WAITS = {(1, "read"): 3, (7, "decode"): 2, (8, "decode"): 2.5}


def made_up(wait=0.0, restart=0.0, again=0.01, load=None, workers=0, compiles=0, **changes):
    """A step of 10 ms, in epochs of ten."""
    steps = []
    for n in range(44):
        waited, own = wait + restart * (n % 10 == 0), 0.01 + 0.1 * (0 < n - 5 <= compiles)
        steps.append(Step(0, waited, float(n % 10 == 0), own, 0, 0, 1, n // 10, n % 10 == 0))
    load = (wait if load is None else load) or 1e-5
    recording = Recording(
        first=steps[0],
        warmup=steps[1:4],
        steps=steps[4:],
        compiles=[max(0, min(n - 5, compiles)) for n in range(44)],
        distinct_shapes=40 if again < 0.01 else 1,
        epoch_steps=10,
        batches_a_step=1,
        background=workers > 0,
        dataset_is_changed=False,
        threads=1,
        threads_set_at=None,
        cores=4,
        on_gpu=False,
        loader=LOADER._replace(num_workers=workers),
        other_threads=[LineTime("thread", Location("/a.py", *at), s) for at, s in WAITS.items()],
    )
    alone = LoaderAlone(LoaderTimes([load], load, load), LoaderTimes([load], 1e-5, load + restart))
    evidence = Evidence(loader_alone=alone, replay=[ReplayTime(0.01, again)] * 9)
    evidence = evidence._replace(**{n: changes.pop(n) for n in Evidence._fields if n in changes})
    return Measurements(recording._replace(evidence=evidence, **changes))


def on_a_gpu(*charges, **changes):
    """Each charge is a part, a cause and its milliseconds."""
    rows = [Charge(part, cause, "forward", None, "", "", ms / 1000) for part, cause, ms in charges]
    counts = defaultdict(float)
    traced = (
        TraceSummary("A card", None, None, [0.01], rows, [], 0.0, counts, [], []) if rows else None
    )
    timeline = Timeline([Moment(0, 0.01, 1, Place("other", None, "", None))], [1], [])
    return made_up(on_gpu=True, traced=traced, timeline=timeline, **changes)


def offered(job):
    fixes, failed = propose_fixes(job, find_causes(job)[0])
    assert not failed
    is_aimed = "threads" in [cause.kind for cause in find_causes(job)[0]]
    return [f.change for f in fixes if is_aimed or f.group != "threads"]


RESTARTING = {"load": 0.008, "restart": 0.2, "workers": 1}
CROWDED = {"threads": 32, "fewer_threads": [ThreadTime(32, 0.01), ThreadTime(4, 0.001)]}


@pytest.mark.parametrize(
    ("job", "kinds", "changes"),
    [
        (made_up(wait=0.0003), [], []),
        (made_up(wait=0.005), ["input"], ["num_workers=1"]),
        (made_up(wait=0.02), ["input"], ["num_workers=3"]),
        (made_up(wait=0.2), ["input"], ["num_workers=4"]),  # it has four cores
        (
            made_up(wait=0.02, threads=4),
            ["input"],
            ["num_workers=3", "num_workers=3; torch.set_num_threads(1)"],
        ),
        (made_up(**RESTARTING), ["restart"], ["num_workers=0", "persistent_workers=True"]),
        (made_up(**RESTARTING, dataset_is_changed=True), ["restart"], ["num_workers=0"]),
        (made_up(again=0.006), ["shapes"], []),
        (made_up(compiles=7), ["shapes"], []),
        (made_up(wait=0.002, again=0.005), ["shapes", "input"], ["num_workers=1"]),
        (made_up(**CROWDED, loader=None), ["threads"], ["torch.set_num_threads(4)"]),
        (on_a_gpu(("computing", "", 6), ("idle", "sync", 4)), ["sync"], []),
        (on_a_gpu(("computing", "precision", 7), ("idle", "sync", 3)), ["sync", "precision"], []),
        (on_a_gpu(("computing", "", 1), ("idle", "cpu_compute", 9)), ["cpu_compute"], []),
        # The host waits at a read all the time, but for a GPU that is busy.
        (on_a_gpu(("computing", "", 9.7), ("idle", "sync", 0.3)), [], []),
        (
            on_a_gpu(("computing", "", 6), ("copying", "transfer", 4)),
            ["transfer"],
            ["pin_memory=True"],
        ),
        (
            on_a_gpu(("computing", "", 5), ("communicating", "communication", 5)),
            ["communication"],
            [],
        ),
        # The profiler has slowed the launches, and the job by itself has little idle time.
        (on_a_gpu(("computing", "", 9), ("idle", "small_operators", 30)), [], []),
        (
            on_a_gpu(("computing", "", 2), ("idle", "small_operators", 30)),
            ["small_operators"],
            ["torch.compile with CUDA graphs"],
        ),
        # The host waits, but the GPU is busy meanwhile: with no loader, a step takes as long.
        (on_a_gpu(wait=0.005, replay=[ReplayTime(0.015, 0.015)] * 9), [], []),
    ],
)
def test_causes_and_their_candidates(job, kinds, changes):
    causes, failed = find_causes(job)
    assert ([cause.kind for cause in causes], failed) == (kinds, {})
    assert offered(job) == changes


def test_a_cause_is_at_the_busiest_line_of_the_busiest_function():
    (cause,), _ = find_causes(made_up(wait=0.01))
    assert (str(cause.where), cause.share) == ("a.py:8 decode", pytest.approx(0.5))


def test_drift_is_not_blamed_on_the_input_of_a_job_that_has_a_thread_and_no_loader():
    nothing = {"loader": None, "loader_alone": LoaderAlone(), "other_threads": []}
    job = made_up(**nothing, background=True, replay=[ReplayTime(0.007, 0.007)] * 9)
    assert find_causes(job) == ([], {})


def test_time_in_a_library_is_put_at_the_users_loader():
    lines = [LineTime("thread", Location("/b.py", 2, "get", in_library=True), 1, "Table.get")]
    (cause,), _ = find_causes(made_up(wait=0.01, other_threads=lines))
    assert str(cause.where) == "job.py:9 main" and "spent in Table.get" in cause.evidence


def test_a_stream_is_offered_one_worker_too():
    job = made_up(wait=0.04, loader=LOADER._replace(iterable=True))
    assert offered(job) == ["num_workers=4", "num_workers=1"]


def test_a_rule_or_a_fix_that_fails_is_named_and_the_rest_go_on(monkeypatch):
    job = made_up(wait=0.002, again=0.005)
    monkeypatch.setattr(no_cleanup, "propose", lambda *_: {}["line"])
    fixes, failed = propose_fixes(job, find_causes(job)[0])
    assert [fix.change for fix in fixes] == ["num_workers=1", "torch.set_num_threads(4)"]
    assert failed == {"the fix no_cleanup": "slowbook's own code failed, with KeyError: 'line'"}
    monkeypatch.setattr(input_cause, "lost_to_loading", lambda *_: 1 / 0)
    causes, failed = find_causes(job)
    assert ([cause.kind for cause in causes], list(failed)) == (["shapes"], ["the rule for input"])


@pytest.mark.parametrize(
    ("has_budget", "pair_seconds", "allowed"),
    [(True, 1000, 200), (False, 1, 200), (False, 100, 500), (False, 1000, 750)],
)
def test_a_job_that_is_slow_to_start_gets_longer_to_confirm(has_budget, pair_seconds, allowed):
    progress = Progress(300, 1500, lambda: print)
    progress.spent["a"] = 100
    context = SimpleNamespace(bench=SimpleNamespace(progress=progress), has_budget=has_budget)
    assert final_benchmark.time_allowance(context, pair_seconds, 1.0).cap == allowed
