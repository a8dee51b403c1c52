"""Made-up trials, small notebooks and the real command."""

import json
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from slowbook import Diagnosis
from slowbook.measure.arm import Arm
from slowbook.measure.trials import Experiment, Trial
from slowbook.records.machine import Build, Facts, Hardware, Sensors, Usage
from slowbook.records.steps import Amount, Window
from slowbook.worker import function
from slowbook.worker.machine.devices import Device
from slowbook.worker.recorder import Recorder

ROOT = Path(__file__).parent.parent
COMMON = {
    "device": "cpu",
    "budget": 2.0,
    "quick": False,
    "seed": 0,
    "precision": 1.0,
    "runs_dir": None,
    "reports_dir": None,
}
COUNTING = """
import os, torch
def build(device, batch_size=4, offset=0):
    batches = [torch.full((batch_size,), float(n + offset)) for n in range(3)]
    seed = torch.initial_seed()
    return batches, lambda batch: {"out": batch * 2, "pid": os.getpid(), "seed": seed}
"""


def made_up_trial(arm, number, step_seconds, steps=50, size=1.0, **changes):
    window = Window(
        seconds=step_seconds * steps,
        start=[step_seconds * step for step in range(steps)],
        wait_seconds=[0.0] * steps,
        step_seconds=[step_seconds] * steps,
        device_seconds=[None] * steps,
        size=[size] * steps,
        epoch=[0] * steps,
        signals=[None] * steps,
        page_faults=changes.pop("page_faults", 0),
        system_seconds=changes.pop("system_seconds", 0.0),
        sensors=Sensors(**changes.pop("sensors", {})),
    )
    device, build = (
        changes.pop("device", Hardware("cpu", "Chip")),
        Build(threads=changes.pop("threads", 1)),
    )
    facts = Facts(device, "Chip", "Linux", 2, None, 0.0, build, {})
    fields = {"facts": facts, "usage": Usage(100), "warmup": window} | changes
    return Trial(arm, number, 0, "turns", windows=[window], **fields)


class Loop:
    """A `build` target's loop, in this process and on the given clock."""

    def __init__(self, batches, step, clock, device=None):
        self.recorder = Recorder(device or Device(), lambda: None)
        self.recorder.clock, self.batches, self.step = clock, batches, step

    def windows(self, *amounts):
        def routine():
            found = []
            for amount in amounts:
                found.append((yield from self.recorder.window(amount))[1])
            return found

        return function.loop(self.recorder, self.batches, self.step, routine())

    def window(self, *amount):
        return self.windows(Amount(*amount))[0]


def made_up_experiment(baseline, candidate, **candidate_changes):
    trials = [made_up_trial("a", n, seconds) for n, seconds in enumerate(baseline)]
    trials += [made_up_trial("b", n, s, **candidate_changes) for n, s in enumerate(candidate)]
    arms, rounds = (Arm("w", "a"), Arm("w", "b")), list(range(len(baseline)))
    return Experiment("made up", "compare", arms, {}, "", "turns", None, trials, rounds)


def profiled(arm, seconds):
    return Diagnosis(arm).examine(seconds)


def write_notebook(name, *cells, workload=COUNTING):
    defaults = COMMON | {"count": 3}
    parameters = new_code_cell("\n".join(f"{n} = {v!r}" for n, v in defaults.items()))
    parameters.metadata["tags"] = ["parameters"]
    opening = f"from slowbook import *\nrun = start({name!r}, globals(), rules={{'count': (1, 9)}})"
    code = map(new_code_cell, [opening, f"%%workload work\n{workload}", *cells])
    notebook = new_notebook(cells=[new_markdown_cell(f"# Example: {name}"), parameters, *code])
    notebook.metadata["kernelspec"] = {"name": "python3", "language": "python", "display_name": ""}
    Path("notebooks").mkdir(exist_ok=True)
    nbformat.write(notebook, f"notebooks/{name}.ipynb")
    return Path(f"notebooks/{name}.ipynb")


def program(path, script):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{script}\n")
    Path(path).chmod(0o755)
    return str(Path(path).absolute())


def command(*arguments):
    return [sys.executable, "-m", "slowbook", *map(str, arguments)]


def slowbook(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


def findings(completed):
    return [json.loads(line) for line in completed.stdout.splitlines()]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def naming_itself(name):
    """Return code for a workload, which is sandboxed and so cannot leave a file to say its id."""
    return f"__import__('ctypes').CDLL(None).prctl(15, b'{name}')"


def process_named(name):
    named = (each for each in psutil.process_iter(["name"]) if each.info["name"] == name)
    return next((each for each in named if not has_ended(each.pid)), None)
