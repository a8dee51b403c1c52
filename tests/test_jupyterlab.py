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
from test_notebooks import WORKBOOK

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


@pytest.mark.parametrize("name", WORKBOOK)
def test_run_all(lab, name):
    Path("notebooks").mkdir()
    text = (ROOT / f"notebooks/{name}.ipynb").read_text().replace("quick = False", "quick = True")
    text = text.replace("interpreters = []", f"interpreters = {[sys.executable] * 2}")
    Path(f"notebooks/{name}.ipynb").write_text(text)
    lab.open(f"notebooks/{name}.ipynb")
    lab.choose("Run", "Run All Cells")
    wait_for(lambda: Path("reports/index.html").exists() or "failed" in statuses(), 400)
    assert statuses() == ["finished"]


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
