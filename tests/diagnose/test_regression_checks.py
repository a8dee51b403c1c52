"""A regression check never passes what it did not measure. Jobs spend time on a fake clock."""

import functools
import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from services import services  # noqa: F401
from slowbook import Arm, BadInput, SlowbookError, compare
from slowbook_diagnose.comparing.referee import _time_runs
from slowbook_diagnose.comparing.run_times import RunTimes
from slowbook_diagnose.git.commits import Repository
from slowbook_diagnose.training.inside.records import TrainingRun
from support import findings, slowbook
from test_commits import commit, git, write

# ruff: noqa: F811
TRAIN = """
import torch, urllib.request
from clock import spend
{opening}
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
while True:
    for number, batch in enumerate({batches}, 1):
        model(torch.as_tensor(batch)).sum().backward()
        spend({seconds})
        if number % {accumulated} == 0:
            optimizer.step()
"""


def train(opening="", batches="torch.ones(800, 2).split(8)", seconds=0.01, accumulated=1):
    return {"train.py": TRAIN.format(**locals())}


@pytest.fixture(autouse=True)
def project(empty_folder, fake_clock, monkeypatch):
    Path("lr=0.1/project").mkdir(parents=True)
    monkeypatch.chdir("lr=0.1/project")
    git("init", "--quiet")


def regression_check(commits="HEAD~1,HEAD"):
    options = ["--fail-if-slower", 5, "--steps", 4, "--json", "--device", "cpu"]
    done = slowbook("compare", "train.py", "--git", commits, *options)
    return done, findings(done)[0]


@pytest.mark.slow
def test_a_regression_check_fails_with_an_equals_sign_in_its_path():
    commit(train())
    commit(train(seconds=0.03))
    done, finding = regression_check()
    assert done.returncode == 3 and finding["comparisons"][0]["time_ratio"] == pytest.approx(3)


@pytest.mark.slow
def test_its_summary_says_what_it_saw_and_keeps_a_branchs_name_as_text():
    commit(train())
    commit({"requirements.txt": "numpy"})
    git("branch", "<u>MARK</u>`x")
    done, finding = regression_check("HEAD~1,<u>MARK</u>`x")
    summary = Path(finding["run"], "summary.md").read_text()
    assert done.returncode == 0 and "It timed 4 steps in each run" in summary
    assert all(each in summary for each in ("start-up", "checkpoints", "requirements.txt"))
    (quoted,) = (line for line in summary.splitlines() if line[:1] == ">" and "MARK" in line)
    assert "&lt;u&gt;MARK&lt;/u&gt;\\`x" in quoted


def test_an_installed_copy_of_the_changed_package_is_an_error(monkeypatch):
    package = "python/toolkit/__init__.py"
    commit(train("import toolkit", seconds="toolkit.WAIT") | {package: "WAIT = 0.01"})
    commit(train("import toolkit  # so", seconds="toolkit.WAIT") | {package: "WAIT = 0.03"})
    shutil.copytree("python", "../site-packages")
    monkeypatch.setenv("PYTHONPATH", str(Path("../site-packages").resolve()), prepend=":")
    done, finding = regression_check()
    assert done.returncode == 1 and package in finding["error"] and "pip install -e" in done.stderr


def test_a_submodule_that_cannot_be_checked_out_is_an_error():
    write({".gitmodules": '[submodule "part"]\npath = part\nurl = ../nowhere'})
    git("update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},part")
    with pytest.raises((BadInput, SlowbookError), match="submodule"):
        Repository(Path()).checkout(commit({".gitmodules": Path(".gitmodules").read_text()}))


@pytest.mark.slow
def test_a_commit_that_begins_to_send_does_not_pass(services):
    commit(train())
    asking = f"import socket\nsocket.socket().connect_ex({services.at['tcp']})"
    commit(train(asking))
    done, finding = regression_check()
    assert done.returncode == 1 and "its time was not measured" in finding["error"]


LISTS = "torch.utils.data.DataLoader([[1.0, 1.0]] * 800, 8, collate_fn=list)"


@pytest.mark.parametrize(
    ("change", "ratio"),
    [
        ({"batches": "torch.ones(800, 2).split(4)"}, 2),
        ({"accumulated": 2}, 1),
        ({"batches": LISTS}, 1),
    ],
    ids=["half the batch", "accumulation", "a batch that is a list"],
)
@pytest.mark.matrix
def test_a_step_is_sized_by_its_samples(open_run, change, ratio):
    open_run({"quick": True})
    write({"old.py": train()["train.py"], "new.py": train(**change)["train.py"]})
    result = compare(Arm("old.py"), Arm("new.py"), steps=4, warmup=1)
    assert result.frame.time_ratio[0] == pytest.approx(ratio)


