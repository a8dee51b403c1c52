import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

from slowbook.book import catalog
from support import ROOT, findings, slowbook

NOTEBOOKS = sorted(path.stem for path in catalog.bundled())
WORKBOOK = [name for name in NOTEBOOKS if not catalog.available()[name].opt_in]
FOUR = [name for name in WORKBOOK if name != "operator_rewrites"]
SIX = [*FOUR, "slower_with_workers", "compile_recompiles"]
FIELDS = {"format", "notebook", "status", "error", "quick", "parameters", "outcome", "headline"}
FIELDS |= {"reported", "device", "comparisons", "causes", "fixes", "operators", "details"}
FIELDS |= {"caveats", "run", "report"}
ROW = {"id", "role", "baseline", "candidate", "method", "pairs", "unit", "baseline_seconds"}
ROW |= {"candidate_seconds", "time_ratio", "low", "high", "verdict"}


def cells(name):
    return nbformat.read(ROOT / f"notebooks/{name}.ipynb", as_version=4).cells


def workloads(name):
    return catalog.workloads(catalog.available()[name])


def run_quickly(name, *arguments):
    """Execute a notebook, check what every finding and report must have, and return both."""
    done = slowbook("run", name, "--quick", "--json", "--budget", 4, *arguments)
    assert done.returncode == 0, done.stderr
    (finding,) = findings(done)
    assert set(finding) >= FIELDS and all(set(row) >= ROW for row in finding["comparisons"])
    codes = {caveat["code"] for caveat in finding["caveats"]}
    assert "quick" in codes and "different_work" not in codes
    page = Path(finding["report"]).read_text()
    assert "DIFFERENT" not in page and "output_stderr" not in page
    assert page.count("<img") >= 2 and len(page) < 10**6
    return finding, page


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_has_no_outputs_and_explains_each_parameter(name):
    assert not any(cell.get("outputs") for cell in cells(name))
    (tagged,) = [cell for cell in cells(name) if "parameters" in cell.metadata.get("tags", [])]
    heading, *lines = tagged.source.splitlines()
    assert heading == "# Parameters"
    # papermill does not see a parameter whose line has a second equals sign.
    assert all(line.count("=") == 1 and "  # " in line for line in lines)
    assert set(catalog.available()[name].defaults) == set(catalog.available()[name].rules)


@pytest.mark.parametrize("name", SIX)
def test_the_first_figure_comes_within_forty_lines_of_code(name):
    code = [cell for cell in cells(name) if cell.cell_type == "code"]
    lines = [line for cell in code[1:] for line in cell.source.splitlines() if line.strip()]
    assert next(n for n, line in enumerate(lines, start=1) if "show(" in line) <= 40


@pytest.mark.parametrize("name", SIX)
def test_no_cell_divides_the_budget_and_the_last_has_three_things_to_try(name):
    assert not any(re.search(r"time_for|share=|run\.budget", cell.source) for cell in cells(name))
    assert re.findall(r"^(\d)\. ", cells(name)[-1].source, re.MULTILINE) == ["1", "2", "3"]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_workload_cells_pass_ruff(name):
    """ruff skips a cell that starts with a magic it does not know."""
    for workload, source in workloads(name).items():
        Path(f"{workload}.py").write_text(source)
    # Workloads run in old interpreters too, and are read as plain examples.
    rules = ["--select", "E,F,W,I,B,SIM,C4", "--target-version", "py38", "--line-length", "100"]
    done = subprocess.run([sys.executable, "-m", "ruff", "check", *rules], capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


@pytest.mark.parametrize("name", [name for name in WORKBOOK if name != "version_slowdown"])
def test_runs_on_the_cpu(name):
    finding, page = run_quickly(name, "--device", "cpu")
    assert {"reported", "fix"} <= {row["role"] for row in finding["comparisons"]}
    assert finding["outcome"] == "inconclusive" and "outputs the same" in page
    assert finding["why"] and not finding["edits"]
    assert finding["headline"].count(". ") == 1  # after "Quick smoke run"
    assert not finding["advice_code"]  # one pair confirms no fix
    assert "same_code" not in {caveat["code"] for caveat in finding["caveats"]}
    if name in FOUR:
        assert finding["details"]["mechanism"]["claim"] and finding["details"]["allocator"]
        assert page.index("<figure>") < page.index("What was measured")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["slower_with_workers", "compile_recompiles"])
