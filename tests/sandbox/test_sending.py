"""Whole commands on jobs that send. Services are mocks on loopback, and time is on a fake clock."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from accounts import account  # noqa: F401
from services import services  # noqa: F401
from slowbook import Arm, compare, trace
from slowbook.worker.process import scratch
from support import ROOT, command, findings, slowbook

# ruff: noqa: F811
FAKE_CLOCK = {"PYTHONPATH": str(ROOT / "tests/fake_clock")}
each_level = pytest.mark.parametrize(
    "account", ["user", "user/landlock", "user/python"], indirect=True
)
OPENING = """
import torch, urllib.request
from clock import spend
from torch.utils.data import DataLoader, IterableDataset
weight = torch.ones(1, requires_grad=True)
def train(batch):
    loss = spend(0.01) or (weight * batch).sum()
    loss.backward()
def upload(name):
    urllib.request.urlopen(urllib.request.Request(f"{HTTP}/{name}", b"weights", method="PUT"))
"""
LONG_EPOCH = """
for batch in DataLoader(range(10**6)):
    train(batch)
upload("release.pt")
"""
STREAMING = """
class Rows(IterableDataset):
    def __iter__(self):
        while True:
            yield from map(float, urllib.request.urlopen(HTTP + "/rows"))
for batch in DataLoader(Rows(), 4, num_workers=1):
    train(batch)
"""
EVERY = """
for step, batch in enumerate(DataLoader(range(10**6)), 1):
    train(batch)
    if step % {} == 0:
        upload(step)
"""


def write(services, loop):
    Path("train.py").write_text(services.names + OPENING + loop)


def run(account, *arguments):
    done = account.run(*command(*arguments, "--device", "cpu", "--json"), env=FAKE_CLOCK)
    return done, findings(done)[0]


def caveat(finding, code):
    return next((each["text"] for each in finding["caveats"] if each["code"] == code), "")


@each_level
@pytest.mark.matrix
def test_an_epoch_that_ends_with_an_upload_never_makes_it(account, services):
    write(services, LONG_EPOCH)
    done, finding = run(account, "diagnose", "train.py", "--budget", 4)
    assert done.returncode == 0 and finding["time"] and services.received == []
    is_ended_early = account.level != "python"
    assert ("PUT" in caveat(finding, "unsent")) == is_ended_early


@each_level
@pytest.mark.matrix
def test_a_dataset_is_streamed_by_a_worker(account, services):
    write(services, STREAMING)
    done, finding = run(account, "compare", "train.py", "train.py", "--steps", 120, "--budget", 1)
    assert done.returncode == 0 and finding["comparisons"][0]["time_ratio"] == pytest.approx(1)
    assert set(services.received) == {"GET /rows"} and not caveat(finding, "unsent")


def test_a_job_that_sends_at_once_is_stopped_at_its_first_start(fake_clock, services):
    write(services, EVERY.format(3))
    done = slowbook("compare", "train.py", "train.py", "--json")
    assert done.returncode and "--allow-network" in done.stderr and "train.py:11" in done.stderr
    assert services.http[7:] in done.stderr and services.received == []
    assert not list(Path("runs").glob("*/experiments/*/trial-*"))


def test_a_job_that_sends_later_is_measured_up_to_there(fake_clock, open_run, services):
    open_run({"quick": True})
    write(services, EVERY.format(40))
    result = compare(Arm("train.py", "a"), Arm("train.py", "b"), steps=50, warmup=1)
    assert result.frame.time_ratio[0] == pytest.approx(1) and services.received == []
    assert "train.py:11" in caveat({"caveats": result.caveats()}, "unsent")


def test_with_the_flag_an_epoch_is_not_ended_early(fake_clock, services):
    write(services, 'upload("started")' + LONG_EPOCH)
    done = slowbook("diagnose", "train.py", "--allow-network", "--budget", 4, "--device", "cpu")
    assert done.returncode == 0 and set(services.received) == {"PUT /started"}


def test_ranks_reach_one_another_and_nothing_else(fake_clock, open_run, services):
    open_run()
    joining = "torch.distributed.init_process_group('gloo')\ntorch.distributed.barrier()\n"
    write(services, joining + EVERY.format(40))
    assert len(trace(Arm("torchrun --nproc-per-node 2 train.py"), steps=50).steps) == 50
    assert services.received == []


def test_the_trainer_runs_without_its_uploads(open_run, services, monkeypatch):
    pytest.importorskip("transformers")
    from test_frameworks import TRAINER

    monkeypatch.setenv("HF_ENDPOINT", services.http)
    open_run()
    pushing = "use_cpu=True, push_to_hub=True, hub_model_id='a/b', hub_token='made-up'"
    Path("train.py").write_text(TRAINER.replace("use_cpu=True", pushing))
    assert len(trace(Arm("train.py"), steps=8).steps) == 8 and services.changes == []


def test_a_tracker_is_off_even_if_the_script_asks_for_it():
    Path("wandb.py").write_text("import types\ninit = types.SimpleNamespace")
    Path("mlflow.py").write_text("def set_tracking_uri(uri): return uri")
    Path("artifacts/rows:v3").mkdir(parents=True)
    source = """if True:
        from slowbook_sandbox.inside import trackers
        import wandb
        trackers.switch_off()
        import json, mlflow
        run = wandb.init(mode="online")
        folder = run.use_artifact("team/project/rows:latest").download()
        print(json.dumps([run.mode, folder, mlflow.set_tracking_uri("https://a.invalid")[:5]]))
    """
    env = os.environ | {scratch.VARIABLE: os.getcwd()}
    printed = subprocess.check_output([sys.executable, "-c", source], env=env)
    assert json.loads(printed) == ["disabled", os.path.abspath("artifacts/rows:v3"), "file:"]


@pytest.mark.slow
def test_a_regression_check_does_not_pass_an_upload_that_only_a_dry_run_comes_to(
    fake_clock, services
):
    write(services, LONG_EPOCH.replace('upload("release.pt")', ""))
    Path("train.py").rename("before.py")
    write(services, LONG_EPOCH)
    done = slowbook("compare", "before.py", "train.py", "--fail-if-slower", 5)
    assert done.returncode == 1 and "PUT" in done.stderr and services.received == []
