"""The whole path on which a fix is confirmed, with no `quick`. Jobs spend time on a fake clock."""

import shutil
import subprocess
from pathlib import Path

import pytest

from slowbook import Arm
from slowbook.book import session
from support import COMMON, ROOT, findings, profiled, slowbook

pytestmark = pytest.mark.usefixtures("fake_clock")

SLOW_LOADER = """
import torch
from clock import spend
def read(rows):
    spend(0.1)
    return torch.tensor(rows)
loader = torch.utils.data.DataLoader(range(9999), collate_fn=read)
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
def step(batch):
    loss = spend(0.15) or (weight * batch).sum()
    loss.backward()
    optimizer.step()
def build(device):
    return loader, step
if __name__ == "__main__":
    for batch in loader:
        step(batch)
"""


def diagnosed(source, target="train.py"):
    Path("train.py").write_text(source)
    done = slowbook("diagnose", target, "--device", "cpu", "--json")
    assert done.returncode == 0, done.stderr
    return findings(done)[0]


@pytest.mark.parametrize("target", ["train.py", "train.py:build"])
@pytest.mark.slow
def test_a_fix_is_tested_confirmed_and_advised(target):
    finding = diagnosed(SLOW_LOADER, target)
    cause, (fix,) = finding["causes"][0], finding["fixes"]
    assert (cause["kind"], cause["share"]) == ("input", pytest.approx(0.4, abs=0.01))
    assert (fix["change"], fix["same_samples"]) == ("num_workers=1", True)
    assert fix["time_ratio"] == pytest.approx(0.6, abs=0.001) and fix["high"] < 0.95
    assert fix["predicted_time_ratio"] is None
    assert "Pass num_workers=1 to the DataLoader at train.py:7 <module>." in finding["advice"]
    assert finding["details"]["candidates"][0]["screened_time_ratio"] == pytest.approx(0.6)
    assert "1.67× faster" in Path(finding["report"]).read_text()
    assert (fix["changes"], fix["in_patch"]) == ("nothing", True)
    assert "num_workers=1" in finding["patch"] and "risk" not in fix
    said = " ".join(finding["details"]["conclusions"])
    assert f"No difference was found in a dry run of {12 if 'build' in target else 3} steps" in said


@pytest.mark.slow
def test_a_fix_that_gains_nothing_when_tried_is_not_advised():
    # With a worker, the step itself is slower by all that the worker saves.
    slower = "spend(0.15 + 0.1 * started_with_workers)"
    source = SLOW_LOADER.replace("spend(0.15)", slower)
    # Only the patched source shows it, so it passes the screening.
    finding = diagnosed(
        source.replace("weight =", "started_with_workers = loader.num_workers\nweight =")
    )
    assert finding["details"]["confirmation"]["time_ratio"] == pytest.approx(1)
    assert not finding["fixes"] and "Pass num_workers" not in finding["advice"]
    assert "so it is not advised" in " ".join(finding["details"]["conclusions"])
    assert finding["patch"] is None and not Path(finding["run"], "fix.patch").exists()


TWO_FAULTS = """
import argparse, torch
from clock import spend
parser = argparse.ArgumentParser()
parser.add_argument("-j", "--jobs", type=int, default=0)
def read(rows):
    spend(0.1)
    return torch.tensor(rows)
args = parser.parse_args()
loader = torch.utils.data.DataLoader(range(9999), num_workers=args.jobs, collate_fn=read)
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
torch.autograd.set_detect_anomaly(True)
for batch in loader:
    loss = spend(0.1 + 0.2 * torch.is_anomaly_enabled()) or (weight * batch).sum()
    loss.backward()
    optimizer.step()
"""


