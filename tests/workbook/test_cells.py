"""What happens when a reader edits cells and runs them again, in a real kernel."""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from made_up_traces import MadeUpTrace
from slowbook import Arm, trace
from slowbook.book import catalog, kernel
from slowbook.book.kernel import INTERRUPTED
from slowbook.store import find_runs
from support import COUNTING, program, write_notebook


def execute(path, *again):
    """Run all cells, and then each (index, source) once more. Return the notebook."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, allow_errors=True, resources={"metadata": {"path": "."}})
    with client.setup_kernel():
        for index, source in [*enumerate(cell.source for cell in notebook.cells), *again]:
            notebook.cells[index].source = source
            client.execute_cell(notebook.cells[index], index)
    return notebook


def test_a_remark_goes_when_its_cell_no_longer_makes_it():
    remarks = (
        "if count > 2:\n    run.note('many', 'Too many.')\n    run.not_run('this', 'No time.')"
        "\n    run.answer('Why?', 'Because.')"
    )
    path = write_notebook("mine", remarks, "run.note('kept', 'It stays.')", "run.conclude()")
    execute(path, (1, "count = 1"), (4, remarks), (6, "run.conclude()"))
    (first, _), (second, _) = findings_and_pages()
    assert [caveat["code"] for caveat in first["caveats"]] == ["many", "kept"]
    assert [caveat["code"] for caveat in second["caveats"]] == ["kept"]
    assert second["not_run"] == second["answers"] == []


def test_reading_another_trace_and_concluding_leaves_the_first_report():
    MadeUpTrace().kernel("aten::mm", 0, 0, 100).write("busy.json")
    MadeUpTrace().kernel("aten::mm", 0, 0, 10).write("idle.json")
    notebook = nbformat.read(catalog.BUNDLED / "gpu_trace.ipynb", as_version=4)
    notebook.cells[1].source += "\ntrace = 'busy.json'"
    nbformat.write(notebook, "gpu_trace.ipynb")
    sources = [cell.source for cell in notebook.cells]
    execute("gpu_trace.ipynb", *((n, sources[n].replace("busy.j", "idle.j")) for n in (1, 5, -1)))
    (old, old_page), (new, new_page) = findings_and_pages()
    assert [each["parameters"]["trace"] for each in (old, new)] == ["busy.json", "idle.json"]
    assert [each["gpu"]["computing"] for each in (old, new)] == pytest.approx([1, 0.1])
    assert len({path.read_bytes() for path in Path().glob("runs/*/figure.png")}) == 2
    assert "idle.json" not in old_page and "busy.json" not in new_page


def test_an_interrupt_is_one_line_and_the_finding_links_to_its_page():
    waiting = "import signal\ndef build(device): signal.pause()"
    # As Jupyter's stop button would, once the trial is under way.
    press = """
import os, pathlib, threading, time
from slowbook import temporary
def press():
    while not list(temporary.folder().path.glob("t/*/stacks")):
        time.sleep(0.05)
    os.kill(os.getpid(), 2)
threading.Thread(target=press).start()
try_step(Arm("stop"))"""
    cells = f"%%workload stop\n{waiting}", press
    *_, stopped, concluded = execute(write_notebook("mine", *cells, "run.conclude()")).cells
    assert stopped.outputs[-1].traceback == [INTERRUPTED]
    (page,) = Path("reports").glob("*mine*")
    assert f'<a href="{page}">' in concluded.outputs[-1].data["text/html"]


def findings_and_pages():
    """Oldest first."""
    runs = sorted(find_runs(Path("runs")), key=lambda run: run.opening()["started"])
    return [(run.finding(), Path("reports", f"{run.name}.html").read_text()) for run in runs]


def test_an_edit_that_is_measured_once_makes_a_new_edited_run_and_keeps_the_old():
    source = catalog.workloads(catalog.available()["doctor"])["products"]
    workload, first = f"%%workload products\n{source}", "trace(Arm('products'), steps=1, name='a')"
    path = write_notebook("doctor", workload, first, first.replace("'a'", "'b'"), "run.conclude()")
    edited = workload.replace("repeats=20", "repeats=2")
    *_, again, other, concluded = execute(
        path, (4, edited), (5, first), (7, "run.conclude()")
    ).cells
    assert "Edited:" in str(again.outputs) and "Edited:" not in str(other.outputs)
    (old, old_page), (new, new_page) = findings_and_pages()
    assert not old["edits"] and "What was edited" not in old_page
    assert "repeats=2," in new["edits"][0]["diff"] and "What was edited" in new_page
    assert "measured in: b." in new["caveats"][0]["text"]
    link = re.search(r'href="(.*?)"', concluded.outputs[-1].data["text/html"])[1]
    assert Path(link).read_text() == new_page


@pytest.mark.slow
def test_a_new_target_in_the_parameters_cell_is_a_new_run(fake_clock):
    script = """import torch
