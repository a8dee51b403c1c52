"""Create .venv, with the PyTorch build that suits this machine. Safe to run again."""

import hashlib
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, List

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")
READY = VENV / "slowbook-ready"
# With pip, the first of these whose wheel can run on the GPU. The first is the tested one.
WHEEL_RELEASES = ("2.13.0", "2.10.0", "2.7.1")
ACTIVATE = """_slowbook_path=$PATH
PATH={}/bin:$PATH
deactivate() {{ PATH=$_slowbook_path; unset _slowbook_path; unset -f deactivate; }}
"""

builds = SimpleNamespace(**runpy.run_path(str(ROOT / "lib/slowbook/environments/builds.py")))


def conda_commands(conda: str, gpu: Any) -> List[List[str]]:
    listed = (ROOT / "environment.yml").read_text().partition("dependencies:")[2]
    by_conda, by_pip = (re.findall(r"(?m)^\s*- +(\w[^\s#]*)", p) for p in listed.split("- pip:"))
    specs: List[str] = []
    for spec in by_conda:
        torch = re.fullmatch(r"pytorch([<>=].*)", spec)
        specs += builds.conda_torch(torch.group(1), gpu) if torch else [spec]
    install = ["install", "--quiet", "--no-deps", "--no-build-isolation", "--editable", str(ROOT)]
    return [builds.conda_create(conda, str(VENV), specs), [PYTHON, "-m", "pip", *install, *by_pip]]


def pip_commands(gpu: Any) -> List[List[str]]:
    newer = (shutil.which("python3.{}".format(minor)) for minor in (13, 12, 11))
    base = sys.executable if sys.version_info >= (3, 11) else next(filter(None, newer), None)
    if base is None:
        sys.exit("slowbook needs Python 3.11 or later. Install that, or micromamba, and try again.")
    suitable = [r for r in WHEEL_RELEASES if not builds.why_wheel_cannot_run(r, gpu)]
    if not suitable:
        sys.exit(builds.why_wheel_cannot_run(WHEEL_RELEASES[-1], gpu))
    return [
        *builds.venv_commands(base, str(VENV)),
        builds.pip_torch(PYTHON, suitable[0]),
        [PYTHON, "-m", "pip", "install", "--quiet", "--editable", "{}[lab,dev]".format(ROOT)],
    ]


def fingerprint() -> str:
    inputs = b"".join((ROOT / name).read_bytes() for name in ("environment.yml", "pyproject.toml"))
    return hashlib.sha256(inputs + bytes(ROOT)).hexdigest()


def wanted_gpu() -> Any:
    """Return the GPU to build for. On a login node, that is the one that jobs will get."""
    if os.environ.get("SLOWBOOK_CPU_ONLY"):
        return None
    return builds.named_gpu() or builds.find_gpu() or builds.slurm_gpu()


def kind_of_build(gpu: Any) -> str:
    if gpu and os.environ.get("SLOWBOOK_CUDA"):
        return "cuda{}".format(gpu.driver_cuda[0])
    return "cuda" if gpu else "cpu"


def is_ready(kind: str) -> bool:
    built_from, _, built_for = (READY.read_text() if READY.exists() else "").partition(" ")
    # A CUDA build serves a machine without a GPU too; the reverse would waste the GPU.
    serves = built_for == kind or (built_for.startswith("cuda") and kind in ("cpu", "cuda"))
    return built_from == fingerprint() and serves and os.path.exists(PYTHON)


def main() -> None:
    if sys.platform != "linux":
        sys.exit(
            "Set-up and measuring need Linux, or WSL 2 on Windows. To read traces and stored runs "
            "here, install slowbook with `pip install .`"
        )
    import fcntl

    os.environ["PIP_ROOT_USER_ACTION"] = "ignore"  # pip takes a conda prefix for the system
    with open(ROOT / ".venv.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        gpu = wanted_gpu()
        kind = kind_of_build(gpu)
        if is_ready(kind):
            return
        if gpu and gpu.remote:  # conda offers CUDA builds only where it sees a driver
            os.environ["CONDA_OVERRIDE_CUDA"] = builds.dotted(gpu.driver_cuda)
        conda = builds.find_conda()
        commands = conda_commands(conda, gpu) if conda else pip_commands(gpu)
        installer = os.path.basename(conda or "pip")
        device = gpu or "the CPU, as no NVIDIA GPU was found or asked for"
        print("Setting up .venv with {} for {}.".format(installer, device), flush=True)
        # The marker is written last, so whatever is here without it is unfinished or stale.
        READY.unlink(missing_ok=True)
        shutil.rmtree(VENV, ignore_errors=True)
        for command in [*commands, builds.check_command(PYTHON, gpu)]:
            try:
                subprocess.run(command, check=True, pass_fds=[lock.fileno()])
            except (OSError, subprocess.CalledProcessError) as error:
                advice = " To do without the GPU, set SLOWBOOK_CPU_ONLY=1." if gpu else ""
                sys.exit("Set-up failed: {}\nFix that and run make again.{}".format(error, advice))
        if conda:  # which makes no such file, though the manual's first steps use it
            (VENV / "bin" / "activate").write_text(ACTIVATE.format(shlex.quote(str(VENV))))
        READY.write_text("{} {}".format(fingerprint(), kind))


if __name__ == "__main__":
    try:
        main()
    except builds.CannotInstall as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Set-up was interrupted. Run make again to repair it.")
