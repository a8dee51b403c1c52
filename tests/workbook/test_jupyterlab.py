"""JupyterLab in a real browser. `make test-browser` runs these; they need Chromium."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from slowbook.book.kernel import INTERRUPTED
from support import ROOT, has_ended, naming_itself, process_named, wait_for, write_notebook

NAME = f"endless-{os.getpid()}"
pytestmark = pytest.mark.browser


@pytest.fixture
def lab(tmp_path):
    from playwright.sync_api import sync_playwright

    token, home = secrets.token_hex(), tmp_path / "jupyter"
    env = os.environ | {f"JUPYTER_{kind}_DIR": str(home) for kind in ("RUNTIME", "CONFIG")}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])
    del env["MPLBACKEND"]
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"]
    options += [f"--IdentityProvider.token={token}", "--LabApp.news_url=None"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], env=env)
    try:
        wait_for(lambda: list(home.glob("jpserver-*-open.html")))
        address = json.loads(next(home.glob("jpserver-*.json")).read_text())["url"]
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            yield Lab(browser.new_page(), f"{address}lab/tree/{{}}?token={token}")
    finally:
        server.terminate()
        server.wait(30)


class Lab:
    def __init__(self, page, address):
        self.page, self.address = page, address

    def open(self, path):
        self.page.goto(self.address.format(path))
        self.page.get_by_text(re.compile(r"\| Idle")).wait_for(timeout=120_000)

    def choose(self, menu, item):
        self.page.get_by_role("menuitem", name=menu, exact=True).click()
        self.page.locator(".lm-Menu").get_by_text(item, exact=True).click()

    def run_cell(self, index, source=None):
        editor = self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".cm-content")
        editor.click()
        if source:
            self.page.keyboard.press("Control+A")
            self.page.keyboard.insert_text(source)
        self.page.keyboard.press("Control+Enter")


def statuses():
    return [json.loads(path.read_text())["status"] for path in Path().glob("runs/*/finding.json")]


# For each notebook: a parameter with a new value, and a workload with a change to its text.
CHANGES = {
    "queue_starvation": ("readers", 2, "training", "60 * batch_size", "30 * batch_size"),
    "missing_prefetch": ("stages", 2, "prefetching", "Executor(1)", "Executor(2)"),
    "variable_size_convolution": ("shortest", 55, "convolutions", ", 120)", ", 60)"),
    "version_slowdown": ("varying", False, "segmentation", "/ 255", "/ 256"),
    "slower_with_workers": ("start_method", "fork", "loading", "mlp(256)", "mlp(128)"),
    "compile_recompiles": ("layers", 2, "model", "randn(256,", "randn(128,"),
    "operator_rewrites": ("seed", 1, "depthwise", "28, 28", "14, 14"),
}
SET_SOURCE = """([index, text]) => jupyterapp.shell.currentWidget.content.model.cells.get(index)
    .sharedModel.setSource(text)"""


@pytest.mark.parametrize("name", CHANGES)
def test_run_all_after_changing_a_parameter_and_a_workload(lab, name):
    parameter, value, workload, old, new = CHANGES[name]
    Path("notebooks").mkdir()
    shutil.copy(ROOT / f"notebooks/{name}.ipynb", "notebooks")
    lab.open(f"notebooks/{name}.ipynb")
    values = {"quick": True, parameter: value, "interpreters": [sys.executable] * 2}
    for index, cell in enumerate(nbformat.read(f"notebooks/{name}.ipynb", 4).cells):
        text = cell.source
        if text.startswith("# Parameters"):
            for each, given in values.items():
                text = re.sub(rf"(?m)^{each} = .*?  #", f"{each} = {given!r}  #", text)
        elif text.startswith(f"%%workload {workload}\n"):
            text = text.replace(old, new)
        lab.page.evaluate(SET_SOURCE, [index, text])
    lab.choose("Run", "Run All Cells")
    wait_for(lambda: Path("reports/index.html").exists() or "failed" in statuses(), 400)
    lab.page.screenshot(path="page.png")
    (finding,) = (json.loads(path.read_text()) for path in Path().glob("runs/*/finding.json"))
    assert finding["status"] == "finished", finding["error"]
    assert finding["parameters"][parameter] == value
    assert [edit["workload"] for edit in finding["edits"]] == [workload]


def test_a_finding_links_to_its_page(lab):
    lab.open(write_notebook("mine", "try_step(Arm('work'))", "run.conclude()"))
    lab.choose("Run", "Run All Cells")
    lab.page.get_by_role("link", name="-mine-").click(timeout=120_000)
    page = lab.page.frame_locator(".jp-HTMLViewer iframe >> visible=true")
    page.get_by_role("heading", name="Mine").wait_for()


def test_restarting_the_kernel_ends_the_workers_and_keeps_the_trials(lab):
    stuck = f"lambda batch: stuck and [{naming_itself(NAME)}, sum(range(10**12))]"
    workload = f"import os\ndef build(device, stuck=False): return [1], {stuck}"
    lab.open(
        write_notebook("mine", "compare(Arm('work'), Arm('work', stuck=True))", workload=workload)
    )
    lab.choose("Run", "Run All Cells")
    endless = wait_for(lambda: process_named(NAME))
    lab.choose("Kernel", "Restart Kernel…")
    lab.page.get_by_role("button", name="Confirm Kernel Restart").click()
    wait_for(lambda: has_ended(endless.pid), 10)
    assert statuses() == ["interrupted"] and list(Path().glob("runs/*/experiments/*/trial-*"))
    # A server that is stopped in the middle of a restart never exits.
    lab.page.get_by_text(re.compile(r"\| Idle")).wait_for()


def test_editing_running_again_and_interrupting(lab):
    def workload(step):
        return f"%%workload work\nimport os\ndef build(device): return [1], lambda batch: {step}"

    lab.open(write_notebook("mine", "try_step(Arm('work'))", "run.conclude()"))
    lab.choose("Run", "Run All Cells")
    wait_for(Path("reports/index.html").exists)

    lab.run_cell(3, workload("print('edited', 6 * 7)"))
    lab.run_cell(4)
    lab.page.get_by_text("edited 42").wait_for()
    # The run that was published is kept, and a copy of it goes on.
    counts = [len(list(run.glob("experiments/*/trial-001.json"))) for run in Path().glob("runs/2*")]
    assert sorted(counts) == [1, 2]

    lab.run_cell(3, workload(f"[{naming_itself(NAME)}, sum(range(10**12))]"))
    lab.run_cell(4)
    endless = wait_for(lambda: process_named(NAME))
    lab.choose("Kernel", "Interrupt Kernel")
    wait_for(lambda: has_ended(endless.pid))
    stopped = lab.page.locator(".jp-OutputArea-output").filter(has_text="KeyboardInterrupt")
    assert stopped.inner_text().strip() == INTERRUPTED

    lab.run_cell(3, workload("print('usable', 6 * 9)"))
    lab.run_cell(4)
    lab.page.get_by_text("usable 54").wait_for()
    assert sorted(statuses()) == ["finished", "interrupted"]  # the second has not concluded


def test_a_cell_is_diagnosed_unsaved_and_the_cell_that_comes_back_trains(lab):
    making = """%load_ext slowbook
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
before = model[-1].bias.tolist()"""
    loop = """%%diagnose --budget 60
