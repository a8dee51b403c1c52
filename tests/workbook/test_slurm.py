"""Against the real Slurm of scripts/local_slurm.py. `make test-slurm` runs these."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from support import (
    command,
    findings,
    naming_itself,
    process_named,
    slowbook,
    wait_for,
    write_notebook,
)

pytestmark = pytest.mark.slurm

SLURM = ("--executor", "slurm", "--json", "--quick")
COMPARE = "compare(Arm('work', 'a'), Arm('work', 'b'), steps=count)"
NAME = f"stuck-{os.getpid()}"
STUCK = f"""
import threading
def build(device):
    {naming_itself(NAME)}
    threading.Event().wait()
"""


@pytest.fixture
def stuck():
    def start(*options):
        write_notebook("stuck", COMPARE, workload=STUCK)
        line = command("run", "stuck", *SLURM, "--budget", 900, *options)
        process = subprocess.Popen(line, stdout=subprocess.PIPE, text=True)
        return process, wait_for(lambda: process_named(NAME)).environ()["SLURM_JOB_ID"]

    return start


def ending(process):
    process.communicate(timeout=240)
    wait_for(lambda: not process_named(NAME), seconds=5)
    finding = json.loads(next(Path("runs").glob("*/finding.json")).read_text())
    assert process.returncode == 1 and list(Path("reports").glob("*stuck*"))
    return f"{finding['status']}: {finding['error']}"


def test_each_point_is_one_job_with_all_its_arms():
    job = "import os; number = os.environ['SLURM_JOB_ID']; assert count < 3"
    write_notebook("small", job, COMPARE, "run.conclude(details={'job': number})")
    folder = "my {runs} é $(touch x)"
    done = slowbook("run", "small", *SLURM, "--grid", "count=1,2,3", "--runs", folder, "--cpus", 1)
    one, two, three = sorted(findings(done), key=lambda finding: finding["parameters"]["count"])
    assert one["details"]["job"] != two["details"]["job"] and one["comparisons"]
    assert "AssertionError" in three["error"] and done.returncode == 1
    assert list(Path("reports").glob("*-grid-*")) and not Path("x").exists()


def test_a_cancelled_job_is_reported(stuck):
    process, job = stuck()
    subprocess.run(["scancel", job], check=True)
    assert ending(process).startswith(
        f"interrupted: Slurm job {job} ended before its run had: CANC"
    )


def test_a_killed_job_is_reported(stuck):
    process, job = stuck()
    subprocess.run(["scancel", "--signal=KILL", f"{job}.0"], check=True)
    assert f"Slurm job {job} ended" in ending(process)


def test_a_job_past_its_time_limit_is_reported(stuck):
    process, _ = stuck("--time-limit", 1)
    assert "TIMEOUT. Raise --time-limit" in ending(process)


def test_an_interrupt_cancels_the_job(stuck):
    process, job = stuck()
    process.send_signal(signal.SIGINT)
    assert ending(process).startswith("interrupted")


def test_a_job_that_can_never_start_is_not_waited_for():
    write_notebook("small", COMPARE)
    (finding,) = findings(slowbook("run", "small", *SLURM, "--partition", "short", timeout=120))
    assert "unable to start (PartitionTimeLimit)" in finding["error"]


def test_a_refused_job_is_bad_input():
    write_notebook("small", COMPARE)
    done = slowbook("run", "small", *SLURM, "--partition", "absent")
    assert done.returncode == 2 and "partition" in done.stderr and not list(Path().glob("runs/*"))
