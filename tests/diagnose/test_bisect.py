"""Bisection over made-up releases: each is this Python, with its own cost on a fake clock."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support import findings, program, slowbook
from test_compare import COUNTED

JOB = """
import os, torch, clock
def build(device):
    batches, step = clock.build(device)
    x = torch.ones(3, 5)
    return batches, lambda batch: [step(batch), torch.index_select(x, 1, torch.tensor([4]))]
"""


@pytest.fixture
def bisect(monkeypatch):
    def run(factors, *more_options):
        served = json.dumps([{"version": version, "build": "cpu"} for version in factors])
        for version, factor in factors.items():
            if factor:
                python = f'[ "$1" = -c ] || FACTOR={factor} exec "{sys.executable}" "$@"'
                program(f"tools/torch-{version}-cpu", python)
        create = 'mkdir -p "$3/bin"; cp "tools/$(basename "$3")" "$3/bin/python"'
        conda = f"if [ $1 = search ]; then echo '{served}'; else {create}; fi"
        monkeypatch.setenv("SLOWBOOK_INSTALLER", program("tools/conda", conda))
        Path("clock.py").write_text(COUNTED)
        Path("job.py").write_text(JOB)
        given = {"target": "job.py:build", "good": min(factors), "bad": max(factors)}
        options = [word for name in given for word in ("-p", name, given[name])]
        done = slowbook("run", "bisect", *options, *more_options, "--json", "--device", "cpu")
        assert done.returncode == 0, done.stderr
        return findings(done)[0]

    return run


@pytest.mark.slow
def test_names_the_first_slow_release_and_the_range_that_remains(bisect):
    finding = bisect({"2.0.0": 1, "2.2.0": 9, "2.3.0": None, "2.4.0": 3}, "--quick")
    details = finding["details"]
    assert (details["last_good"], details["first_slow"]) == ("2.0.0", "2.2.0")
    assert details["skipped"] == ["2.3.0"]
    assert "partly recovered between 2.2.0 and 2.4.0" in details["listing"]["History"]
    assert any("has no 2.1 to install" in caveat["text"] for caveat in finding["caveats"])
    assert finding["advice_code"] == "pip install torch==2.4.0"
    script = Path(finding["run"], "workloads/slow_operator.py")
    assert b"ms a call" in subprocess.check_output([sys.executable, script])
    assert details["script"] in details["bug_report"]


@pytest.mark.slow
def test_the_final_pair_is_confirmed_with_an_interval(bisect):
    finding = bisect({"2.1.0": 1, "2.2.0": 9}, "-p", "steps", 4, "--budget", 75)
    assert (finding["details"]["last_good"], finding["details"]["first_slow"]) == ("2.1.0", "2.2.0")
    (final,) = [row for row in finding["comparisons"] if row["id"] == "the final pair"]
    assert final["time_ratio"] == pytest.approx(9) and final["low"] > 1.05


def test_finds_nothing_where_the_ends_do_not_differ(bisect):
    finding = bisect({"2.0.0": 1, "2.1.0": 9, "2.2.0": 1}, "--quick")
    assert finding["details"]["first_slow"] is None and len(finding["comparisons"]) == 1
