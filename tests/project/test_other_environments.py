"""Colab's releases, and the oldest that a job may use. `make test-environments` runs these.

Each environment takes several gigabytes, and is kept in .environments/ for the next time.
"""

import base64
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from slowbook import Arm, BadInput
from slowbook.environments import builds
from slowbook.measure.interpreters import SHARED
from slowbook.surveys import record
from slowbook.worker.process.job import JobSpec
from slowbook_diagnose.scripts.inside.target import JobTarget
from support import ROOT, findings, slowbook, write_notebook

pytestmark = pytest.mark.environments


def environment(name, python, *more):
    """Return the Python of an environment with the packages of tests/environments/NAME.txt."""
    prefix, pins = ROOT / ".environments" / name, ROOT / f"tests/environments/{name}.txt"
    if not (prefix / "bin/python").exists():
        if conda := builds.find_conda():
            making = builds.conda_create(conda, str(prefix), [f"python {python}.*", "pip"])
        else:
            making = [shutil.which(f"python{python}") or f"python{python}", "-m", "venv", prefix]
        subprocess.run(making, check=True)
    installing = [prefix / "bin/python", "-m", "pip", "install", "--quiet", "-r", pins, *more]
    subprocess.run(installing, check=True)
    return str(prefix / "bin/python")


@pytest.fixture(scope="module")
def colab():
    return environment("colab", "3.13", "--editable", ROOT, "pytest", "pytest-xdist", "hypothesis")


@pytest.fixture(scope="module")
def oldest():
    return environment("oldest", "3.10")


@pytest.mark.parametrize(
    "name",
    ["queue_starvation", "missing_prefetch", "variable_size_convolution", "version_slowdown"],
)
def test_a_notebook_runs_on_colabs_releases(colab, name):
    both = ["-p", "interpreters", f"{colab},{sys.executable}"] if "version" in name else []
    command = [colab, "-m", "slowbook", "run", name, "--quick", "--json", *both]
    done = subprocess.run(command, capture_output=True, text=True)
    (finding,) = findings(done)
    assert done.returncode == 0 and finding["comparisons"], done.stderr


def test_cells_work_on_colabs_releases(colab):
    """These start a kernel of that Python, and diagnose cells and edit workloads in it."""
    tests = ["tests/diagnose/test_live.py", "tests/workbook/test_cells.py"]
    tests += [
        "tests/sandbox/test_clusters.py::test_an_edited_workload_runs_where_the_kernel_offers_no_sandbox"
    ]
    env = os.environ | {"PATH": f"{Path(colab).parent}:{os.environ['PATH']}"}
    command = [
        colab,
        "-m",
        "pytest",
        "-q",
        "--disable-warnings",
        "-m",
        "",
        "-k",
        "not trainer",
        *tests,
    ]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_start_here_runs_from_a_wheel_to_its_file(colab, device, monkeypatch):
    """It installs into a new environment that sees Colab's packages, and leaves those alone."""
    subprocess.run([colab, "-m", "venv", "host"], check=True)
    (installed,) = Path("host").glob("lib/*/site-packages")
    (colabs,) = Path(colab).parents[1].glob("lib/python3.13/site-packages")
    (installed / "colab.pth").write_text(str(colabs))
    building = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", os.getcwd()]
    subprocess.run(building, cwd=ROOT, check=True)
    host = str(Path("host/bin/python").absolute())
    monkeypatch.setenv("PATH", str(Path(host).parent), prepend=":")
    if device == "cuda":
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"))
        monkeypatch.setenv("FAKE_GPU_CONTEXT_SECONDS", "0.01")  # a small card, with a CPU's sizes
    running = [host, "-m", "papermill", ROOT / "notebooks/start_here.ipynb", "out.ipynb"]
    done = subprocess.run(running, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]

    assert (installed / "slowbook/surveys/machines").is_dir() and not (installed / "torch").exists()
    (path,) = Path().glob("slowbook-survey-*.json")
    survey = record.read(path)
    assert survey.machine.device_type == device and not survey.doctor.error
    assert [result.error for result in survey.notebooks.values()] == [None] * 4
    assert all(result.main for result in survey.notebooks.values())
    cells = nbformat.read("out.ipynb", as_version=4).cells
    shown = [output.get("data", {}) for cell in cells for output in cell.get("outputs", [])]
    assert sum("image/png" in each for each in shown) == 4
    assert base64.b64encode(path.read_bytes()).decode() in shown[-1]["text/html"]


def test_the_kernels_own_output_stays_off_the_terminal(colab):
    write_notebook("mine", "import os; os.write(2, b'from ' + b'the kernel')", "run.conclude()")
    done = subprocess.run([colab, "-m", "slowbook", "run", "mine"], capture_output=True, text=True)
    assert done.returncode == 0 and "from the kernel" not in done.stdout + done.stderr


OPENING = """import torch
from torch.utils.data import DataLoader
torch.manual_seed(0)
torch.autograd.set_detect_anomaly(True)
net, rows = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(10))), torch.rand(400, 8)
"""
LOOP = """optimizer = torch.optim.SGD(net.parameters(), 0.01)
for epoch in range(3):
    for batch in DataLoader(rows, 4):
        optimizer.zero_grad()
        {}(batch).square().mean().backward()
        optimizer.step()
"""
JOBS = {
    "notebook.ipynb": LOOP.format("net"),
    "compiled.py": "fast = torch.compile(net, backend='eager', fullgraph=True)\n"
    + LOOP.format("fast"),
    "with_lightning.py": """import lightning
class Module(lightning.LightningModule):
    def training_step(self, batch, _): return self.net(batch).square().mean()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)
module = Module()
module.net = net
lightning.Trainer(max_epochs=3, logger=False, detect_anomaly=True).fit(module, DataLoader(rows, 4))
""",
    "with_trainer.py": """import transformers
class Module(torch.nn.Module):
    def forward(self, rows): return {"loss": self.net(rows).square().mean()}
module = Module()
module.net = net
settings = transformers.TrainingArguments("out", per_device_train_batch_size=4, report_to=[])
transformers.Trainer(module, settings, train_dataset=[{"rows": row} for row in rows]).train()
""",
}


@pytest.mark.parametrize("name", JOBS)
def test_a_whole_diagnosis_on_the_oldest_releases(oldest, name):
    source = OPENING + JOBS[name]
    if "lightning" in name:
        source = source.replace("torch.autograd.set_detect_anomaly(True)\n", "")
    if name.endswith(".ipynb"):
        source = nbformat.writes(
            nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
        )
    Path(name).write_text(source)
    done = slowbook("diagnose", name, "--python", oldest, "--json")
    (finding,) = findings(done)
    assert done.returncode == 0 and finding["details"]["checked_by"]["ending"] == "finished"
    assert "False" in (finding["patch"] or ""), done.stderr


def test_an_older_python_is_refused():
    if not (conda := builds.find_conda()):
        pytest.skip("it needs micromamba, mamba or conda")
    subprocess.run(builds.conda_create(conda, os.path.abspath("old"), ["python 3.9.*"]), check=True)
    Path("job.py").write_text("print('never')")
    start = JobSpec(
        JobTarget(os.path.abspath("job.py"), folder=os.getcwd()), "cpu", {}, 0, {}, (), 60
    )
    process = SHARED.launch(Arm("job.py", python="old/bin/python"), start, is_forked=False)
    try:
        with pytest.raises(BadInput, match="needs Python 3.10 or later"):
            process.replies()
    finally:
        process.end()
