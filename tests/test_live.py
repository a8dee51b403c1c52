"""`%%diagnose`, and plain functions as arms, in a real kernel. Jobs spend time on a fake clock."""

import json
import os
import tempfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from slowbook.launch import cells
from support import findings, slowbook

pytestmark = pytest.mark.usefixtures("fake_clock")

OPENING = """%load_ext slowbook
import sys, types
clock = sys.modules["clock"] = types.ModuleType("clock")  # a trial imports the true one
clock.__file__ = "clock.py"
import torch
from torch import nn
from torch.utils.data import DataLoader"""
MODEL = """

def table(size):
    clock.spend(0.06)
    return torch.arange(float(size))
class Net(nn.Linear):
    def forward(self, rows):
        clock.spend(0.02 + 0.04 * torch.is_anomaly_enabled())
        return super().forward(rows).square().mean()
model = Net(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
state = lambda: (model.weight.tolist(), torch.get_rng_state().tolist(), optimizer.state_dict())"""
LOOP = """for _ in range(5000):
    loss = model({})
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()"""


def executed(*sources, monkeypatch):
    """The kernel's own clock is real: only the processes that it starts get the fake one."""
    path = os.environ["PYTHONPATH"]
    monkeypatch.delenv("PYTHONPATH")
    first = f"import os; os.environ['PYTHONPATH'] = {path!r}\n{OPENING}"
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, [first, *sources]))
    )
    NotebookClient(notebook, kernel_name="python3", allow_errors=True).execute()
    return [cell.outputs for cell in notebook.cells[1:]]


def printed(outputs):
    assert not [each.traceback for each in outputs if each.output_type == "error"], outputs[
        -1
    ].evalue
    return json.loads("".join(each.text for each in outputs if each.get("name") == "stdout"))


REPORT = """import json
print(json.dumps([found.finding, found.cells, before == state(), list(found.levers.columns)]))"""


def test_a_cell_is_diagnosed_on_a_copy_and_its_fix_is_in_the_cell_that_needs_it(monkeypatch):
    *_, shown, report = executed(
        MODEL,
        "torch.autograd.set_detect_anomaly(True)\nbefore = state()",
        "%%diagnose -o found\n" + LOOP.format("torch.rand(2, 4) * table(4)"),
        REPORT,
        monkeypatch=monkeypatch,
    )
    page = shown[-1].data["text/html"]
    finding, changed, is_untouched, columns = printed(report)
    assert is_untouched and columns == ["change", "time_ratio", "low", "high", "outcome"]
    assert [(each["kind"], each["where"]) for each in finding["causes"]] == [
        ("repeated_work", "[4]:3 <module>"),
        ("debugging", "[3]:1 <module>"),
    ]
    assert finding["fixes"][0]["time_ratio"] == pytest.approx(2 / 3, abs=0.01)
    assert "set_detect_anomaly(False)" in changed["3"]
    assert "That makes before anew" in finding["advice"]
    assert (
        page.index(finding["headline"][:20]) < page.index("anomaly(False)") < page.index("Cell [2]")
    )
    assert not list(Path(tempfile.gettempdir()).glob("slowbook-*/*/variables.pt"))


def test_functions_are_compared_and_what_cannot_be_copied_is_named(monkeypatch):
    _, _, compared, refused, unneeded = executed(
        MODEL,
        "from slowbook import compare\nlog = open('log.txt', 'w')\nrows = (n for n in range(9))",
        "result = compare(lambda: model(table(4)), lambda: model(torch.ones(4)), steps=5)\n"
        "print(result.frame[['candidate', 'time_ratio']].to_json(orient='values'))",
        "def note(): log.write('x')\ncompare(note, state)",
        "%%diagnose --budgets 3\npass",
        monkeypatch=monkeypatch,
    )
    assert printed(compared) == [["lambda 2", pytest.approx(0.25)]]
    assert refused[-1].evalue.startswith("note cannot be copied, since it uses log")
    assert "unrecognized arguments: --budgets" in unneeded[-1].evalue


@pytest.mark.slow
def test_a_dataset_of_a_cell_runs_in_workers_and_its_loader_is_named_by_its_cell(monkeypatch):
    rows = """class Rows:
    def __len__(self): return 9999
    def __getitem__(self, index):
        __import__("clock").spend(0.04)  # or its reading would count as the dataset's state
        return torch.rand(4)
loader = DataLoader(Rows())
before = state()"""
    loop = LOOP.format("rows").replace("_ in range(5000)", "rows in loader")
    *_, report = executed(
        MODEL, rows, f"%%diagnose -o found\n{loop}", REPORT, monkeypatch=monkeypatch
    )
    finding, changed, is_untouched, _ = printed(report)
    assert finding["causes"][0]["where"] == "[3]:4 __getitem__" and is_untouched
    assert "loader = DataLoader(Rows(), num_workers=" in changed["3"]


LIGHTNING = """import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, rows, _):
        return self.net(rows * table(4))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
module, loader = Module(), DataLoader(torch.rand(999, 4))
trainer = lightning.Trainer(max_epochs=5, logger=False, enable_checkpointing=False)"""
TRAINER = """import transformers
class Module(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = model
    def forward(self, rows):
        return {"loss": self.net(rows * table(4))}
settings = transformers.TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no")
samples = [{"rows": row} for row in torch.rand(999, 4)]
trainer = transformers.Trainer(Module(), settings, train_dataset=samples)"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("made", "fit"),
    [(LIGHTNING, "trainer.fit(module, loader)"), (TRAINER, "trainer.train()")],
    ids=["lightning", "trainer"],
)
def test_a_trainer_that_is_in_memory_is_diagnosed(made, fit, monkeypatch):
    sources = MODEL, f"{made}\nbefore = state()", f"%%diagnose -o found\n{fit}", REPORT
    *_, shown, report = executed(*sources, monkeypatch=monkeypatch)
    assert shown[-1].output_type != "error", shown[-1].evalue
    finding, _, is_untouched, _ = printed(report)
    assert finding["causes"][0]["where"].startswith("[3]:7 ") and is_untouched
    assert finding["causes"][0]["kind"] == "repeated_work"


@pytest.mark.slow
def test_a_saved_notebook_gets_a_patched_copy_and_its_calls_of_slowbook_are_skipped():
    opening = "%matplotlib inline\nimport torch\nfrom torch import nn\nimport clock"
    own = "from slowbook import Arm, Diagnosis\nDiagnosis(Arm('mine.ipynb')).examine()"
    model = MODEL + "\ntorch.autograd.set_detect_anomaly(True)\n%pwd"
    sources = [opening, model, own, LOOP.format("torch.rand(2, 4) * table(4)")]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), "mine.ipynb"
    )
    (finding,) = findings(slowbook("diagnose", "mine.ipynb", "--json"))
    fixed = [cell.source for cell in cells.read(f"{finding['run']}/fixed.ipynb").cells]
    assert "anomaly(False)" in fixed[1] and fixed[1].endswith("%pwd")
    assert [fixed[0], *fixed[2:]] == [sources[0], *sources[2:]]
    assert "with cell 2 changed" in finding["advice"]


def test_only_the_statements_that_use_slowbook_are_left_out():
    sources = [
        "import slowbook as s\nx = 1\nrun = s.start(\n)",
        "run.conclude()\nrun = 2\nprint(run)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    assert cells.to_run(notebook) == ["\nx = 1\n\n\n", "\nrun = 2\nprint(run)\n"]
