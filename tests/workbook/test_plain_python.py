"""A trial is the job that plain Python would run, whatever ran before it."""

import importlib.machinery
import json
import subprocess
import sys
from pathlib import Path

import pytest

from slowbook import Arm, profile, trace
from slowbook.measure import openings
from slowbook.worker.process.job import Target
from support import profiled, slowbook

STATE = """
import gc, json, os, sys
import torch, numpy.random  # which slowbook seeds
def state():
    loaded = [name for name in sys.modules if name.startswith(("torch", "numpy", "sympy"))]
    return {
        "modules": " ".join(sorted(loaded)),
        "threads": torch.get_num_threads(),
        "collector": str((gc.isenabled(), gc.get_threshold(), gc.get_freeze_count())),
        "visible": str([os.getenv(n) for n in ("OMP_NUM_THREADS", "MALLOC_TRIM_THRESHOLD_")]),
        "start_method": str(torch.multiprocessing.get_start_method(allow_none=True)),
    }
def build(device):
    found = state()
    return [0], lambda _: found
"""
LOOP = """
weight = torch.ones(1, requires_grad=True)
for batch in torch.utils.data.DataLoader(range({}), size):
    (weight * batch).sum().backward()
"""


def sizes(source, steps=2, rows=999):
    Path("train.py").write_text(source + LOOP.format(rows))
    return trace(Arm("train.py"), steps=steps).steps["size"].tolist()


def test_a_fork_agrees_with_a_new_interpreter_before_and_after_other_experiments(open_run):
    open_run()
    Path("job.py").write_text(STATE)
    Path("other.py").write_text("import torch, torch._dynamo\n" + STATE)
    printing = "import job, json; print(json.dumps(job.state()))"
    plain = json.loads(subprocess.check_output([sys.executable, "-c", printing]))
    for _ in range(2):
        traced = trace(Arm("job.py:build"), steps=1)
        assert traced.experiment.forks
        assert {name: traced.steps[name][0] for name in plain} == plain
        profile(Arm("other.py:build"))


@pytest.mark.parametrize(
    ("opening", "is_forked"),
    [
        ('"Words."\nimport os, numpy\nfrom torch import nn', True),
        ("import neighbour", True),
        ("import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch", False),
        ("import cv2, torch", False),
        ("import circle", False),
        ("def build(device):\n    import torch", False),
    ],
)
def test_only_a_file_that_begins_by_importing_torch_is_forked(opening, is_forked):
    Path("job.py").write_text(opening)
    Path("neighbour.py").write_text("import torch")
    Path("circle.py").write_text("import job")
    assert openings.can_be_forked(Target(str(Path("job.py").absolute()), "build")) == is_forked


@pytest.mark.parametrize("threads", [1, 2])
def test_a_variable_that_is_set_before_torch_is_imported_counts(open_run, threads):
    open_run()
    setting = f"import os\nos.environ.setdefault('OMP_' + 'NUM_THREADS', '{threads}')\n"
    assert sizes(f"{setting}import torch\nsize = torch.get_num_threads()") == [threads] * 2


def test_a_variable_that_a_notebook_sets_later_counts(open_run, monkeypatch):
    open_run(work=STATE)
    for threads in (2, 1):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        assert trace(Arm("work"), steps=1).steps.threads[0] == threads


@pytest.mark.parametrize("name", ["statistics", "resource", "worker"])
@pytest.mark.matrix
def test_a_module_of_the_users_is_not_hidden_by_one_that_we_use(open_run, name):
    open_run()
    Path(f"{name}.py").write_text("size = 3")
    Path("train.py").write_text(f"from {name} import size\nimport torch" + LOOP.format(99999))
    plain = subprocess.run([sys.executable, "-c", f"import {name}, torch"], capture_output=True)
    if plain.returncode:
        pytest.skip("torch itself needs that module")
    assert profiled(Arm("train.py"), 0.2).steps["size"].median() == 3


def test_each_start_of_a_short_script_has_a_new_interpreter(open_run):
    open_run()
    once_only = "import torch\ntorch.multiprocessing.set_start_method('spawn')\nsize = 2"
    assert sizes(once_only, steps=7, rows=10) == [2] * 7


@pytest.mark.slow
def test_input_that_is_piped_is_refused_only_if_the_job_reads_it():
    for source, code in (("size = len(sys.stdin.read())", 2), ("size = 1", 0)):
        Path("train.py").write_text(f"import sys, torch\n{source}" + LOOP.format(999))
        done = slowbook("compare", "train.py", "train.py", "--budget", 1, input="1\n2\n")
        assert (done.returncode, "reads standard input" in done.stderr) == (code, bool(code))


def test_a_module_is_wrapped_even_if_its_import_had_begun(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("half_done.py").write_text(
        "from slowbook.worker import patching\n"
        "patching.wrap('half_done:answer', lambda original: original() + 1)\n"
        "patching.wrap('half_done:answer', lambda original: original() * 2)\n"
        "def answer(): return 1\n"
    )
    module = importlib.import_module("half_done")
    assert module.answer() == 4 and type(module.__spec__) is importlib.machinery.ModuleSpec
