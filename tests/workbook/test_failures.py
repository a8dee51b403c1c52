"""Each way to fail: what was there stays, the run says why, and no process is left."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from slowbook.publish import site
from support import command, wait_for, write_notebook
from test_publish import stored_run

WORKLOAD = """
import os, subprocess, sys, threading, torch
def build(device, act="None"):
    def hang():
        subprocess.Popen(["sleep", "600"], start_new_session=escapes)
        threading.Event().wait()
    escapes = "escape" in act
    loader = torch.utils.data.DataLoader([torch.ones(1 << 20)] * 4, num_workers="shm" in act)
    return loader, lambda batch: exec(act, globals(), {"hang": hang})
"""
CELLS = (
    "import os; open('kernel', 'w').write(str(os.getpid()))",
    "run._state.bench.patience_seconds = float(os.environ['PATIENCE'])",
    "trace(Arm('work', 'sound'), steps=2)",
    "os.system(os.environ['BETWEEN'])",
    "trace(Arm('work', 'other', act=os.environ['ACT']), steps=2)",
    "run.conclude()",
)


def leftovers():
    ours = os.environ["SLOWBOOK_LOCKS"]
    listed = psutil.process_iter(["environ"])
    return [p for p in listed if (p.info["environ"] or {}).get("SLOWBOOK_LOCKS") == ours]


def is_stuck():
    with contextlib.suppress(psutil.NoSuchProcess):
        return any(process.name() == "sleep" for process in leftovers())


def start(act, patience=60, mounts="", between="true", after="true"):
    write_notebook("frail", *CELLS, workload=WORKLOAD)
    line = command("run", "frail")
    if mounts:
        if subprocess.run("unshare -rm true", shell=True, capture_output=True).returncode:
            pytest.skip("this machine allows no private mounts")
        script = f'{mounts} && "$@"; code=$?; {after}; exit $code'
        line = ["unshare", "-rm", "sh", "-c", script, "-", *line]
    env = os.environ | {"ACT": act, "PATIENCE": str(patience), "BETWEEN": between}
    return subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=env)


@pytest.fixture
def outcome():
    """Return the new run's finding, having checked all that must hold after any failure."""
    earlier = stored_run()
    files = [site.publish(earlier, Path("reports")), *earlier.folder.glob("*.json")]
    before = [path.read_bytes() for path in files]

    def check(process, runs="runs"):
        said = process.communicate()[1]
        wait_for(lambda: not leftovers(), seconds=5)
        assert process.returncode not in (0, 2) and "slowbook/" not in said
        assert [path.read_bytes() for path in files] == before
        assert earlier.name in Path("reports/index.html").read_text()
        (run,) = Path(runs).glob("*frail*")
        assert json.loads(next(run.glob("*/*/trial-001.json")).read_text())["arm"] == "sound"
        finding = json.loads((run / "finding.json").read_text())
        return f"{finding['status']}: {finding['error']}"

    return check


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.matrix
def test_a_signal_to_the_command(outcome, number):
    process = start("hang()")
    wait_for(is_stuck)
    process.send_signal(number)
    assert outcome(process).startswith("interrupted: The")


def test_the_kernel_is_killed(outcome):
    process = start("hang()")
    wait_for(is_stuck)
    os.kill(int(Path("kernel").read_text()), signal.SIGKILL)
    assert outcome(process).startswith("failed: The kernel stopped")


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        ("os.kill(os.getpid(), 9)", "was killed"),
        ("torch.empty(1 << 50)", "allocate memory"),
        ("hang()  # and let its child escape", "finished no step"),
        ("sys.exit(0)", "must not exit"),
        ("input()", "EOFError"),
        ("while True: print('x' * 999)", "finished no step"),
    ],
)
@pytest.mark.matrix
def test_a_workload_goes_wrong(outcome, act, cause):
    said = outcome(start(act, patience=3))
    assert said.startswith("failed") and cause in said and len(said) < 10_000


def test_shared_memory_is_small(outcome):
    process = start("'shm'", mounts="mount -t tmpfs -o size=1m small /dev/shm")
    assert "Shared memory (/dev/shm) ran out" in outcome(process)


def test_the_disk_fills(outcome):
    small = "mount -t tmpfs -o size=2m small runs"
    filling = "head -c 4M /dev/zero > runs/filling"
    process = start("None", mounts=small, between=filling, after="cp -r runs kept")
    assert outcome(process, runs="kept").startswith("failed: No space left on device. Make room")


def test_a_read_only_folder_is_refused_at_once():
    Path("runs").mkdir()
    process = start("None", mounts="mount -t tmpfs -o ro locked runs")
    assert "not a writable folder" in process.communicate()[1] and process.returncode == 2


def test_a_second_command_waits_and_says_for_whom():
    first = start("hang()")
    wait_for(is_stuck)
    second = start("None")
    assert f"in use by frail (process {first.pid}," in second.stderr.readline()
    assert len(list(Path("runs").iterdir())) == 1
    first.kill()
    first.communicate()
    second.communicate()
    assert second.returncode == 0