def test_the_patch_applies_and_a_fix_with_a_risk_is_measured_on_top_of_it():
    source = TWO_FAULTS + "    if loss.item() > 1e30: loader.dataset.level = 2\n"
    finding = diagnosed(source)
    found = [(fix["change"], fix["time_ratio"], fix["in_patch"]) for fix in finding["fixes"]]
    half = pytest.approx(0.5, abs=0.001)
    assert "the code at train.py:18 <module> did not run" in finding["fixes"][1]["risk"]
    assert found == [("anomaly detection off", half, True), ("num_workers=1", half, False)]
    assert finding["comparisons"][-1]["candidate"] == "num_workers=1, on top of the patch"
    assert finding["details"]["flags"] == []
    assert "--jobs 1" in finding["details"]["suggested_fixes"][0]["text"]
    assert Path("train.py").read_text() == source
    assert Path(finding["run"], "fix.patch").read_text() == finding["patch"]
    command = finding["advice"].partition("Apply it with: ")[2].splitlines()[0]
    subprocess.run(command, shell=True, check=True)
    assert Path("train.py").read_text() == source.replace("anomaly(True)", "anomaly(False)")


@pytest.mark.slow
def test_fixes_are_combined_and_a_value_from_an_argument_gets_a_flag():
    source = TWO_FAULTS.replace(
        '"-j", "--jobs", type=int, default=0', '"--threads", type=int, default=8'
    )
    source = source.replace("num_workers=args.jobs, collate_fn=read", "1")
    source = source.replace("weight =", "torch.set_num_threads(args.threads)\nweight =")
    finding = diagnosed(
        source.replace("spend(0.1 +", "spend(0.1 + 0.1 * (torch.get_num_threads() > 2) +")
    )
    together, anomaly, threads = finding["fixes"]
    assert together["change"] == f"anomaly detection off; {threads['change']}"
    assert [fix["time_ratio"] for fix in finding["fixes"]] == pytest.approx(
        [0.25, 0.5, 0.5], abs=0.001
    )
    assert (anomaly["in_patch"], threads["in_patch"]) == (True, False)
    assert finding["details"]["flags"][0] == "--threads" and "--threads" in finding["advice"]


@pytest.mark.parametrize(
    "fault, said, kept",
    [
        ("(2 - torch.is_anomaly_enabled())", "it changes the training", "num_workers=1"),
        (
            "(1 // (1 - loader.num_workers))",
            "failed with it: ZeroDivision",
            "anomaly detection off",
        ),
    ],
)
@pytest.mark.slow
def test_a_fix_that_changes_the_training_or_fails_is_left_out(fault, said, kept):
    finding = diagnosed(TWO_FAULTS.replace("(weight * batch)", f"(weight * {fault} * batch)"))
    assert [fix["change"] for fix in finding["fixes"]] == [kept]
    assert said in Path(finding["report"]).read_text()


def test_a_part_that_was_timed_once_widens_the_interval_of_the_whole_run():
    finding = diagnosed(
        TWO_FAULTS.replace("range(9999)", "range(200)").replace("    spend(0.1)\n", "")
        + "spend(60 * torch.is_anomaly_enabled())\n"
    )
    (fix,) = finding["fixes"]
    assert fix["time_ratio"] == pytest.approx(20 / 120, abs=0.01)
    assert fix["high"] > (20 + 0.3 * 60) / 120


CHATTY = """
import torch
from clock import spend
def announce(text):
    return text
model = torch.nn.Linear(1, 1)
model.register_forward_hook(lambda *_: spend(0.1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(torch.ones(9999, 1)):
    model(batch).backward()
    optimizer.step()
    announce(spend(0.3))
"""


