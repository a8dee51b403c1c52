"""Jobs as their owners launch them, and steps that are found by what a job does."""

import json
import signal
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from slowbook import Arm, BadInput, WorkloadError, trace, try_step
from support import command, profiled
from test_final_benchmark import SLOW_LOADER

MODEL = "import sys, torch\nmodel = torch.nn.Linear(2, 1)\n"
TRAINING = "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
STEP = "model(batch).sum().backward(); optimizer.step()"


@pytest.mark.parametrize(
    ("loop", "marked_by"),
    [
        (f"{TRAINING}for batch in torch.ones(999, 2): {STEP}", "optimizer steps"),
        ("for batch in torch.ones(999, 2): model(batch).backward()", "backward passes"),
        ("'No optim here.'\nfor batch in torch.ones(999, 2): model(batch)", "model calls"),
        ("for batch in torch.utils.data.DataLoader(torch.ones(999, 2)): model(batch)", "batches"),
    ],
)
@pytest.mark.matrix
def test_steps_are_found_by_what_the_job_does(open_run, loop, marked_by):
    open_run()
    Path("job.py").write_text(MODEL + loop)
    facts = profiled(Arm("job.py"), 0.2).facts
    assert facts["marked_by"] == marked_by and facts["steps_timed"] >= 4


@pytest.mark.parametrize("start", ["python -m", "-m"])
def test_a_module_runs_within_its_package(open_run, start):
    open_run()
    Path("package").mkdir()
    Path("package/parts.py").write_text(MODEL + TRAINING)
    Path("package/train.py").write_text(
        "from .parts import *\n"
        f"for batch in torch.utils.data.DataLoader(torch.ones(99, 2), int(sys.argv[1])): {STEP}"
    )
    assert trace(Arm(f"{start} package.train 3"), steps=2).steps["size"].tolist() == [3, 3]
    with pytest.raises(BadInput, match="There is no module pakage.train"):
        try_step(Arm(f"{start} pakage.train"))


def test_a_notebook_runs_with_its_magics_and_its_lines_are_named_by_cell(open_run, fake_clock):
    open_run({"budget": None})
    cells = [
        "%matplotlib inline\n!pip install no-such-package\n%env PAUSE=0.05",
        f"import os\nfrom clock import *\n{MODEL}{TRAINING}pause = float(os.getenv('PAUSE'))",
        f"%%time\nfor batch in torch.ones(9999, 2):\n    {STEP}\n    spend(pause)",
    ]
    notebook = new_notebook(cells=[new_markdown_cell("# Mine"), *map(new_code_cell, cells)])
    nbformat.write(notebook, "mine.ipynb")
    where = profiled(Arm("mine.ipynb"), 1.0).found[0].where
    assert where.line == 4 and "4" in where.path.partition("mine.ipynb")[2]


@pytest.mark.parametrize(
    ("library", "loader"),
    [
        ("torchdata.stateful_dataloader", "StatefulDataLoader(data, 3)"),
        ("accelerate", "Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(data, 3))"),
    ],
)
@pytest.mark.parametrize("target", ["job.py", "job.py:build"])
@pytest.mark.matrix
def test_other_libraries_loaders_are_followed_and_changed(open_run, library, loader, target):
    pytest.importorskip(library)
    open_run()
    Path("job.py").write_text(
        f"from {library} import *\n{MODEL}{TRAINING}data = torch.ones(30, 2)\n"
        f"def step(batch): {STEP}\n"
        f"def build(device): return {loader}, step\n"
        "while __name__ == '__main__':\n"
        "    for batch in build('cpu')[0]: step(batch)"
    )
    result = profiled(Arm(target, outside={"num_workers": 1}), 0.2)
    assert (result.facts["epoch_steps"], result.facts["loader"]["num_workers"]) == (10, 1)
    assert result.steps["size"].median() == 3


def notebook_of(name, *cells):
    nbformat.write(new_notebook(cells=list(map(new_code_cell, cells))), name)