def test_the_newer_notebooks_run_by_name_only(name):
    finding, _ = run_quickly(name, "--device", "cpu")
    assert {"reported", "why", "fix"} <= {row["role"] for row in finding["comparisons"]}
    assert name not in WORKBOOK


def test_compile_recompiles_is_not_run_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (finding,) = findings(slowbook("run", "compile_recompiles", "--device", "cpu", "--json"))
    assert (finding["status"], finding["outcome"]) == ("finished", "not run")
    assert "C++ compiler" in finding["headline"] and not finding["comparisons"]


@pytest.mark.slow
def test_a_tight_budget_goes_to_the_comparisons_and_none_to_sweeps():
    done = slowbook("run", "variable_size_convolution", "--device", "cpu", "--budget", 1, "--json")
    (finding,) = findings(done)
    assert finding["status"] == "finished", finding["error"]
    assert {row["role"] for row in finding["comparisons"]} == {"reported", "analogue", "why", "fix"}
    assert "The budget left no time for it." in {each["why"] for each in finding["not_run"]}


def test_version_slowdown_goes_on_without_a_second_version(monkeypatch):
    monkeypatch.setenv("SLOWBOOK_INSTALLER", "false")
    finding, page = run_quickly("version_slowdown", "--device", "cpu")
    assert finding["outcome"] == "not run" and "no second version" in finding["headline"]
    assert "Could not install torch 2.1.2" in page
    related = {row["candidate"] for row in finding["comparisons"] if row["role"] == "analogue"}
    assert [label.endswith("without oneDNN") for label in related] == [True]
    assert "A related case" in page
    tried = " ".join(each["answer"] for each in finding["answers"])
    assert "fixed size, autotuning" in tried and "SIMD" in tried
    assert not any(Path(os.environ["SLOWBOOK_CACHE"]).glob("*/*/"))


def test_original_frameworks_says_not_run_where_none_installs(monkeypatch):
    monkeypatch.setenv("SLOWBOOK_INSTALLER", "false")
    (finding,) = findings(slowbook("run", "original_frameworks", "--json"))
    assert (finding["status"], finding["outcome"]) == ("finished", "not run")
    assert finding["not_run"] and not finding["comparisons"]


def test_doctor_lists_the_machine_and_decides_nothing_without_pairs_enough():
    (finding,) = findings(slowbook("run", "doctor", "--device", "cpu", "--quick", "--json"))
    assert {"Device", "Usable cores", "torch", "Clock", "Sandbox"} <= set(
        finding["details"]["listing"]
    )
    assert [check["result"] for check in finding["details"]["checks"][1:]] == ["undecided"] * 2
    assert finding["details"]["resolution_percent"] is None


@pytest.mark.slow
def test_slower_every_step_runs_by_name_only():
    done = slowbook("run", "slower_every_step", "--quick", "--json", "--device", "cpu")
    (finding,) = findings(done)
    assert {"reported", "fix"} <= {row["role"] for row in finding["comparisons"]}
    assert "outputs the same" in Path(finding["report"]).read_text()
    assert "left 24 more hooks" in finding["why"] and "they left 0" in finding["why"]
    assert "slower_every_step" not in WORKBOOK


@pytest.mark.slow
def test_wasted_padding_runs_by_name_only():
    done = slowbook("run", "wasted_padding", "--quick", "--json", "--device", "cpu")
    (finding,) = findings(done)
    assert {"reported", "fix"} <= {row["role"] for row in finding["comparisons"]}
    assert finding["answers"][1]["answer"] == "Over five steps, the losses were the same."
    assert "wasted_padding" not in WORKBOOK


def test_the_template_runs_and_speaks_of_no_report():
    (finding,) = findings(
        slowbook("run", ROOT / "docs/template.ipynb", "--quick", "--json", "--budget", 2)
    )
    assert {row["role"] for row in finding["comparisons"]} == {"reported", "why", "sweep", "fix"}
    page = Path(finding["report"]).read_text().partition("<body>")[2]
    assert not re.search(r"original issue|issue's|reproduced", page, re.IGNORECASE)
