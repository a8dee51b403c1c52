"""A rehearsal reaches a script's end, and counts what the uncut run would do.

Its jobs spend time on a fake clock, so each part of the whole run has one right value.
"""

import textwrap
from pathlib import Path

import pytest

import slowbook
from slowbook.book import session
from slowbook.book.training import TrainingCheck
from slowbook.explain import training, whole_run
from support import COMMON

pytestmark = pytest.mark.usefixtures("fake_clock")

OPENING = """
import itertools, os, subprocess, torch
from torch.utils.data import DataLoader
from clock import spend
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(torch.rand(1001, 4), batch_size=2, shuffle=True)
def train(x=torch.ones(2, 4)):
    optimizer.zero_grad(); model(x).square().mean().backward(); spend(0.01); optimizer.step()
def validate():
    with torch.no_grad():
        for x in DataLoader(torch.ones(100, 4)):
            model(x); spend(0.002)
"""


def rehearsed(body, opening=OPENING, command="train.py", **parameters):
    Path("train.py").write_text(opening + textwrap.dedent(body))
    slowbook.start(
        "check", COMMON | {"budget": 300.0} | parameters, rules=dict.fromkeys(parameters, "flag")
    )
    return TrainingCheck(session.active()[0].bench, slowbook.Arm(command)).original


def parts(rehearsal, step_seconds=0.01):
    found = whole_run.estimated(whole_run.outline_of(rehearsal), step_seconds, reached=3)
    return {kind: seconds for kind, seconds in found.items() if seconds > 1e-6}


