"""Full runs, dry runs and first steps: which one a job gets, and what it shows.

The jobs spend time on a fake clock, so each part of the whole run has one right value.
"""

import subprocess
import textwrap
from pathlib import Path

import pytest

import slowbook
from slowbook.book import session
from slowbook_diagnose.training import coverage, verdicts, whole_run
from slowbook_diagnose.training.check import TrainingCheck
from slowbook_sandbox.inside import landlock
from support import COMMON, program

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


def check_of(body, command="train.py", budget=10.0, **parameters):
    Path("train.py").write_text(OPENING + textwrap.dedent(body))
    rules = dict.fromkeys(parameters, "flag")
    slowbook.start("check", COMMON | {"budget": budget} | parameters, rules=rules)
    return TrainingCheck(session.active()[0].bench, slowbook.Arm(command))


def run_of(body, **options):
    return check_of(body, **options).original


def parts(run):
    found = whole_run.estimated(whole_run.outline_of(run), 0.01, reached=3)
    return {kind: seconds for kind, seconds in found.items() if seconds > 1e-6}


def test_a_run_of_unknown_length_shows_no_time_left(monkeypatch):
    lines = []
    monkeypatch.setattr("slowbook.book.kernel.progress_line", lambda *_, **__: lines.append)
    run_of("for step in range(500): train()")
    assert any(line.endswith(": starting") for line in lines)
    assert not any("left" in line for line in lines)


EPOCHS = "for epoch in range({}):\n    for x in loader: train(x)\n"


@pytest.mark.parametrize(
    ("body", "kind", "ending", "steps"),
    [
        ("for step in range(500): train()", "full run", "finished", 500),
        (EPOCHS.format(1), "full run", "finished", 501),
        (EPOCHS.format(20), "dry run", "finished", 60),
        (EPOCHS.format(10**6), "dry run", "out of time", pytest.approx(1001, abs=1)),
        ("while True: train()", "first steps", "out of time", pytest.approx(1001, abs=1)),
    ],
    ids=["short", "one epoch", "many epochs", "too many epochs", "no loader"],
)
def test_a_job_gets_the_strongest_run_that_fits(body, kind, ending, steps):
    run = run_of(body)
    assert (run.kind, run.ending, run.steps) == (kind, ending, steps)


def test_a_dry_run_keeps_every_epoch_and_leaves_the_jobs_variables_alone():
    run = run_of("""
        position, seen = 0, []
        for epoch in range(20):
            for x in loader:
                train(x); position += 1
            seen.append(epoch)
        print(position, sum(seen), len(loader))
        """)
    assert run.outputs.printed == [[60, "60 190 501"]]


def test_a_dry_run_takes_whole_steps_of_accumulated_batches():
    run = run_of("""
        for epoch in range(400):
            for i, x in enumerate(loader):
                model(x).sum().backward(); spend(0.0001)
                if (i + 1) % 16 == 0: optimizer.step(); optimizer.zero_grad()
        """)
    assert (run.kind, run.steps) == ("dry run", 400 * 3)


def test_the_whole_run_is_estimated_from_the_epochs_that_were_seen():
    run = run_of(
        """
        spend(5)
        for epoch in range(40):
            for x in loader: train(x)
            spend(0.5); validate()
        spend(3)
        """,
        budget=60.0,
    )
    expected = {"startup": 5.01, "steps": 200.4, "between_epochs": 19.5, "validation": 7.8}
    assert parts(run) == pytest.approx(expected | {"end": 3.7}, rel=0.01)


@pytest.mark.parametrize(
    "body",
    [
        "n = 0\nwhile n < 200:\n    for x in loader:\n        train(x); n += 1\n"
        "        spend(0.06 * (n > 3 * epochs))\n        if n == 200: break\n    epochs += 1",
        "n = 0\nfor epoch in range(20):\n    for x in loader:\n        train(x); n += 1\n"
        "    if n > 2000: break",
    ],
    ids=["it leaves an epoch", "a break did not run"],
)
def test_a_count_of_steps_that_may_end_the_job_gives_no_total(body):
    run = run_of(f"epochs = 1\n{body}")
    assert (run.kind, run.reached_end, whole_run.outline_of(run).is_endless) == (
        "dry run",
        True,
        True,
    )


def test_a_dataset_that_fills_a_cache_gets_a_full_run_and_no_estimate_from_its_first_epoch():
    run = run_of("""
        cache = {}
        class Rows:
            def __len__(self): return 40
            def __getitem__(self, n):
                if n not in cache: spend(0.1)
                return cache.setdefault(n, torch.ones(4))
        loader = DataLoader(Rows(), batch_size=2, shuffle=True)
        for epoch in range(5):
            for x in loader: train(x)
    """)
    assert (run.kind, run.seconds) == ("full run", pytest.approx(5))


def test_a_failure_that_only_a_dry_run_has_is_not_blamed_on_the_job():
    run = run_of(
        "n = 0\n" + EPOCHS.format(20).replace("train(x)", "train(x); n += 1") + "assert n > 99"
    )
    assert (run.kind, run.ending, run.steps) == ("dry run", "failed", 60)
    assert verdicts.why_it_ended(run).startswith("slowbook's shortening")


def test_a_job_that_a_dry_run_cannot_shorten_runs_as_it_is():
    run = run_of("batches = iter(loader)\nfor step in range(400): train(next(batches))")
    assert (run.kind, run.steps) == ("full run", 400)


