"""Comparisons, notebooks and reports, in real processes that have the stand-in GPU."""

import sys
from pathlib import Path

import pytest

from slowbook import Arm, compare, profile, same_work, trace
from slowbook.book import session
from slowbook_diagnose.fixes.kinds import lower_precision
from slowbook_diagnose.training.check import TrainingCheck
from support import ROOT, profiled, slowbook
from test_notebooks import WORKBOOK, run_quickly

QUEUEING = """
from fake_gpu import gpu
def build(device, hungry=False):
    if hungry:
        gpu.fill_memory()
    gpu.launch(1, "build")
    return [0], lambda batch: gpu.launch(1, "step")
"""
CHOOSING = """
import sys, torch
from fake_gpu import gpu
on_gpu = sys.argv[1] == "cuda"
on_gpu and gpu.open_context()
weight = torch.ones(1, requires_grad=True)
for batch in torch.utils.data.DataLoader(range(10**6)):
    (weight * batch).backward()
"""


@pytest.fixture(autouse=True)
def stand_in(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"), prepend=":")
    monkeypatch.setenv("FAKE_GPU_FOLDER", str(tmp_path))
    session.SHARED.close()
    yield
    session.SHARED.close()


@pytest.fixture
def measure(open_run):
    def measure_(**settings):
        open_run({"device": "auto", "quick": True}, work=QUEUEING)
        return compare(
            Arm("work", "a", **settings), Arm("work", "b", **settings), steps=8, warmup=1
        )

    return measure_


def test_one_arms_work_has_ended_before_the_others_turn(measure):
    assert measure().frame.method[0] == "turns"
    unfinished, steps = set(), 0
    for pid, what in map(str.split, Path("journal").read_text().splitlines()):
        if what == "step":
            steps += 1
            assert unfinished <= {pid}
        (unfinished.discard if what == "idle" else unfinished.add)(pid)
    assert steps >= 16


def test_no_parent_initializes_cuda_before_forking(measure):
    # The stand-in raises in a fork of a process that has so much as asked whether CUDA is there.
    trials = measure().experiment.trials
    assert [trial.facts.device.name for trial in trials] == ["Stand-in GPU"] * 4


def test_running_out_of_memory_falls_back_to_whole_runs(measure):
    result = measure(hungry=True)
    assert result.frame.method[0] == "whole" and "could not share" in repr(result)


def test_arms_too_large_to_share_the_gpu_do_not_try(measure, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_RESERVED_GIB", "45")
    assert "do not fit in the GPU's free memory" in repr(measure())


def test_memory_that_other_jobs_hold_is_not_counted_on(measure, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_FREE_GIB", "2")
    assert "do not fit in the GPU's free memory" in repr(measure())


def test_arms_build_one_after_the_other(open_run):
    # The first to build waits for the other to begin, which it never does while they are serial.
    source = """
    import time
    from fake_gpu import gpu
    def build(device):
        gpu.note("begins")
        for _ in range(50):
            lines = gpu.journal()
            if lines.count("begins") - lines.count("built") > 1:
                break
            time.sleep(0.01)
        gpu.note("built")
        return [0], lambda batch: gpu.launch(1, "step")
    """
    open_run({"device": "auto", "quick": True}, work=source)
    assert compare(Arm("work", "a"), Arm("work", "b"), steps=4).frame.method[0] == "turns"
    notes = [word for word in Path("journal").read_text().split() if word in ("begins", "built")]
    assert notes == ["begins", "built"] * 4


def test_a_context_and_a_first_step_that_take_time_are_counted(open_run, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_CONTEXT_SECONDS", "0.5")
    source = "import torch\ndef build(device): return [torch.ones(2, 2)], lambda x: x @ x"
    open_run({"device": "auto", "quick": True}, work=source)
    trials = compare(Arm("work", "a"), Arm("work", "b"), steps=4).experiment.trials
    assert all(trial.fixed_seconds >= 1 for trial in trials)


@pytest.mark.slow
def test_a_script_on_the_gpu_is_compared_with_one_on_the_cpu(open_run):
    Path("job.py").write_text(CHOOSING)
    open_run({"device": "auto", "quick": True})
    result = compare(Arm("job.py cuda"), Arm("job.py cpu"), steps=4)
    assert [trial.on_gpu for trial in result.counted()] == [True, False]
    assert "One variant ran on the GPU and another on the CPU" in repr(result)


def test_an_exclusive_gpu_is_measured_in_whole_runs(measure, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_EXCLUSIVE", "announced")
    assert "one process at a time" in repr(measure())


def test_an_exclusive_gpu_that_does_not_say_so_falls_back(measure, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_EXCLUSIVE", "silently")
    assert measure().frame.method[0] == "whole"


def test_only_real_throttling_is_a_caveat(measure, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_THROTTLE", "0x24")
    assert "lowered its clocks" in repr(measure())


@pytest.mark.parametrize("name", WORKBOOK)
@pytest.mark.matrix
def test_every_notebook_runs_its_gpu_cells(name):
    two = ["-p", "interpreters", f"{sys.executable},{sys.executable}"]
    finding, page = run_quickly(name, "--device", "cuda", *two * (name == "version_slowdown"))
    assert finding["device"] == {"type": "cuda", "name": "Stand-in GPU"}
    assert finding["outcome"] == "inconclusive"
    assert not any("need" in each["why"] for each in finding["not_run"])
    assert "throttled" not in {caveat["code"] for caveat in finding["caveats"]}
    for shown in ("GPU busy", "3.0 GiB", "power cap", "1410 MHz", "580.65", "350 W"):
        assert shown in page


@pytest.mark.slow
def test_doctor_shows_the_card_and_notices_that_its_clock_is_not_real():
    done = slowbook("run", "doctor", "--device", "cuda", "--quick", "--budget", 2)
    assert done.returncode == 0, done.stderr
    for shown in ("Driver: 580.65", "Other processes on the GPU: 2", "GPU clock: FAILED"):
        assert shown in done.stdout


def test_a_profile_that_shows_no_kernels_is_repeated_with_each_one_waited_for(open_run):
    open_run(
        {"device": "auto"}, work="def build(device): return [0], lambda batch: None", seen=QUEUEING
    )
    blind, seeing = (profile(Arm(name), steps=1).experiment.arms[0] for name in ("work", "seen"))
    assert (blind.env, seeing.env) == ({"CUDA_LAUNCH_BLOCKING": "1"}, {})


WAITING = """
import time, torch
from fake_gpu import gpu
def build(device):
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    def step(batch):
        (weight * batch).sum().backward()
        gpu.launch(0.02)
        torch.cuda.synchronize()
        optimizer.step()
    return torch.utils.data.DataLoader(torch.ones(9999, 4)), step
"""


def test_a_live_job_is_accounted_for_from_its_trace(open_run, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_CONTEXT_SECONDS", "0.01")
    open_run({"device": "auto"}, work=WAITING)
    found = profiled(Arm("work"), 1)
    traced = found.measured.breakdown.traced
    assert not found.left_out and traced.device == "Stand-in GPU"
    assert (
        traced.counts["launches"] == pytest.approx(1, abs=0.2) and traced.counts["waits for sync"]
    )
    assert found.measured.gpu_busy_seconds == pytest.approx(0.02, rel=0.2)  # as it was queued


CAPTURING = """
import torch
from fake_gpu import gpu
gpu.open_context()
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
graph = torch.cuda.CUDAGraph()
graph.capture_begin(); weight.sum().backward(); optimizer.step(); graph.capture_end()
for step in range(1000):
    graph.replay()
"""


def test_a_captured_graph_is_not_waited_for_and_each_replay_is_a_step(open_run):
    Path("job.py").write_text(CAPTURING)
    open_run({"device": "auto"})
    assert trace(Arm("job.py"), steps=5).counted()[0].steps == 5
    assert Path("journal").read_text().count("graph") == 6


VALIDATING = """
import torch
from fake_gpu import gpu
from torch.utils.data import DataLoader
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = torch.arange(40.0).view(10, 4) / 40
gpu.open_context()
gpu.copy_seconds = 0
for epoch in range(3):
    for batch in DataLoader(rows):
        optimizer.zero_grad()
        model(batch.to("cuda")).square().sum().backward()
        optimizer.step()
    with torch.no_grad():
        outputs = [model(batch.to("cuda")) for batch in DataLoader(rows[:5])]
"""


def test_a_full_run_keeps_the_queued_time_that_its_recording_waits_for(open_run, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_OPERATOR_SECONDS", "0.01")
    Path("job.py").write_text(VALIDATING)
    bench = open_run({"device": "auto", "budget": 300.0})._state.bench
    run = TrainingCheck(bench, Arm("job.py"), 1.0).original
    whole = sum(step.seconds for step in run.times) + run.end_seconds
    assert whole == pytest.approx(3 * (10 * 2 + 5) * 0.01)
    assert sum(step.validation for step in run.times) == pytest.approx(2 * 5 * 0.01, abs=0.021)


def test_kernels_that_do_not_repeat_are_no_difference_in_training(open_run, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_OPERATOR_SECONDS", "0.01")
    Path("job.py").write_text(VALIDATING)
    Path("twin.py").write_text(VALIDATING + "\n")
    open_run({"device": "auto", "budget": 300.0})
    (check,) = same_work(Arm("job.py"), Arm("twin.py"), steps=16).checks()
    assert check["same_outputs"] and check["changes"] == "nothing", check["why"]


MULTIPLYING = """
import torch
def build(device):
    model = torch.nn.Linear(512, 512)
    return [torch.ones(512, 512)], lambda batch: model(batch).sum().backward()
"""


def test_a_card_without_bfloat16_is_offered_float16(open_run, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_CAPABILITY", "7.5")
    open_run({"device": "auto"}, work=MULTIPLYING)
    measured = profiled(Arm("work"), 1).measured
    monkeypatch.setattr(lower_precision, "LEAST_SHARE", 0)
    assert [fix.change for fix in lower_precision.propose(measured, {})] == ["float16"]