@pytest.fixture
def one_more_cause(monkeypatch, tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    for folder in ("lib", "addons", "notebooks"):
        shutil.copytree(ROOT / folder, copy / folder)
    for name, folder in (("chatty_cause", "causes/kinds"), ("chatty_fix", "fixes/kinds")):
        shutil.copy(ROOT / f"tests/fixtures/{name}.py", copy / "addons/slowbook_diagnose" / folder)
    monkeypatch.setenv("PYTHONPATH", str(copy / "lib"), prepend=":")


@pytest.mark.slow
def test_a_cause_and_a_fix_in_one_new_file_each_are_found_tried_and_reported(one_more_cause):
    finding = diagnosed(CHATTY)
    cause, (fix,) = finding["causes"][0], finding["fixes"]
    assert (cause["kind"], cause["where"]) == ("chatty", "train.py:12 <module>")
    assert fix["step_time_ratio"] == pytest.approx(0.25)
    page = Path(finding["report"]).read_text()
    assert "announcing each step takes 75% of the time" in page
    assert "-    announce(spend(0.3))" in page


@pytest.mark.slow
def test_an_unsafe_fix_is_named_with_its_reason_and_never_tried():
    finding = diagnosed(
        SLOW_LOADER.replace("    spend(0.1)", "    spend(0.1); seen.append(1)").replace(
            "def read", "seen = []\ndef read"
        )
    )
    assert not finding["fixes"] and not finding["comparisons"]
    assert any("not safe here: a fetch changes seen" in each["text"] for each in finding["caveats"])


@pytest.mark.slow
def test_spawned_workers_run_the_patched_source_and_not_a_copy_of_the_jobs_memory():
    source = SLOW_LOADER.replace("torch.tensor(rows)", "torch.tensor(rows) * SCALE").replace(
        "def read", "SCALE = 1\ndef read"
    )
    setting = "    torch.multiprocessing.set_start_method('spawn'); SCALE = 5\n    for batch"
    finding = diagnosed(source.replace("    for batch", setting))
    assert finding["patch"] is None
    assert any("at step 2, the samples differ" in each["text"] for each in finding["caveats"])


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("changes", "risk"),
    [
        (
            {"    for batch in loader:": "  while True:\n    for batch in loader:"},
            "end",
        ),
        ({"    spend(0.1)": "    spend(0.1); keep(300 << 20)"}, "peak memory"),
    ],
    ids=["no end", "memory"],
)
def test_a_gain_that_stays_out_of_the_patch_is_suggested_with_its_diff(changes, risk):
    keeping = """import sys
def keep(size):
    if torch.utils.data.get_worker_info(): sys.kept = getattr(sys, "kept", None) or b"x" * size
def read"""
    source = SLOW_LOADER.replace("def read", keeping).replace(*next(iter(changes.items())))
    finding = diagnosed(source)
    (fix,) = finding["fixes"]
    assert (fix["in_patch"], finding["patch"]) == (False, None)
    assert fix["high"] < 1 and risk in fix["risk"]
    subprocess.run(["git", "apply"], input=fix["diff"], text=True, check=True)
    assert "num_workers=1" in Path("train.py").read_text()
    assert "num_workers=1)" in Path(finding["report"]).read_text()


def test_a_cause_has_its_share_of_the_whole_run_and_the_start_up_is_one():
    source = SLOW_LOADER.replace("9999", "400").replace("weight =", "spend(300)\nweight =")
    Path("train.py").write_text(source)
    session.start("example", COMMON | {"budget": 60.0})
    found = profiled(Arm("train.py"), 5)
    causes = [(each["kind"], each["share"], each["where"]) for each in found.causes]
    assert causes == [
        ("startup", pytest.approx(0.75, abs=0.01), "train.py:8 <module>"),
        ("input", pytest.approx(0.1, abs=0.01), "train.py:5 read"),
    ]
    assert found.facts["whole_run"]["seconds"] == pytest.approx(400, rel=0.01)


def test_a_confirmed_fix_that_cannot_be_written_says_why_there_is_no_patch():
    source = TWO_FAULTS.replace("    spend(0.1)\n", "").replace(
        "torch.autograd.set_detect_anomaly(True)",
        "switch = torch.autograd.set_detect_anomaly\nswitch(True)",
    )
    finding = diagnosed(source)
    assert [(fix["change"], fix["in_patch"]) for fix in finding["fixes"]] == [
        ("anomaly detection off", False)
    ]
    assert finding["patch"] is None
    said = finding["details"]["conclusions"]
    assert "No patch, because slowbook cannot write the fix that it confirmed." in said
