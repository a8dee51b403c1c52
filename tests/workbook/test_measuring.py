"""The instruments, on real processes. Nothing here depends on how fast they run."""

import itertools
import json
import re
from pathlib import Path

import pytest

from slowbook import (
    Arm,
    BadInput,
    WorkloadError,
    compare,
    profile,
    same_work,
    sweep,
    trace,
    try_step,
)
from slowbook.book import kernel
from slowbook.book.session import active
from slowbook.measure.stopping import StoppingStatus, TimeAllowance
from support import COUNTING, has_ended

LOADER = """
import os, torch
def build(device, num_workers=0):
    options = {"collate_fn": lambda _: os.getpid(), "num_workers": num_workers}
    loader = torch.utils.data.DataLoader(range(99), **options)
    return loader, lambda pid: {"loader": pid}
"""
TWO_ARMS = Arm("work", "a"), Arm("work", "b")


def measure(settled_at):
    def standing(so_far):
        settled = len(so_far.counted_rounds) >= settled_at
        return StoppingStatus(decided=settled, precise=settled)

    allowance = TimeAllowance(600, 600, 600)
    return active()[0].bench.compare("test", TWO_ARMS, allowance, standing, steps=8, warmup=1)


def test_pairs_are_new_processes_that_share_a_seed_and_are_interleaved(open_run):
    open_run(work=COUNTING)
    experiment = measure(settled_at=7)
    assert (experiment.method, experiment.counted_rounds) == ("turns", [1, 2, 3, 4, 5, 6, 7])
    signals = {(t.round, t.arm): t.windows[0].signals[0] for t in experiment.trials}
    assert len({signal["pid"] for signal in signals.values()}) == 16
    assert all(has_ended(signal["pid"]) for signal in signals.values())
    assert all(signals[n, "a"]["seed"] == signals[n, "b"]["seed"] == n for n in range(8))
    pair = [trial for trial in experiment.trials if trial.round == 1]
    order = sorted((window.start[0], trial.arm) for trial in pair for window in trial.windows)
    assert len(list(itertools.groupby(arm for _, arm in order))) >= 5


def test_every_completed_pair_counts_when_time_ends(open_run):
    bench, seconds = open_run(work=COUNTING)._state.bench, itertools.count(0, 1e-6)
    stored = lambda: len(list(Path("runs").glob("*/experiments/*/trial-*")))  # noqa: E731
    bench.clock = lambda: 10**6 if stored() >= 12 else next(seconds)
    experiment = measure(settled_at=99)
    assert experiment.counted_rounds == [1, 2, 3, 4, 5] and experiment.trials[-1].round == 5


def test_loader_workers_are_noticed_and_end_with_their_trial(open_run):
    open_run({"quick": True}, work=LOADER)
    result = compare(Arm("work"), Arm("work", num_workers=1), steps=4)
    assert [trial.background for trial in result.counted()] == [False, True]
    assert all(has_ended(int(pid)) for pid in result.steps.loader)


def test_measuring_again_uses_the_edit_and_keeps_earlier_trials(open_run):
    run = open_run({"quick": True}, work=COUNTING)
    compare(*TWO_ARMS, name="same", steps=2).per("item")
    kernel.write_workload(run._state.run, "work", COUNTING.replace("batch_size=4", "batch_size=9"))
    assert "edited after" in repr(run.conclude())
    assert set(compare(*TWO_ARMS, name="same", steps=2).steps["size"]) == {9}
    assert "edited after" not in repr(run.conclude())
    a_step, an_item = run._state.run.read("finding.json")["comparisons"]
    assert (a_step["id"], an_item["id"]) == ("same", "same per item")
    assert a_step["baseline_seconds"] == pytest.approx(9 * an_item["baseline_seconds"])
    assert len(list(run._state.run.folder.glob("experiments/*/trial-001.json"))) == 2


def test_a_sweep_crosses_arms_with_settings(open_run):
    open_run(work=COUNTING)
    frame = sweep(*TWO_ARMS, over={"batch_size": [1, 2]}, trials=2, steps=3, budget=600).frame
    assert frame.groupby(["batch_size", "arm"]).size().tolist() == [2, 2, 2, 2]
    assert set(frame.query("arm == 'a'").time_ratio) == {1}


def test_same_work_tells_same_from_different(open_run):
    open_run(work=COUNTING)
    frame = same_work(*TWO_ARMS, Arm("work", offset=1)).frame
    assert frame.same_samples.tolist() == frame.same_outputs.tolist() == [True, False]


def test_a_profile_counts_operators(open_run):
    open_run(work=COUNTING)
    assert profile(Arm("work")).frame.set_index("name").calls["aten::mul"] == 1


def test_an_arm_has_its_own_variables_and_their_values_are_not_stored(open_run):
    source = "import os\ndef build(device): return [1], lambda _: print(len(os.environ['TOKEN']))"
    run = open_run(work=source)
    assert trace(Arm("work", env={"TOKEN": "hunter2"}), steps=1).frame.output[0] == "7\n"
    assert not any("hunter2" in path.read_text() for path in run._state.run.folder.rglob("*.json"))


def test_a_file_imports_its_neighbours(open_run, capsys):
    open_run()
    Path("my code").mkdir()
    Path("my code/helper.py").write_text("WORD = 'from next door'")
    Path("my code/job.py").write_text("import helper\ndef make(d): return [helper.WORD], print")
    try_step(Arm("my code/job.py:make"))
    assert "from next door" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def build(device):\n    return [1], lambda b: 1 / 0", r"(?s)work.py\", line 3.*ZeroDiv"),
        ("def build(:", "SyntaxError"),
        ("def build(device): return 3", r"returned one int.*\(batches, step\)"),
        ("def build(device): return [], print", "batches are empty"),
        ("import sys\nsys.exit(0)", "must not exit"),
        ("import os\nos._exit(0)", "exited with code 0"),
        ("import os\nos.kill(os.getpid(), 9)", "was killed"),
        ("input()", "EOFError"),
    ],
)
def test_a_broken_workload_is_explained(open_run, source, message):
    open_run(work=source)
    with pytest.raises(WorkloadError, match=message) as raised:
        try_step(Arm("work"))
    assert "/worker/" not in str(raised.value)


def test_a_hang_is_stopped_and_located(open_run):
    run = open_run(
        work="import os, threading\nprint('pid', os.getpid(), flush=True)\nthreading.Event().wait()"
    )
    run._state.bench.patience_seconds = 2
    with pytest.raises(WorkloadError, match=r"(?s)finished no step.*work.py\", line 4") as raised:
        try_step(Arm("work"))
    assert has_ended(int(re.search(r"pid (\d+)", str(raised.value))[1]))


def test_misspelt_names_get_the_nearest(open_run):
    open_run(work=COUNTING)
    with pytest.raises(BadInput, match="Did you mean batch_size"):
        try_step(Arm("work", batchsize=2))
    with pytest.raises(BadInput, match="Did you mean work"):
        try_step(Arm("wrok"))


def test_a_run_that_never_concludes_does_not_pass_for_finished(open_run):
    open_run()
    (path,) = Path("runs").glob("*/finding.json")
    assert json.loads(path.read_text())["status"] == "interrupted"
