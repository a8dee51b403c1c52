"""Containers and clusters: lock files, MPS, weak sandboxes, shared machines and old libraries."""

import os
import socket
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from accounts import account  # noqa: F401
from slowbook import Arm, BadInput, trace
from slowbook.environments import builds, releases
from slowbook.measure import device_lock, progress, targets
from slowbook.worker.process import mps, parent
from support import COUNTING, ROOT, findings, slowbook, wait_for, write_notebook
from test_files import sandboxed

# ruff: noqa: F811
LESSER = [sys.executable, str(ROOT / "tests/lesser_kernel.py")]


def trial(account, source, before=(), env=None):
    """Run it as a trial, with the whole sandbox, and return what became of it."""
    body = textwrap.indent(textwrap.dedent(source), "    ")
    Path("job.py").write_text(f"def build(device):\n{body}\n    return [0], id\n")
    done = account.run(sys.executable, ROOT / "tests/one_trial.py", "job", before=before, env=env)
    return done.stdout + done.stderr


@pytest.mark.parametrize("cache", [".cache/huggingface/datasets", ".cache/other", "project"])
def test_a_lock_file_from_an_earlier_run_can_be_locked(account, cache):
    lock = account.home / cache / "builder.lock"
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.touch()
    source = f"""
        import filelock
        path = "{lock}".replace("{account.home}/.cache/huggingface", os.getenv("HF_HOME") or "?")
        with filelock.FileLock("{lock}" if "?" in path else path, timeout=5):
            print("locked")
    """
    assert sandboxed(account, source) == "locked\n"


def test_a_job_reaches_mps_in_the_folder_that_its_variable_names(account):
    folder = account.home / "elsewhere"
    (folder / "control_lock").touch()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as daemon:
        daemon.bind(str(folder / "control"))
        daemon.listen()
        source = f"""
            import ctypes, socket, struct
            library, own = ctypes.CDLL(None), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            address = struct.pack("H108s", socket.AF_UNIX, b"{folder}/control")
            print(library.connect(own.fileno(), address, 110), end=" ")
            print(library.open(b"{folder}/control_lock", 2) > 0)
        """
        variables = {"CUDA_MPS_PIPE_DIRECTORY": str(folder)}
        assert "ran: 0 True" in trial(account, source, env=variables)


def test_what_cuda_writes_to_its_shared_memory_is_shared(account):
    shared = Path(f"/dev/shm/cuda.shm.test.{os.getpid()}")
    try:
        shared.touch()
        shared.chmod(0o666)
        source = f"""
            import ctypes
            library = ctypes.CDLL(None)
            library.write(library.open(b"{shared}", 2), b"seen", 4)
        """
        assert "ran:" in trial(account, source) and shared.read_text() == "seen"
    finally:
        shared.unlink()


def test_under_mps_a_trial_is_stopped_and_its_work_drains_before_it_is_killed(monkeypatch):
    Path("control").touch()
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", os.getcwd())
    child, events, send = subprocess.Popen(["sleep", "60"]), [], parent.signal_group
    monkeypatch.setattr(parent.time, "sleep", events.append)
    monkeypatch.setattr(parent, "signal_group", lambda p, n: [events.append(n.name), send(p, n)])
    parent._end(child.pid, 0)
    assert events == ["SIGSTOP", mps.DRAINING_SECONDS, "SIGKILL"]


@pytest.mark.parametrize("account", ["user/landlock"], indirect=True)
def test_with_no_supervisor_native_code_can_list_the_interfaces(account):
    source = """
        import ctypes
        print(ctypes.CDLL(None).getifaddrs(ctypes.byref(ctypes.c_void_p())))
    """
    assert "ran: 0" in trial(account, source, [*LESSER, "no-listener"])


@pytest.mark.parametrize("account", ["root"], indirect=True)
def test_with_no_landlock_and_a_temporary_folder_on_an_overlay_root_gets_a_view(account):
    mounting = f"""cd {account.home}; mkdir lower upper work
        mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work tmp && cd project &&
        exec "$@" """
    before = ["unshare", "--mount", "sh", "-c", mounting, "sh", *LESSER, "no-landlock"]
    if account.level != "copy-on-write":
        pytest.skip("it needs mounts")
    Path("kept").write_text("precious")
    source = "import os\nos.system('echo spoilt > kept; cat kept')"
    assert "ran: spoilt" in trial(account, source, before)
    assert Path("kept").read_text() == "precious"


def test_an_edited_workload_runs_where_the_kernel_offers_no_sandbox():
    write_notebook("mine", "trace(Arm('work'), steps=1)", "run.conclude()")
    command = [*LESSER, "nothing", sys.executable, "-m", "slowbook", "run", "mine", "--json"]
    (finding,) = findings(subprocess.run(command, capture_output=True, text=True))
    assert (finding["status"], finding["guard"]) == ("finished", "python")
    assert finding["caveats"][0]["code"] == "unprotected"