WHOLE = """
import torch
from clock import spend
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
pending = []
spend(1)  # start
for step in range(1000):
    model(torch.ones(4, 2)).sum().backward(); spend(0.05); optimizer.step()
    if step % 100 == 99:
        with torch.no_grad():
            for batch in torch.utils.data.DataLoader(torch.ones(5, 2)): model(batch); spend(0.1)
    if model.bias.item() > 100: print("diverged")
    pass  # step
pass  # end
"""
SECONDS = 1 + 50 + 5
DEFERRED = {
    "backward(); spend(0.05)": "backward(); pending.append(0.05); spend(0.01)",
    "pass  # end": "spend(sum(pending))",
}


def check_on(script, changes):
    commit({"train.py": script})
    commit(
        {"train.py": functools.reduce(lambda text, e: text.replace(*e), changes.items(), script)}
    )
    return regression_check()


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("changes", "seconds", "code"),
    [
        ({"% 100 == 99": "% 10 == 9"}, SECONDS + 45, 3),
        ({"spend(1)  #": "spend(30)  #"}, SECONDS + 29, 3),
        ({"pass  # step": "if step % 200 == 199: spend(5)"}, SECONDS + 25, 3),
        ({"pass  # step": "if step >= 200: spend(0.05)"}, SECONDS + 40, 3),
        (DEFERRED, SECONDS + 10, 3),
        ({'print("diverged")': "spend(9)"}, SECONDS, 0),
        ({"spend(1)  #": "spend(1.1)  #"}, SECONDS + 0.1, 0),
    ],
    ids=["validation", "start-up", "rare", "later", "deferred", "never run", "within"],
)
def test_a_regression_check_times_the_whole_of_a_command_that_finishes(changes, seconds, code):
    done, finding = check_on(WHOLE, changes)
    (run,) = finding["details"]["whole_run"]
    assert (done.returncode, run["covers"]) == (code, "the whole command"), done.stderr
    assert run["time_ratio"] == pytest.approx(seconds / SECONDS)
    said = " ".join([finding["headline"], *finding["details"]["conclusions"]])
    assert said.lower().count("over the whole command") == 1


@pytest.mark.parametrize(("ratio", "pairs"), [(1.05, 6), (2.0, 3)])
def test_an_undecided_regression_check_times_six_pairs_even_when_its_budget_is_spent(ratio, pairs):
    seconds = {"old": 1.0, "new": ratio}
    check = SimpleNamespace(
        timed=lambda arm: TrainingRun("finished", "", end_seconds=seconds[arm.label])
    )
    progress = SimpleNamespace(budget=0.0, seconds_left=lambda: 0.0)
    bench = SimpleNamespace(clock=itertools.count().__next__, progress=progress)
    times = {"new": RunTimes({"threshold": 1.05}, 1)}
    _time_runs(check, bench, [SimpleNamespace(label=label) for label in seconds], times)
    assert len(times["new"].runs) == pairs


@pytest.mark.slow
def test_a_commit_that_is_too_slow_to_finish_fails():
    done, finding = check_on(WHOLE, {"pass  # step": "if step >= 200: spend(5)"})
    assert (done.returncode, finding["details"]["whole_run"][0]["high"]) == (3, None)


LONG = """
import torch
from torch.utils.data import DataLoader
from clock import spend
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
held_out, step = DataLoader(torch.ones(100, 2)), 0
for epoch in range(EPOCHS):
    for x in DataLoader(torch.ones(1000, 2)):
        model(x).sum().backward(); spend(0.05); optimizer.step(); step += 1
        if step == 10**7: print("late")
        pass  # step
    with torch.no_grad():
        for x in held_out: model(x); spend(0.05)
"""


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("epochs", "changes", "code", "ratio"),
    [
        (10**6, {"torch.ones(100, 2)": "torch.ones(1200, 2)"}, 3, 2),
        (10, {"torch.ones(100, 2)": "torch.ones(1200, 2)"}, 3, 2),
        (10**6, {"import torch\n": "import torch  # so\n"}, 0, 1),
        (10**6, {'print("late")': "spend(9)"}, 4, 1),
        (10**6, {"10**7": "10**6"}, 4, 1),
        (10**6, {"pass  # step": "spend(step * 1e-5)"}, 4, 1),
        (10**6, {"pass  # step": "if step % 100 == 0: spend(5)"}, 4, 1),
    ],
    ids=["an epoch", "a known length", "a comment", "not run", "its condition", "rising", "rare"],
)
def test_a_regression_check_on_a_long_job_judges_an_epoch_and_doubts_the_rest(
    epochs, changes, code, ratio
):
    done, finding = check_on(LONG.replace("EPOCHS", str(epochs)), changes)
    assert done.returncode == code, done.stderr
    assert finding["details"]["whole_run"][0]["time_ratio"] == pytest.approx(ratio, rel=0.02)
