import ast
import sys

import pytest

from slowbook.worker.devices import Device
from slowbook.worker.loop import Loop
from slowbook.worker.workload import Misuse
from support import ROOT


class Epochs:
    """Takes 5 s to start an epoch, 1 s to fetch a batch and 2 s to step, on its own clock."""

    now = 0.0

    def __iter__(self):
        self.now += 5
        for batch in range(3):
            self.now += 1
            yield batch

    def step(self, batch):
        self.now += 2
        return {"batch": batch, "tensor": object()}

    def loop(self):
        return Loop(self, self.step, lambda batch: 8, Device(), lambda: None, lambda: self.now)


def test_an_epochs_restart_counts_as_waiting():
    window = Epochs().loop().window(5)
    assert window["wait_seconds"] == [6, 1, 1, 6, 1]
    assert window["step_seconds"] == [2] * 5
    assert list(window["epoch"]) == [0, 0, 0, 1, 1]
    assert window["seconds"] == 25


def test_windows_go_on_where_the_last_ended_and_keep_only_plain_signals():
    loop = Epochs().loop()
    loop.window(2)
    assert list(loop.window(2)["signals"]) == [{"batch": 2}, {"batch": 0}]
    assert loop.epoch_steps() == 3


def test_a_timed_window_runs_until_its_time_is_up():
    assert len(Epochs().loop().window(1, seconds=12)["start"]) == 3


@pytest.mark.parametrize(("batches", "message"), [([], "empty"), (iter([1]), "iterated again")])
def test_batches_that_run_out_are_explained(batches, message):
    with pytest.raises(Misuse, match=message):
        Loop(batches, print, lambda batch: 1, Device(), print).window(3)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("lib/slowbook/worker/*.py")), ids=lambda p: p.name
)
def test_worker_keeps_to_python_36_the_standard_library_and_torch(path):
    imported = set()
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 6))):
        if isinstance(node, ast.AnnAssign):  # which `feature_version` lets through
            assert not isinstance(node.value, ast.Yield | ast.YieldFrom)
        elif isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.partition(".")[0])
    assert imported <= {*sys.stdlib_module_names, "torch"} - {"__future__", "dataclasses"}