HOLDING = """
import os, sys
from slowbook.measure import device_lock, machine
machine.allowed_cores = lambda: list(map(int, sys.argv[1:]))
with device_lock.hold("cpu", "a job", lambda text: print(text, flush=True)):
    print("held", flush=True)
    sys.stdin.read()
"""


def holder(*cores):
    command = [sys.executable, "-c", HOLDING, *map(str, cores)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_only_runs_that_share_a_core_wait_for_each_other():
    with holder(0, 1) as first:
        assert first.stdout.readline() == "held\n"
        with holder(2, 3) as apart:
            assert apart.stdout.readline() == "held\n"
        with holder(1, 2) as sharing:
            assert f"in use by a job (process {first.pid}" in sharing.stdout.readline()
            first.stdin.close()
            assert sharing.stdout.readline() == "held\n"


def test_waiting_for_the_device_is_shown_as_waiting(open_run, monkeypatch):
    monkeypatch.setattr(progress, "REMINDER_SECONDS", 0.01)
    bench, lines = open_run(work=COUNTING)._state.bench, []
    bench.progress._open_line = lambda: lines.append
    with holder(*device_lock.machine.allowed_cores()) as other:
        other.stdout.readline()
        measuring = threading.Thread(target=trace, args=(Arm("work"),), kwargs={"steps": 1})
        measuring.start()
        wait_for(lambda: lines)
        measuring.join(0.5)
        while_waiting = list(lines)
    measuring.join()
    assert [line[:15] for line in while_waiting] == ["Waiting for cpu"]


def test_imports_of_workloads_are_parsed():
    source = "import a, b.c as d\nfrom e.f import g  # import h\n__import__('i')\nimport jk"
    assert targets.imported_modules(source) == {"a", "b", "e", "i", "jk"}


def test_editing_a_workload_that_is_imported_second_is_noticed(open_run):
    run = open_run(first="", second="", work="import first, second\n" + COUNTING)
    names = [Path(path).stem for path in run._state.bench.sources([Arm("work")])]
    assert sorted(names) == ["first", "second", "work"]


@pytest.mark.parametrize(
    ("module", "version", "needed"),
    [("transformers/trainer", "4.40.2", "4.41"), ("lightning/pytorch", "2.0.9", "2.1")],
)
def test_a_library_that_is_too_old_is_refused(open_run, module, version, needed):
    package = Path(module).parent
    package.mkdir()
    (package / "__init__.py").write_text(f"__version__ = {version!r}")
    Path(f"{module}.py").touch()
    Path("job.py").write_text(f"try: import {module.replace('/', '.')}\nexcept Exception: pass")
    open_run()
    with pytest.raises(BadInput, match=f"uses {package} {version}.*needs {package} {needed} or"):
        trace(Arm("job.py"), steps=1)


def test_a_device_that_cannot_be_waited_for_is_refused():
    Path("job.py").write_text(
        "import torch\n"
        "class Elsewhere(torch.nn.Parameter): device = torch.device('mps')\n"
        "optimizer = torch.optim.SGD([Elsewhere(torch.ones(1))], 0.1)\n"
        "for step in range(99): optimizer.step()"
    )
    done = slowbook("compare", "job.py", "job.py --again", "--device", "cpu")
    assert done.returncode == 2 and "runs on mps" in done.stderr


def test_set_up_proves_a_convolution_and_keeps_an_old_card_to_an_old_cudnn():
    command = builds.check_command(sys.executable, None)
    assert not subprocess.run(command).returncode
    command[-1] = f"import torch; torch.nn.functional.conv2d = None; {command[-1]}"
    assert subprocess.run(command, capture_output=True).returncode
    volta, turing = (builds.Gpu("a card", each, (12, 8)) for each in ((7, 0), (7, 5)))
    assert "cudnn <9.11" in builds.conda_torch(">=2.1", volta)
    assert "cudnn <9.11" not in builds.conda_torch(">=2.1", turing)


@pytest.mark.parametrize(("python", "wanted"), [("3.12", "numpy<2"), ("3.13", "numpy")])
def test_pip_is_asked_for_a_numpy_that_has_a_wheel(monkeypatch, python, wanted):
    from packaging.requirements import Requirement

    monkeypatch.setenv("SLOWBOOK_INSTALLER", "pip")
    asked = map(Requirement, releases._torch_recipes(Path("env"), "2.5.1", None)[0][-1][-2:])
    applying = [each for each in asked if each.marker.evaluate({"python_version": python})]
    assert [f"{each.name}{each.specifier}" for each in applying] == [wanted]