LOOPS = {
    "a range": ("for step in range(10**8): train()", 10**8),
    "epochs": ("for epoch in range(20):\n    for i, x in enumerate(loader): train(x)", 20 * 501),
    "a counter": ("step = 0\nwhile step < 7000:\n    train(); step += 1", 7000),
    "a counter in a condition": (
        "n = 0\nwhile n < 1700:\n    for x in loader:\n"
        "        train(x)\n        if (n := n + 1) == 1700: break",
        1700,
    ),
    "a local counter": (
        "def main():\n    n = 0\n    while True:\n        for x in loader:\n"
        "            train(x); n += 1\n            if n == 1700: return\nmain()",
        1700,
    ),
    "an endless generator": (
        "def cycle():\n    while True: yield from loader\n"
        "for step, x in zip(range(3000), cycle()): train(x)",
        3000,
    ),
    "accumulation": (
        "for i, x in enumerate(loader):\n    model(x).sum().backward()\n"
        "    if (i + 1) % 4 == 0: optimizer.step(); optimizer.zero_grad()",
        125,
    ),
    "an iterator": (
        "batches = iter(loader)\nfor step in range(400): train(next(batches))",
        400,
    ),
    "a comprehension": ("[train(x) for x in loader]", 501),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_cut_short_and_its_steps_are_counted(name):
    body, steps = LOOPS[name]
    found = rehearsed(body)
    assert (found.ending, found.after.number, found.is_endless) == ("finished", steps, False)
    assert len(found.steps) < 30 and not found.unreached


def test_the_whole_run_is_the_sum_of_its_parts_at_their_true_counts():
    found = rehearsed("""
        spend(5)
        step = 0
        for epoch in range(40):
            for x in loader:
                train(x); step += 1
                if step % 1000 == 0: spend(2)
                if step > 15030: spend(0.02)
            validate(); spend(0.5)
            if epoch % 10 == 9: torch.save(model.state_dict(), "model.pt"); spend(1)
        torch.save(model.state_dict(), "model.pt"); spend(3)
        """)
    expected = {"startup": 5.01, "steps": 200.4 + 100.2, "between_epochs": 19.5}
    expected |= {"validation": 8, "branch": 40 + 4, "end": 3.5}
    assert parts(found) == pytest.approx(expected, rel=0.03)
    assert "shortened epochs" in training.covered(found) and "final save" in training.covered(found)


def test_a_schedule_moves_with_its_loop():
    found = rehearsed("""
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 300, 0.1)
        for step in range(1000): train(); schedule.step()
        """)
    assert found.steps[-1].updates[0].settings[0]["lr"] == "1e-05"


def test_a_branch_on_the_data_is_named_and_one_that_never_comes_is_not():
    found = rehearsed("""
        for step in range(500):
            train()
            if step == 900: print("never")
            if model.bias.item() > 1000: print("perhaps")
        """)
    assert [each.names for each in found.unreached] == [["bias", "item", "model", "print"]]


def test_an_evaluation_that_must_be_whole_is_rehearsed_whole():
    found = rehearsed("""
        for step in range(500): train()
        with torch.no_grad():
            assert len([model(x) for x in loader]) == 501
        """)
    assert (found.ending, found.cut_evaluations) == ("finished", False)


@pytest.mark.parametrize("call", ["os.system('true')", "subprocess.run(['true'])"])
def test_no_program_is_started_after_the_training(call):
    found = rehearsed(f"for step in range(500):\n    train(); {call} if step == 1 else 0\n{call}")
    assert found.ending == "held back" and "train.py:16 <module> would start a program" in found.why


def test_with_the_network_allowed_only_the_first_steps_are_run():
    found = rehearsed("for step in range(500): train()", allow_network=True)
    assert [work.number for work in found.steps] == [1, 2, 3, 4] and not found.is_whole
    assert "--allow-network" in found.why


DATASETS = {
    "a count": ("self.served = 0", "self.served += 1", "changes dataset.served"),
    "a cache": ("self.cache = {}", "self.cache[n] = n", "changes dataset.cache"),
    "a global": ("pass", "SEEN.append(n)", "changes SEEN"),
    "a file": ("self.file = open(torch.__file__, 'rb', 0)", "self.file.read(1)", "open file"),
    "a generator": ("self.dice = torch.Generator()", "torch.rand(1, generator=self.dice)", "draws"),
    "its own file": (
        "self.file = None",
        "self.file = self.file or open(torch.__file__, 'rb'); self.file.read(1)",
        "",
    ),
    "noise": ("self.x = torch.ones(4)", "self.x + torch.rand(4)", ""),
}


@pytest.mark.parametrize("name", DATASETS)
def test_what_a_fetch_changes_is_named(name):
    made, fetched, said = DATASETS[name]
    (loader,) = rehearsed(f"""
        SEEN = []
        class Rows:
            def __init__(self): {made}
            def __len__(self): return 100
            def __getitem__(self, n):
                {fetched}
                return torch.ones(4)
        for x in DataLoader(Rows(), 2): train(x)
        """).loaders
    assert said in loader.fetch_changes and bool(said) == bool(loader.fetch_changes)


LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__(); self.net = model
    def training_step(self, x, _): return spend(0.01) or self.net(x).square().mean()
    def validation_step(self, x, _): self.net(x); spend(0.002)
    def configure_optimizers(self): return optimizer
trainer = lightning.Trainer(max_epochs=20, logger=False, num_sanity_val_steps=0)
trainer.fit(Module(), loader, DataLoader(torch.ones(100, 4)))
"""
TRAINER = """
import transformers
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__(); self.net = model
    def forward(self, x, labels=None):
        spend(0.01 if self.training else 0.002)
        return {"loss": self.net(x).square().mean(), "logits": self.net(x)}
rows = [{"x": x, "labels": 0} for x in torch.rand(1001, 4)]
arguments = transformers.TrainingArguments(
    "out", num_train_epochs=20, per_device_train_batch_size=2, per_device_eval_batch_size=1,
    eval_strategy="steps", eval_steps=501, report_to=[], disable_tqdm=True,
)
transformers.Trainer(Net(), arguments, train_dataset=rows, eval_dataset=rows[:100]).train()
"""
ACCELERATE = """
import accelerate
model, optimizer, loader = accelerate.Accelerator().prepare(model, optimizer, loader)
for epoch in range(20):
    for x in loader: train(x)
    validate()
"""


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("library", "body"),
    [("lightning", LIGHTNING), ("transformers", TRAINER), ("accelerate", ACCELERATE)],
    ids=["lightning", "transformers", "accelerate"],
)
def test_a_trainer_is_shortened_and_counted(library, body):
    pytest.importorskip(library)
    found = rehearsed(body)
    assert (found.ending, found.after.number, len(found.steps)) == ("finished", 20 * 501, 12)
    assert parts(found)["validation"] == pytest.approx(20 * 0.2, rel=0.02)


@pytest.mark.slow
def test_ranks_skip_together_to_a_branch_that_only_one_has():
    found = rehearsed(
        """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(5000):
            train()
            if torch.distributed.get_rank() == 0 and step % 1000 == 999: spend(1)
        """,
        command="torchrun --nproc-per-node 2 train.py",
    )
    assert found.ending == "finished" and parts(found)["branch"] == pytest.approx(5, rel=0.01)


@pytest.mark.slow
def test_a_notebook_is_rehearsed():
    import nbformat

    cells = [OPENING, "for step in range(5000): train()", "validate()"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, "train.ipynb")
    found = rehearsed("", command="train.ipynb")
    assert parts(found) == pytest.approx({"startup": 0.01, "steps": 50, "validation": 0.2})
