"""The rules, on made-up observations; and the notebook, on real jobs."""

import json
import random
from pathlib import Path

import pytest

from slowbook.explain import diagnosis, remedies
from support import ROOT, findings, slowbook

LOADER = {"num_workers": 0, "persistent_workers": False, "prefetch_factor": 2}
LOADER |= {"pin_memory": False, "iterable": False, "made_at": "job.py:9 main"}


def seen(wait=0.0, restart=0.0, again=0.01, load=None, workers=0, compiles=0, **changes):
    """A step of 10 ms, in epochs of ten."""
    rows = [
        {"wait": wait + restart * (n % 10 == 0), "step": 0.01 + 0.1 * (0 < n - 5 <= compiles)}
        | {"restart": n % 10 == 0, "new_epoch": n % 10 == 0, "shapes": n * (again < 0.01)}
        | {"compiles": max(0, min(n - 5, compiles))}
        for n in range(44)
    ]
    load = (wait if load is None else load) or 1e-5
    data = {"first": rows[0], "warmup": rows[1:4], "rows": rows[4:], "epoch_steps": 10}
    data |= {"batches_a_step": 1, "background": workers > 0, "dataset_is_changed": False}
    data |= {"threads": 1, "threads_set_at": None, "cores": 4, "on_gpu": False, "operators": []}
    data |= {"cudnn_benchmark": False, "sights": [[0.01, again]] * 9, "variants": {}}
    data |= {"loader": LOADER | {"num_workers": workers}}
    data["lines"] = {"wait": {"a.py:1 read": 3, "a.py:7 decode": 2, "a.py:8 decode": 2.5}}
    data["in_process"] = {"seconds": [load], "cpu_seconds": load, "start_seconds": load}
    data["in_a_worker"] = {"seconds": [load], "cpu_seconds": 1e-5, "start_seconds": load + restart}
    return diagnosis.Seen(data | changes)


def gpu(**ratios):
    variants = {name.replace("_", " "): ratio for name, ratio in ratios.items()}
    return {"on_gpu": True, "variants": {"as it is": 1} | variants}


@pytest.mark.parametrize(
    ("job", "kinds", "change"),
    [
        (seen(wait=0.0003), ["compute"], None),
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
            seen(threads=32, variants={"as it is": 0.01, "threads=4": 0.001}),
            ["threads"],
            "torch.set_num_threads(4)",
        ),
        (seen(**gpu(on_the_device=1, without_syncs=0.6)), ["sync"], None),
        (
            seen(**gpu(on_the_device=0.6, without_syncs=0.6, pinned=0.8)),
            ["transfer"],
            "pin_memory=True",
        ),
        # The host waits, but the GPU is busy meanwhile: with no loader, a step takes as long.
        (seen(wait=0.005, sights=[[0.015, 0.015]] * 9, **gpu()), ["compute"], None),
    ],
)
def test_causes_and_the_first_candidate(job, kinds, change):
    causes = diagnosis.causes(job)
    assert [cause["kind"] for cause in causes] == kinds
    assert [c["change"] for c in remedies.candidates(job, causes)][:1] == [change] * bool(change)


def test_a_cause_is_at_the_busiest_line_of_the_busiest_function():
    (cause,) = diagnosis.causes(seen(wait=0.01))
    assert (cause["where"], cause["share"]) == ("a.py:8 decode", pytest.approx(0.5))


def test_time_in_a_library_is_put_at_the_users_loader():
    (cause,) = diagnosis.causes(seen(wait=0.01, lines={"wait": {"b.py:2 get (library)": 1}}))
    assert cause["where"] == "job.py:9 main" and "b.py:2 get," in cause["evidence"]


def test_a_stream_is_offered_one_worker_too():
    job = seen(wait=0.04, loader=LOADER | {"iterable": True})
    offered = [each["outside"] for each in remedies.candidates(job, diagnosis.causes(job))]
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
            remedies.pipeline_seconds(loads, compute, workers, d, 40, 0) for d in (2, 8)
        )
        mean = sum(loads) / len(loads)
        assert max(compute, mean / workers) <= deep <= shallow <= compute + mean + 1e-9


def diagnosed(*options):
    done = slowbook("run", "diagnose", "--quick", "--json", "--budget", 6, *options)
    assert done.returncode == 0, done.stderr
    return findings(done)[0], done.stderr


def test_a_line_inside_a_worker_is_named_and_no_fix_is_claimed_without_an_interval():
    Path("train.py").write_text(
        "import time, torch\n"
        "def read(rows):\n"
        "    time.sleep(0.05)  # slow storage\n"
        "    return torch.tensor(rows)\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight], 0.1)\n"
        "for batch in torch.utils.data.DataLoader(range(9999), num_workers=1, collate_fn=read):\n"
        "    (weight * batch).sum().backward()\n"
        "    optimizer.step()\n"
    )
    finding, said = diagnosed("-p", "target", "train.py", "--device", "cpu")
    assert finding["causes"][0]["where"] == "train.py:3 read"
    assert said.startswith("The script is run many times")
    assert finding["details"]["confirmation"] and not finding["fixes"]
    assert list(Path(finding["run"]).glob("experiments/001-*/predictions.json"))


def test_the_gpu_passes_name_the_lines_that_wait(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"), prepend=":")
    monkeypatch.setenv("FAKE_GPU_FOLDER", str(tmp_path))
    Path("job.py").write_text(
        "import torch\n"
        "torch.Tensor.is_cuda = property(lambda tensor: hasattr(tensor, 'ready_at'))\n"
        "def build(device):\n"
        "    def step(batch):\n"
        "        on_device = batch.to(device)\n"
        "        on_device.item()\n"
        "    return torch.utils.data.DataLoader(range(99)), step\n"
    )
    finding, _ = diagnosed("-p", "target", "job.py:build", "--device", "cuda")
    trial = next(Path(finding["run"]).glob("experiments/001-*/trial-001.json"))
    examined = json.loads(trial.read_text())["examined"]
    assert {"on the device", "pinned", "without syncs"} <= set(examined["variants"])
    assert list(examined["lines"]["sync"]) == ["job.py:6 step"]
    assert list(examined["lines"]["transfer"]) == ["job.py:5 step"]
