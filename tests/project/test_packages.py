"""The library works without its add-ons, and each package keeps to what it may import.

pyproject.toml has the directions of the imports, which `make lint` checks with import-linter.
"""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import get_args

import grimp
import pytest

import slowbook
from slowbook import addons
from support import COUNTING, ROOT, findings
from support import slowbook as command

PACKAGES = ("slowbook", "slowbook_diagnose", "slowbook_sandbox")
THE_FOUR = ("version_slowdown", "queue_starvation", "variable_size_convolution", "missing_prefetch")


def files(*patterns):
    found = [sorted(ROOT.glob(f"{pattern}.py")) for pattern in patterns]
    assert all(found)
    return [path for paths in found for path in paths if path.stem != "findings"]


IN_ANY_PYTHON = files(
    "lib/slowbook/__init__",
    "lib/slowbook/worker/**/*",
    "lib/slowbook/records/*",
    "addons/*/__init__",
    "addons/slowbook_sandbox/inside/**/*",
)
IN_A_USERS_JOB = files("addons/slowbook_diagnose/*/inside/**/*")


def imported_by(path, version):
    imported = set()
    for node in ast.walk(ast.parse(path.read_text(), str(path), feature_version=version)):
        if isinstance(node, ast.AnnAssign) and version < (3, 8):  # the parser lets it through
            assert not isinstance(node.value, ast.Yield | ast.YieldFrom), path
        elif isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0])
    return imported


def test_what_any_variant_loads_needs_only_python_3_6_and_torch():
    allowed = {*sys.stdlib_module_names, "torch", *PACKAGES} - {"__future__", "dataclasses"}
    for path in IN_ANY_PYTHON:
        assert imported_by(path, (3, 6)) <= allowed, path


def test_what_a_users_job_loads_needs_only_python_3_10_and_torch():
    allowed = {*sys.stdlib_module_names, "torch", *PACKAGES}
    for path in IN_A_USERS_JOB:
        own = {"IPython", "traitlets"} if path.stem == "notebook" else set()
        assert imported_by(path, (3, 10)) <= allowed | own, path


def test_no_imports_go_in_a_circle():
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=True, cache_dir=None)
    modules = {name for name in graph.modules if not graph.find_children(name)}
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == modules


@pytest.mark.parametrize("point", get_args(addons.Point))
def test_every_extension_point_is_used_and_its_entries_exist(point):
    entries = addons.every(point)
    assert entries and all(entries)


def test_every_public_name_can_be_imported():
    assert {"Arm", "Diagnosis", "read_trace"} <= set(slowbook.__all__)
    assert all(getattr(slowbook, name) for name in slowbook.__all__)


def test_a_job_on_an_old_python_can_look_for_a_name_in_our_package(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 8))
    assert not hasattr(slowbook, "profile")


def test_a_build_that_is_only_timed_loads_nothing_that_needs_python_3_10(open_run):
    open_run()
    Path("job.py").write_text(
        "import sys\n"
        "def build(device):\n"
        "    return [1], lambda batch: {'loaded': 'slowbook_diagnose' in sys.modules}\n"
    )
    assert not slowbook.trace(slowbook.Arm("job.py:build"), steps=2).steps.loaded.any()


def test_a_measured_job_may_import_slowbook_itself(open_run):
    open_run()
    Path("job.py").write_text(f"from slowbook import Arm\n{COUNTING}")
    assert len(slowbook.trace(slowbook.Arm("job.py:build"), steps=2).steps) == 2


@pytest.fixture
def copy(tmp_path_factory, monkeypatch):
    """Have commands run a copy of the project, from which a test can delete folders."""
    folder = tmp_path_factory.mktemp("copy")
    for name in ("lib", "addons", "notebooks"):
        shutil.copytree(ROOT / name, folder / name)
    # The installed add-ons must not stand in for deleted ones.
    stand_ins = folder / "not_there"
    stand_ins.mkdir()
    for name in PACKAGES[1:]:
        (stand_ins / f"{name}.py").write_text("raise ImportError('it was deleted')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder / "lib"), str(stand_ins)]))
    return folder


def test_without_the_addons_the_four_notebooks_run_and_publish(copy, monkeypatch):
    shutil.rmtree(copy / "addons")
    monkeypatch.setenv("SLOWBOOK_OFFLINE", "1")
    done = command("run", *THE_FOUR, "--quick", "--device", "cpu", "--json")
    found = findings(done)
    assert [finding["status"] for finding in found] == ["finished"] * 4, done.stderr
    assert all(finding["comparisons"] for finding in found)
    index = Path("reports/index.html").read_text()
    assert all(Path(finding["report"]).name in index for finding in found)


def test_without_the_sandbox_a_users_code_is_refused(copy):
    shutil.rmtree(copy / "addons")
    Path("job.py").write_text(f"open('written', 'w')\n{COUNTING}")
    code = "import slowbook; slowbook.try_step(slowbook.Arm('job.py:build'))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs one of slowbook's add-ons" in done.stderr
    assert not Path("written").exists()


def test_a_deleted_feature_takes_its_command_along_and_leaves_the_others(copy):
    shutil.rmtree(copy / "addons/slowbook_diagnose/bisection")
    listed = command("--help").stdout
    assert "diagnose" in listed
    assert "bisect" not in listed


def test_the_addons_leave_a_notebooks_own_details_alone(open_run):
    run = open_run()
    run.conclude(details={"markdown": "my notes"})
    assert run._state.run.finding()["details"]["markdown"] == "my notes"