def test_a_notebook_may_await_and_run_another_whose_lines_are_named_too(open_run, fake_clock):
    open_run({"budget": None})
    notebook_of("parts.ipynb", MODEL + TRAINING, "from clock import *\ndef log():\n    spend(0.05)")
    waiting = "import asyncio\nawait asyncio.sleep(0)\nrows = 9999\nsaid = !echo {rows}"
    loop = f"for batch in torch.ones(int(said[0]), 2):\n    {STEP}\n    log()"
    notebook_of("mine.ipynb", "%run ./parts.ipynb", waiting, loop)
    assert str(profiled(Arm("mine.ipynb"), 1.0).found[0].where) == "parts.ipynb:3 log (cell 2)"


def test_a_notebook_stops_at_its_first_error(open_run):
    open_run()
    Path("parts.py").write_text("raise KeyError('no such part')")
    notebook_of(
        "mine.ipynb", "%run parts.py", f"{MODEL}{TRAINING}for batch in torch.ones(9, 2): {STEP}"
    )
    with pytest.raises(WorkloadError, match="KeyError: 'no such part'"):
        try_step(Arm("mine.ipynb"))


ELSEWHERE = f"""
import multiprocessing, threading, time
def read(rows):
    time.sleep(0.02)  # slow storage
    return torch.stack(rows)
def train():
    loader = torch.utils.data.DataLoader(torch.ones({{rows}}, 2), 3, collate_fn=read)
    for number, batch in enumerate(loader):
        {STEP}
        {{then}}
trainer = {{kind}}(target=train)
trainer.start()
"""
THREAD, FORK = "threading.Thread", "multiprocessing.get_context('fork').Process"


def test_a_job_in_a_thread_is_sampled_there(open_run):
    open_run()
    source = ELSEWHERE.format(kind=THREAD, rows=99999, then="")
    Path("job.py").write_text(f"{MODEL}{TRAINING}{source}trainer.join()")
    result = profiled(Arm("job.py"), 0.5)
    assert result.facts["loader"]["made_at"] == "job.py:10 train"
    assert "job.py:7 read" in {str(line.location) for line in result.measured.lines("data")}


@pytest.mark.parametrize("kind", [THREAD, FORK], ids=["thread", "fork"])
@pytest.mark.matrix
def test_the_end_and_the_failure_of_a_job_elsewhere_are_its_own(open_run, kind):
    open_run()
    Path("job.py").write_text(MODEL + TRAINING + ELSEWHERE.format(kind=kind, rows=30, then=""))
    assert trace(Arm("job.py"), steps=12).steps["size"].tolist() == [3] * 12
    failing = ELSEWHERE.format(kind=kind, rows=99, then="1 / (number - 9)")
    Path("job.py").write_text(MODEL + TRAINING + failing)
    with pytest.raises(WorkloadError, match="ZeroDivisionError"):
        trace(Arm("job.py"), steps=12)


def test_the_answer_is_printed_early_and_outlasts_an_interruption(fake_clock):
    Path("train.py").write_text(f"import sys\nassert sys.argv[1] == '--json'{SLOW_LOADER}")
    line = command("diagnose", "--device", "cpu", "--json", "--", "python", "train.py", "--json")
    pipe = subprocess.PIPE
    with subprocess.Popen(line, stdout=pipe, stderr=pipe, text=True) as process:
        said = next(each for each in process.stderr if each.startswith("A step takes"))
        process.send_signal(signal.SIGINT)
        finding = json.loads(process.communicate()[0])
    assert "data 40%" in said and finding["status"] == "interrupted"
    assert finding["causes"][0]["kind"] == "input"
    assert sum(each["share"] for each in finding["time"]) == pytest.approx(1)
    hottest = [(each["file"], each["source"][:18]) for each in finding["lines"][:2]]
    assert hottest == [("train.py", "loss = spend(0.15)"), ("train.py", "spend(0.1)")]
    events = json.loads(Path(finding["run"], "trace.json").read_text())["traceEvents"]
    spans = [each for each in events if each["ph"] == "X"]
    assert {"step 1", "data"} <= {each["name"] for each in spans}
    assert all(each["dur"] >= 0 <= each["ts"] for each in spans)