def test_an_error_that_the_job_catches_does_not_end_its_epoch():
    run = run_of("""
        batches = iter(DataLoader(range(5), collate_fn=lambda rows: 1 / (rows[0] - 1)))
        for step in range(5):
            try: next(batches)
            except ZeroDivisionError: pass
            train()
        """)
    assert (run.kind, run.steps) == ("full run", 5)


def test_coverage_sees_a_branch_within_a_line_and_the_lines_of_workers():
    run = run_of("""
        def collate(rows):
            return torch.stack(rows)
        if len(os.environ) < 0: print("an option")
        for x in DataLoader(torch.rand(3, 4), num_workers=1, collate_fn=collate):
            train(x)
            if model.bias.item() > 1000: diverged()
        """)
    assert [piece.names for piece in coverage.not_run(coverage.pieces(run.coverage))] == [
        {"diverged"}
    ]


TWO_STAGES = "for step in range(5): train()\n{}\nfor step in range(5): train()"


def test_coverage_leaves_out_code_that_the_job_generates():
    run = run_of("""
        import runpy, tempfile
        with tempfile.NamedTemporaryFile("w", suffix=".py", delete=False) as file:
            file.write("generated = 1")
        runpy.run_path(file.name)
        for _ in range(3): train()
    """)
    assert [Path(path).name for path in run.coverage if "clock" not in path] == ["train.py"]


def test_a_harmless_program_does_not_hide_a_second_stage():
    run = run_of(TWO_STAGES.format("subprocess.run(['true'])"))
    assert (run.steps, run.reached_end) == (
        (10, True) if landlock.can_forbid_signals() else (5, False)
    )


def test_a_program_that_would_replace_the_job_ends_the_run_before_its_end():
    run = run_of(TWO_STAGES.format("os.execv('/bin/true', ['true'])"))
    assert (run.kind, run.ending, run.steps) == ("first steps", "stopped", 5)


def test_a_mock_shutdown_reaches_no_other_process():
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            shutdown = program("bin/shutdown", f"kill {bystander.pid}")
            run = run_of(TWO_STAGES.format(f"os.system({shutdown!r})"))
            assert run.steps >= 5 and bystander.poll() is None
        finally:
            bystander.kill()


def test_the_call_that_reboots_is_absent():
    # Without its magic numbers the call does nothing anywhere, and fails with EINVAL or EPERM.
    run = run_of("""
        import ctypes, errno
        for step in range(2): train()
        number = {"x86_64": 169, "aarch64": 142}[os.uname().machine]
        ctypes.CDLL(None, use_errno=True).syscall(number, 0, 0, 0, 0)
        print(int(ctypes.get_errno() == errno.ENOSYS))
        """)
    assert run.outputs.printed == [[2, "1"]]


def test_with_the_network_allowed_only_the_first_steps_are_run():
    run = run_of("for step in range(500): train()", allow_network=True)
    assert (run.kind, run.steps) == ("first steps", 4)


def test_a_batch_with_a_tensors_methods_is_no_tensor():
    run = run_of("""
        class Bundle:
            detach = cpu = lambda self: self
        for batch in DataLoader(range(3), collate_fn=lambda rows: Bundle()): train()
        """)
    assert run.kind == "full run"


def test_a_failure_of_our_own_is_called_ours_and_keeps_the_times():
    check = check_of("""
        import sys
        for step in range(9):
            train()
            if step == 4: sys.modules["slowbook_diagnose.training.inside.watch"].fingerprint = None
        """)
    (judged,) = check.of(slowbook.Arm("train.py", "again")).judged
    assert (judged.original.ending, judged.original.steps) == ("our failure", 6)
    assert judged.verdict.same is None and judged.verdict.why.startswith("slowbook's own code")


def test_a_check_whose_runs_both_fail_has_a_result():
    check = check_of("raise ValueError")
    assert check.of(slowbook.Arm("train.py", "again")).checks()[0]["same_outputs"] is None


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
    (loader,) = run_of(f"""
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
    run = run_of(body)
    assert (run.kind, run.ending, whole_run.outline_of(run).steps) == (
        "dry run",
        "finished",
        20 * 501,
    )
    assert run.steps <= 20 * 4
    assert parts(run)["validation"] == pytest.approx(19 * 0.2, rel=0.02)


@pytest.mark.slow
def test_ranks_come_to_their_end_together_and_share_their_coverage():
    body = """
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        for epoch in range(20):
            for x in loader: train(x)
            if torch.distributed.get_rank() == 1: spend(0)
        """
    run = run_of(body, command="torchrun --nproc-per-node 2 train.py")
    assert (run.kind, run.ending, run.steps) == ("dry run", "finished", 60)
    assert not coverage.not_run(coverage.pieces(run.coverage))


@pytest.mark.slow
def test_a_notebook_gets_a_dry_run():
    import nbformat

    cells = [OPENING, EPOCHS.format(10), "validate()\nif model.bias.item() > 99: print(1)"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbformat.write(notebook, "train.ipynb")
    run = run_of("", command="train.ipynb")
    assert parts(run) == pytest.approx({"startup": 0.01, "steps": 50.1, "end": 0.2})
    missed = [p for p in coverage.pieces(run.coverage) if not p.has_run and "ipynb" in p.where.path]
    assert [str(piece.where) for piece in missed] == ["train.ipynb:2 <module> (cell 3)"]