torch.autograd.set_detect_anomaly(True)
for step in range(2000):
    optimizer.zero_grad()
    model(torch.rand(4, 8)).square().mean().backward()
    optimizer.step()
print("trained", step + 1)"""
    empty = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell() for _ in range(3)])
    empty.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(empty, "mine.ipynb")
    lab.open("mine.ipynb")
    lab.run_cell(0, making)
    lab.run_cell(2, loop)
    cells = lab.page.locator(".jp-Notebook .jp-Cell")
    cells.nth(3).get_by_text("set_detect_anomaly").wait_for(timeout=240_000)
    assert "set_detect_anomaly(False)" in cells.nth(2).locator(".jp-OutputArea").inner_text()

    asking = "print('untouched:', before == model[-1].bias.tolist())"
    lab.run_cell(1, asking)
    lab.page.get_by_text("untouched: True").wait_for()
    lab.run_cell(3)
    lab.page.get_by_text("trained 2000").wait_for(timeout=120_000)
    lab.run_cell(1)
    lab.page.get_by_text("untouched: False").wait_for()


DATASET = """%load_ext slowbook
import time, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

class Spectra(Dataset):
    def __init__(self, count):
        self.waves, self.labels = torch.randn(count, 2048), torch.randint(4, (count,))
    def __len__(self):
        return len(self.waves)
    def __getitem__(self, index):
        window = torch.hann_window(128)
        frames = torch.stft(self.waves[index], 128, 8, window=window, return_complex=True)
        return frames.abs().log1p().mean(1), self.labels[index]"""
MODEL = """model = nn.Sequential(nn.Linear(65, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
loader = DataLoader(Spectra(2048), batch_size=64, shuffle=True)"""
TRAINING = """for epoch in range(8):
    for features, labels in loader:
        loss = nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()"""
# It notes each cell's time by the kernel's clock, and the weights that the first step starts from.
# It first lets the browser finish drawing, which would take a core from a short cell.
WATCHING = """took, first_weights, events = [], [], get_ipython().events
def begin(_): time.sleep(4), took.append(time.perf_counter())
def end(_): took and took.append(time.perf_counter() - took.pop())
events.register("pre_run_cell", begin), events.register("post_run_cell", end)
def note(layer, _): first_weights or first_weights.append(layer.weight.clone())"""


def test_the_code_that_comes_back_has_the_whole_fix_and_keeps_the_trained_model(lab):
    """It prints the promised gain beside the kernel's, and asserts on neither."""
    empty = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell() for _ in range(4)])
    empty.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(empty, "mine.ipynb")
    lab.page.set_viewport_size({"width": 1280, "height": 2400})
    lab.open("mine.ipynb")
    for index, source in ((0, DATASET), (1, MODEL), (3, TRAINING), (2, WATCHING), (3, TRAINING)):
        lab.run_cell(index, source)
    lab.run_cell(3, f"%%diagnose -o found\n{TRAINING}")
    cells = lab.page.locator(".jp-Notebook .jp-Cell")
    cells.nth(3).get_by_text("Report:").wait_for(timeout=480_000)
    cells.nth(4).get_by_text("loader.dataset").first.wait_for()
    lab.page.screenshot(path="page.png")
    noting = "model[0].register_forward_pre_hook(note)"
    lab.run_cell(2, f"trained, kept = model[0].weight.clone(), model\n{noting}")
    lab.run_cell(4)
    lab.run_cell(
        2,
        "print('promised', 1 / found.finding['fixes'][0]['time_ratio'], 'got', took[0] / took[3])\n"
        "print('seconds', took[0], took[3])\n"
        "steps = int(optimizer.state[model[0].weight]['step'])\n"
        "print('kept:', model is kept and torch.equal(first_weights[0], trained), steps)",
    )
    said = cells.nth(2).locator(".jp-OutputArea-output").filter(has_text="kept:")
    print(text := said.inner_text(timeout=120_000))
    assert f"kept: True {3 * 8 * 32}" in text
