"""Unmodified scripts: finding their steps, and keeping them from the user's files."""

import os
import textwrap
from pathlib import Path

import pytest

from slowbook import Arm, BadInput, WorkloadError, same_work, trace, try_step
from slowbook.measure import targets

OPENING = """
import os, sys, torch
from torch.utils.data import DataLoader
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
def train(batch):
    (weight * batch).sum().backward()
"""
LOOP = """
for batch in DataLoader(range(40), 2):
    train(batch)
    optimizer.step()
"""


@pytest.fixture
def script(open_run):
    def write(*parts, arguments="", **settings):
        open_run()
        Path("train.py").write_text("".join(map(textwrap.dedent, parts)))
        return Arm(f"train.py {arguments}".strip(), **settings)

    return write


def test_steps_are_found_under_accumulation_with_the_rest_apart(script):
    arm = script(
        OPENING,
        """
        validation = DataLoader(range(9), 9)
        for epoch in range(2):
            for batch in validation:
                pass
            for number, batch in enumerate(DataLoader(range(18), int(sys.argv[1]))):
                train(batch)
                if number % 3 == 2:
                    optimizer.step()
            torch.save(weight, "checkpoint.pt")
        """,
        arguments="{size}",
        size=2,
    )
    steps = trace(arm, steps=8).steps  # more than it has, so it is run again
    assert steps["size"].tolist() == [6] * 8
    for apart in (steps.validation_seconds, steps.checkpoint_seconds):
        assert (apart > 0).tolist() == [False, False, True, False, False, False, False, True]


def test_a_script_with_no_optimizer_takes_a_step_for_each_batch(script):
    arm = script("import torch\nfor batch in torch.utils.data.DataLoader(range(50), 5): print(1)")
    assert trace(arm, steps=3).steps["size"].tolist() == [5] * 3


def test_the_users_files_survive_and_the_script_sees_its_own_changes(script):
    names = [f"old/{name}" for name in "abcdefghi"] + ["tree/deep/j"]
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("precious")
    arm = script(
        OPENING,
        """
        import glob, pathlib, shutil, numpy
        assert open("old/a").read() == "precious" and os.environ["WANDB_MODE"] == "disabled"
        torch.save(weight, "old/a")
        torch.jit.trace(torch.nn.ReLU(), weight.detach()).save(os.path.abspath("old/b"))
        (pathlib.Path(__file__).resolve().parent / "old/c").write_text("new")
        print("more", file=open("old/d", "a"), flush=True)
        numpy.save("new.npy", [1])
        os.replace("new.npy", "old/e")
        os.remove("old/f")
        os.rename("old/g", "old/g.bak")
        numpy.memmap("old/h")[:] = 0
        shutil.copy("old/c", "old/i")
        shutil.rmtree("tree")
        os.makedirs("tree/deep")
        assert torch.load("old/a") == 1 and numpy.load("old/e") == 1 and not os.listdir("tree/deep")
        assert open("old/d").read() == "preciousmore\\n" and not os.path.exists("old/f")
        assert "".join(sorted(name[4:] for name in glob.glob("old/*"))) == "abcdeg.bakhi"
        """,
        LOOP,
    )
    try_step(arm)
    assert [Path(name).read_text() for name in names] == ["precious"] * len(names)
    assert len(os.listdir("old")) == 9 and not Path("new.npy").exists()


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        (["print(1)"], BadInput, r"(?s)without taking a step.*def build\(device\)"),
        ([OPENING, "torch.distributed.init_process_group(world_size=2)"], BadInput, "torchrun"),
        (["raise KeyError('mine')"], WorkloadError, r'(?s)last\):\s+File "[^"]*train.py", line 1'),
    ],
)
def test_a_script_that_cannot_be_measured_is_explained(script, parts, error, message):
    with pytest.raises(error, match=message):
        try_step(script(*parts))


@pytest.mark.parametrize(
    ("dataset", "same"),
    [("range(40)", True), ("Stream(sharded=True)", True), ("Stream(sharded=False)", False)],
)
@pytest.mark.matrix
def test_workers_that_repeat_samples_are_noticed(script, dataset, same):
    stream = """
        class Stream(torch.utils.data.IterableDataset):
            def __init__(self, sharded):
                self.sharded = sharded
            def __iter__(self):
                own = self.sharded and torch.utils.data.get_worker_info()
                return iter(range(own.id, 40, own.num_workers) if own else range(40))
        """
    arm = script(OPENING, stream, LOOP.replace("range(40)", dataset))
    check = same_work(arm, arm.but("two", outside={"num_workers": 2}), epoch=True).frame
    assert check.same_samples[0] == same
    assert bool(check.same_order[0]) == (dataset == "range(40)")


def test_targets_are_told_apart():
    Path("my dir").mkdir()
    Path("my dir/a.py").touch()
    assert targets.locate("my dir/a.py:make").function == "make"
    assert targets.locate("my dir/a.py").arguments == []
    assert targets.locate("python 'my dir/a.py' --to b.py:c").arguments == ["--to", "b.py:c"]


def test_a_script_is_read_in_the_encoding_that_it_declares(open_run):
    open_run()
    job = "import torch\nname = 'é'\nwhile True: torch.ones(1, requires_grad=True).backward()\n"
    Path("job.py").write_bytes(f"# coding: latin-1\n{job}".encode("latin-1"))
    assert "'é'" in "".join(trace(Arm("job.py"), steps=1).experiment.sources.values())
    Path("job.py").write_bytes(job.encode("latin-1"))
    with pytest.raises(BadInput, match="Save it as UTF-8"):
        trace(Arm("job.py"), steps=1)
