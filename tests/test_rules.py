"""The rules of diagnosis, on made-up observations."""

import random

import pytest

from slowbook.causes.shapes import Autotuning
from slowbook.causes.sync import Reads
from slowbook.causes.transfer import Copies
from slowbook.diagnose import arrangement, weighing
from slowbook.diagnose.cause import all_causes
from slowbook.diagnose.observation import Observation
from slowbook.diagnose.records import (
    Examined,
    LineTime,
    Loader,
    LoaderAlone,
    ReplayTime,
    ThreadTime,
)
from slowbook.diagnose.weighing import weighed
from slowbook.records.location import Location
from slowbook.records.passes import PassResult
from slowbook.records.steps import Step

LOADER = Loader(0, False, 2, False, False, Location("/work/job.py", 9, "main"), False)
READS = [LineTime("sync", Location("/a.py", 3, "step"), 1)]
WAITS = {(1, "read"): 3, (7, "decode"): 2, (8, "decode"): 2.5}


@pytest.fixture(autouse=True)
def only_the_causes_that_need_no_sampled_stacks(monkeypatch):
    kinds = ("input", "restart", "shapes", "threads", "sync", "transfer")
    monkeypatch.setattr(
        weighing, "all_causes", lambda: [c for c in all_causes() if c.kind in kinds]
    )


def seen(wait=0.0, restart=0.0, again=0.01, load=None, workers=0, compiles=0, **changes):
    """A step of 10 ms, in epochs of ten."""
    steps = []
    for n in range(44):
        waited, own = wait + restart * (n % 10 == 0), 0.01 + 0.1 * (0 < n - 5 <= compiles)
        steps.append(Step(0, waited, float(n % 10 == 0), own, 0, 0, 1, n // 10, n % 10 == 0))
    load = (wait if load is None else load) or 1e-5
    job = Examined(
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
        in_process=LoaderAlone([load], load, load),
        in_a_worker=LoaderAlone([load], 1e-5, load + restart),
        lines=[LineTime("thread", Location("/a.py", *at), s) for at, s in WAITS.items()],
        replay_times=[ReplayTime(0.01, again)] * 9,
        thread_times=[],
        evidence={},
    )
    busy = changes.pop("gpu_busy_seconds", None)
    return Observation(job._replace(**changes), PassResult(gpu_busy_seconds=busy))


def gpu(**evidence):
    return {"on_gpu": True, "evidence": {"shapes": Autotuning(False)} | evidence}


@pytest.mark.parametrize(
    ("job", "kinds", "change"),
    [
        (seen(wait=0.0003), [], None),
        (seen(wait=0.005), ["input"], "num_workers=1"),
        (seen(wait=0.0, load=0.0, restart=0.2, workers=1), ["restart"], "num_workers=0"),
        (seen(load=0.008, restart=0.2, workers=1), ["restart"], "persistent_workers=True"),
        (
            seen(load=0.008, restart=0.2, workers=1, dataset_is_changed=True),
            ["restart"],
            "num_workers=0",
        ),
        (seen(again=0.006), ["shapes"], None),
        (seen(compiles=7), ["shapes"], None),
        (seen(wait=0.002, again=0.005), ["shapes", "input"], "num_workers=1"),
        (
            seen(threads=32, thread_times=[ThreadTime(32, 0.01), ThreadTime(4, 0.001)]),
            ["threads"],
            "torch.set_num_threads(4)",
        ),
        (seen(gpu_busy_seconds=0.006, **gpu(sync=Reads(0.01, 0.006, READS))), ["sync"], None),
        # The host waits at the read, but for a GPU that is busy all the time.
        (seen(gpu_busy_seconds=0.0098, **gpu(sync=Reads(0.01, 0.009, READS))), [], None),
        (
            seen(**gpu(transfer=Copies(0.6, 0.8, []))),
            ["transfer"],
            "pin_memory=True",
        ),
        # The host waits, but the GPU is busy meanwhile: with no loader, a step takes as long.
        (seen(wait=0.005, replay_times=[ReplayTime(0.015, 0.015)] * 9, **gpu()), [], None),
    ],
)
def test_causes_and_the_first_candidate(job, kinds, change):
    causes, fixes = weighed(job)
    assert [cause.kind for cause in causes] == kinds
    assert [fix.change for fix in fixes][:1] == [change] * bool(change)


def test_a_cause_is_at_the_busiest_line_of_the_busiest_function():
    (cause,), _ = weighed(seen(wait=0.01))
    assert (str(cause.where), cause.share) == ("a.py:8 decode", pytest.approx(0.5))


def test_drift_is_not_blamed_on_the_input_of_a_job_that_has_a_thread_and_no_loader():
    nothing = dict.fromkeys(("loader", "in_process", "in_a_worker"))
    job = seen(**nothing, background=True, lines=[], replay_times=[ReplayTime(0.007, 0.007)] * 9)
    assert weighed(job) == ([], [])


def test_time_in_a_library_is_put_at_the_users_loader():
    lines = [LineTime("thread", Location("/b.py", 2, "get", in_library=True), 1, "Table.get")]
    (cause,), _ = weighed(seen(wait=0.01, lines=lines))
    assert str(cause.where) == "job.py:9 main" and "spent in Table.get" in cause.evidence


def test_a_stream_is_offered_one_worker_too():
    job = seen(wait=0.04, loader=LOADER._replace(iterable=True))
    offered = [fix.outside for fix in weighed(job)[1]]
    assert offered[0]["num_workers"] > 1 and offered[-1]["num_workers"] == 1


def test_a_pipeline_lies_between_full_overlap_and_none_and_depth_never_hurts():
    rng = random.Random(0)
    for _ in range(50):
        loads, compute, workers = (
            [rng.expovariate(1) for _ in range(20)],
            rng.random(),
            rng.randint(1, 4),
        )
        shallow, deep = (
            arrangement.pipeline_seconds(loads, compute, workers, d, 40, 0) for d in (2, 8)
        )
        mean = sum(loads) / len(loads)
        assert max(compute, mean / workers) <= deep <= shallow <= compute + mean + 1e-9
