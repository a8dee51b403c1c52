import ast
import graphlib
import importlib.util
import re
import subprocess
import sys

import pytest

from slowbook.records import codec
from slowbook.records.location import Location
from slowbook.records.messages import Start, Target
from slowbook.records.steps import Amount
from slowbook.worker.process.failures import Misuse
from support import ROOT, Loop

LIBRARY = ROOT / "lib/slowbook"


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
        return Loop(self, self.step, lambda: self.now)


def test_an_epochs_restart_counts_as_waiting():
    window = Epochs().loop().window(5)
    assert window.wait_seconds == [6, 1, 1, 6, 1]
    assert window.step_seconds == [2] * 5
    assert list(window.epoch) == [0, 0, 0, 1, 1]
    assert window.seconds == 25


def test_windows_go_on_where_the_last_ended_and_keep_only_plain_signals():
    loop = Epochs().loop()
    assert loop.windows(Amount(2), Amount(2))[1].signals == [{"batch": 2}, {"batch": 0}]
    assert loop.recorder.epoch_steps() == 3


def test_a_timed_window_runs_until_its_time_is_up():
    assert len(Epochs().loop().window(1, 12).start) == 3


def test_a_job_that_may_send_gets_no_further_than_it_would_by_itself(monkeypatch):
    epochs = Epochs()
    monkeypatch.setattr("time.monotonic", lambda: epochs.now)
    monkeypatch.setattr("time.sleep", lambda wait: setattr(epochs, "now", epochs.now + wait))
    loop, ends = epochs.loop(), []
    loop.recorder.own_pace, loop.recorder.keeps_pace = 50.0, True
    loop.recorder.on_count = lambda count: ends.append(epochs.now)
    loop.windows(Amount(1), Amount(1, 200), Amount(2))
    assert len(ends) == 7 and all(end >= 50 * before for before, end in enumerate(ends))


@pytest.mark.parametrize(("batches", "message"), [([], "empty"), (iter([1]), "iterated again")])
def test_batches_that_run_out_are_explained(batches, message):
    with pytest.raises(Misuse, match=message):
        Loop(batches, print, float).window(3)


def test_a_record_arrives_as_its_own_class_and_settings_as_they_were():
    sent = Start(
        Target("a.py"), "cpu", {"a": {"b": [1]}}, 0, {}, [], 1.0, Location("/a/b.py", 3, "f")
    )
    received = codec.decode(codec.encode(sent))
    assert received == sent and str(received.planned) == "b.py:3 f"


def files(*patterns):
    return sorted(path for pattern in patterns for path in LIBRARY.glob(f"{pattern}.py"))


NOT_IN_EVERY_ARM = ("findings", "notebook")
FOR_ANY_ARM = [
    path
    for path in files("worker/**/*", "*/inside/**/*", "records/*")
    if path.stem not in NOT_IN_EVERY_ARM
]
FOR_A_DIAGNOSIS = files(
    "diagnose/probe/**/*", "diagnose/recording", "diagnose/evidence", "diagnose/timeline"
)


@pytest.mark.parametrize(
    ("paths", "version", "too_new"),
    [(FOR_ANY_ARM, (3, 6), {"__future__", "dataclasses"}), (FOR_A_DIAGNOSIS, (3, 8), set())],
)
def test_a_job_needs_only_an_old_python_the_standard_library_and_torch(paths, version, too_new):
    for path in paths:
        imported = set()
        for node in ast.walk(ast.parse(path.read_text(), str(path), feature_version=version)):
            if isinstance(node, ast.AnnAssign) and too_new:  # `feature_version` lets it through
                assert not isinstance(node.value, ast.Yield | ast.YieldFrom)
            elif isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
        allowed = {*sys.stdlib_module_names, "torch"} - too_new
        assert imported <= allowed, path


def test_the_workbook_does_not_import_diagnosis():
    code = (
        "import sys, slowbook.cli.commands, slowbook.publish.site\n"
        "from slowbook import Arm, compare, load_runs, same_work, start\n"
        "print([name for name in sys.modules if 'k.diagnose' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_analysis_is_pure_and_the_probe_does_not_use_it():
    for path in files("diagnose/analysis/**/*"):
        assert not re.search(r"import (torch|time|os)\b|\.(probe|book|measure)\b", path.read_text())
    assert not any("analysis" in path.read_text() for path in FOR_A_DIAGNOSIS)
    using_the_open_run = [p.name for p in files("diagnose/**/*") if "active()" in p.read_text()]
    assert sorted(using_the_open_run) == ["notebook.py", "whole.py"]


def test_no_imports_go_in_a_circle():
    def name_of(path):
        return ".".join(path.relative_to(LIBRARY.parent).with_suffix("").parts)

    modules = {name_of(path): path for path in files("**/*") if path.stem != "__init__"}
    graph = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                given = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(given, name.rpartition(".")[0])
                graph[name] |= {base, *(f"{base}.{each.name}" for each in node.names)} & set(
                    modules
                )
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(modules)