from clock import spend
torch.autograd.set_detect_anomaly({})
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
for batch in torch.utils.data.DataLoader(torch.ones(9999, 1)):
    loss = (spend(0.02 + 0.06 * torch.is_anomaly_enabled()) or weight * batch).sum()
    loss.backward()
    optimizer.step()
"""
    for name, is_slow in {"slow.py": True, "quick.py": False}.items():
        Path(name).write_text(script.format(is_slow))
    notebook = nbformat.read(catalog.BUNDLED / "diagnose.ipynb", as_version=4)
    parameters = notebook.cells[1]
    parameters.source += "\ntarget, device = 'slow.py', 'cpu'"
    nbformat.write(notebook, "diagnose.ipynb")
    profiling = next(n for n, cell in enumerate(notebook.cells) if "examine()" in cell.source)
    again = [(1, parameters.source.replace("slow.py", "quick.py"))]
    execute("diagnose.ipynb", *again, *((n, notebook.cells[n].source) for n in (profiling, -1)))
    (old, _), (new, page) = findings_and_pages()
    assert [each["parameters"]["target"] for each in (old, new)] == ["slow.py", "quick.py"]
    assert old["patch"] and len(list(Path("runs").glob("*/fix.patch"))) == 1
    assert not (new["patch"] or new["comparisons"]) and "slow.py" not in page


def test_interrupting_ones_own_loop_gives_its_traceback():
    loop = "import os, signal\nfor turn in range(9): signal.raise_signal(signal.SIGINT)"
    cells = map(nbformat.v4.new_code_cell, ["%load_ext slowbook", loop])
    nbformat.write(nbformat.v4.new_notebook(cells=list(cells)), "own.ipynb")
    traceback = "".join(execute("own.ipynb").cells[-1].outputs[-1].traceback)
    assert "raise_signal" in traceback and INTERRUPTED not in traceback


def test_an_edited_workload_is_recorded_and_a_stock_one_is_not(open_run):
    source = catalog.workloads(catalog.available()["doctor"])["products"]
    run = open_run(products=source)
    run._state.run.amend_finding(notebook="doctor")
    digests = []
    for text in (source, source.replace("repeats=20", "repeats=2")):
        kernel.write_workload(run._state.run, "products", text)
        trace(Arm("products"), steps=1)
        run.conclude()
        digests.append(run._state.run.finding()["workloads_digest"])
    (edit,) = run._state.run.finding()["edits"]
    assert "+def build(device, side=192, repeats=2," in edit["diff"]
    assert digests[0] is None and digests[1]


@pytest.mark.parametrize("target", ["train.py:build", "../train.py:build"])
def test_a_job_in_the_projects_folder_runs_there(open_run, monkeypatch, target):
    Path("data.txt").write_text("three little words")
    Path("train.py").write_text("def build(device): return [open('data.txt').read()], print")
    Path("notebooks").mkdir()
    monkeypatch.chdir("notebooks")
    open_run()
    assert trace(Arm(target), steps=1).frame.output[0] == "three little words\n"


def test_the_environment_names_the_torch_that_the_job_ran_in(open_run):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import torch; torch.__version__ = '2.1.99'")
    python = program(
        "bin/python", f'PYTHONPATH={Path("site").absolute()} exec {sys.executable} "$@"'
    )
    run = open_run(work=COUNTING)
    trace(Arm("work", python=python), steps=1)
    assert (
        run._state.run.read("environment.json")["build"]["torch"]
        == run.environment["torch"]
        == "2.1.99"
    )
