"""`%%diagnose`, and plain functions as arms, in a real kernel. Jobs spend time on a fake clock."""

import json
import os
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from slowbook.records.location import CELL, KERNEL, Location
from slowbook_diagnose.fixes.patching import Unwritable, live
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.scripts import cells
from slowbook_diagnose.scripts.inside.target import JobTarget, KernelVariables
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


def test_a_cell_is_diagnosed_on_a_copy_and_its_fix_is_in_the_cell_that_needs_it(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # other tests have copies in the usual folder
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
    assert finding["details"]["code"].startswith("torch.autograd.set_detect_anomaly(False)\n\nfor")
    assert 'download="fix.py"' in page
    assert (
        page.index(finding["headline"][:20]) < page.index("anomaly(False)") < page.index("Cell [2]")
    )
    assert not list(tmp_path.glob("**/variables.pt"))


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
    assert "epoch" not in str(compared)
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
    assert "loader = DataLoader(loader.dataset, num_workers=" in finding["details"]["code"]


SLOW_TO_COPY = """
import importlib
def loading(): importlib.import_module("clock").spend(9)
class Data:
    def __reduce__(self): return loading, ()
data, kernel_seconds = Data(), []
clock.spend = kernel_seconds.append"""


def test_a_cells_time_is_the_one_that_its_kernel_would_take(monkeypatch):
    loop = "clock.spend(0.5); data\n" + LOOP.format("torch.rand(2, 4)").replace("5000", "100")
    *_, report = executed(
        MODEL,
        SLOW_TO_COPY + "\ntorch.autograd.set_detect_anomaly(True)",
        f"import random; before = random.getstate()\nloop = {loop!r}",
        f"%%diagnose -o found\n{loop}",
        "is_untouched, totals = before == random.getstate(), []\n"
        "for code in (loop, found.code):\n"
        "    kernel_seconds.clear(); exec(code); totals.append(sum(kernel_seconds))",
        "import json; print(json.dumps([found.finding, totals, is_untouched]))",
        monkeypatch=monkeypatch,
    )
    finding, (before, after), is_untouched = printed(report)
    assert finding["details"]["startup_seconds"] == pytest.approx(0.56) and is_untouched
    assert finding["fixes"][0]["time_ratio"] == pytest.approx(after / before, abs=0.01)


def test_the_copy_is_the_same_job(monkeypatch):
    making = """from slowbook import Arm, try_step
from tqdm import tqdm
torch.set_float32_matmul_precision("high")
torch.backends.cudnn.allow_tf32 = False
def counting(graph, inputs):
    print("compiled")
    return graph
model, twice = nn.Linear(4, 1), torch.compile(lambda rows: 2 * rows, backend=counting)
model.compile(backend="eager")
optimizer = torch.optim.Adam(model.parameters(), fused=True)
optimizer.rho, schedule = 0.05, torch.optim.lr_scheduler.StepLR(optimizer, 5)
loader = DataLoader(torch.ones(3, 4))
batches, bar = iter(loader), tqdm(total=3, disable=False)
def step():
    bar.update()
    print(
        twice(next(batches, torch.ones(1, 4))).sum().item(),
        hasattr(model._compiled_call_impl, "get_compiler_config"),
        optimizer.rho,
        optimizer._step_supports_amp_scaling,
        torch.get_float32_matmul_precision(),
        torch.backends.cudnn.allow_tf32,
    )"""
    *_, shown = executed(making, "try_step(Arm(step))", monkeypatch=monkeypatch)
    assert "compiled" in str(shown) and "8.0 True 0.05 True high False" in str(shown), shown[-1]


def test_messages_speak_of_the_cell(monkeypatch):
    restarting = "try: row = next(rows)\nexcept StopIteration: rows = iter(range(9))"
    _, failed, no_loop, needed, asked = executed(
        "rows = (n for n in range(9))\ndef broken(): return 1 / 0",
        "%%diagnose\nbroken()",
        "%%diagnose\nprint(nn)",
        f"%%diagnose\n{restarting}",
        "%%diagnose --help",
        monkeypatch=monkeypatch,
    )
    assert failed[-1].evalue.startswith("The cell failed.") and "Cell [2], line 2" in str(failed)
    assert no_loop[-1].evalue.startswith("The cell ended without taking a step")
    assert needed[-1].evalue.startswith("rows cannot be copied")
    # The environment itself may be in /tmp, and a traceback names its files.
    messages = (failed[-1].evalue + no_loop[-1].evalue).replace(sys.prefix, "")
    for word in ("kernel.ipynb", "arm", "script", "/tmp"):
        assert word not in messages
    assert "--budget SECONDS" in asked[-1].text


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        (
            "model = Net()\nloader = DataLoader(Rows(9), 4)",
            "model = Net()\nmodel.to(x)\nloader = DataLoader(Rows(9), 4, num_workers=2)",
            ["model.to(x)", "loader = DataLoader(loader.dataset, 4, num_workers=2)"],
        ),
        (
            "class Net(A):\n  def forward(me):\n    gc.collect()\n    super().forward()",
            "class Net(A):\n  def forward(me):\n    super().forward()",
            ["def Net_forward(me):\n  super(Net, me).forward()\nNet.forward = Net_forward"],
        ),
    ],
)
def test_only_what_changed_in_an_earlier_cell_is_run_again(before, after, code):
    assert live.statements_to_run(before, after) == code


def test_an_object_that_has_state_is_never_made_again():
    with pytest.raises(Unwritable, match="make trainer again"):
        live.statements_to_run("trainer = Trainer(anomaly=True)", "trainer = Trainer()")


def test_the_code_for_a_kernel_leaves_its_other_variables_alone():
    sources = ["loader = DataLoader(Rows(), 4)\n", "\nfor batch in loader: pass"]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), KERNEL
    )
    copy = KernelVariables("", [], ["dataset", "loader"])
    target = JobTarget(os.path.abspath(KERNEL), cells=sources, folder=os.getcwd(), copy=copy)
    patch = Patch(target, None, Path("runs"))
    patch.call(Location(f"{target.path}{CELL}1", 1, "<module>"), "DataLoader").named("dataset", 0)
    assert patch.code().splitlines()[:2] == [
        "dataset_2 = loader.dataset",
        "loader = DataLoader(dataset_2, 4)",
    ]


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
    assert cells.to_run(notebook) == ["pass\nx = 1\npass\n\n", "pass\nrun = 2\nprint(run)\n"]


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        (
            "for n in range(3):\n    train()\n    s.show(n)",
            "for n in range(3):\n    train()\n    pass",
        ),
        ("print('é'); s.show(1); train()", "print('é'); pass; train()"),
        ("try: train()\nexcept OSError: s.show(1)", "try: train()\nexcept OSError: pass"),
        ("def train(s):\n    return s + 1", "def train(s):\n    return s + 1"),
    ],
)
def test_the_code_around_a_call_of_slowbook_still_runs(source, kept):
    sources = ["import slowbook as s", source]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    assert cells.to_run(notebook)[1].strip() == kept
