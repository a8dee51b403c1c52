"""Environments with one release of PyTorch each, built on demand and cached."""

import fcntl
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from slowbook.errors import BadInput, Unavailable
from slowbook.measure import builds
from slowbook.worker.parent import signal_group

INSTALL_PATIENCE_SECONDS = 3600
READY = "slowbook-ready"


def cache_dir() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slowbook"
    return Path(os.environ.get("SLOWBOOK_CACHE") or default).absolute() / "environments"


def check_version(version: object) -> None:
    if not (isinstance(version, str) and re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", version)):
        raise BadInput(f"{version!r} is not a PyTorch release. Write one as text, such as 2.3.1.")


def interpreter(version: str, gpu: builds.Gpu | None, say: Callable[[str], None]) -> str:
    """Return the Python of an environment with this release, building it if it is not cached."""
    check_version(version)
    kind = "cpu" if gpu is None else "cuda{}-to-{}".format(*_range_names(gpu))
    prefix = cache_dir() / f"torch-{version}-{kind}"
    python = str(prefix / "bin" / "python")
    if (prefix / READY).exists() and os.path.exists(python):
        return python
    if os.environ.get("SLOWBOOK_OFFLINE"):
        raise Unavailable("Its environment is not cached, and SLOWBOOK_OFFLINE forbids installing.")
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{prefix}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ((prefix / READY).exists() and os.path.exists(python)):
                say("building its environment, once")
                _build(prefix, version, gpu, lock.fileno())
    except OSError as error:
        raise Unavailable(
            f"Cannot build an environment in {prefix.parent}: {error.strerror}. "
            "Set SLOWBOOK_CACHE to a folder with room."
        ) from error
    return python


def _range_names(gpu: builds.Gpu) -> tuple[str, int]:
    oldest, newest = gpu.cuda_range()
    return builds.dotted(oldest), newest[0]


def _build(prefix: Path, version: str, gpu: builds.Gpu | None, lock: int) -> None:
    # An environment cannot be moved into place, so a marker says when it is whole.
    failure = ""
    for commands in _recipes(prefix, version, gpu):
        shutil.rmtree(prefix, ignore_errors=True)
        try:
            for command in [*commands, builds.check_command(str(prefix / "bin" / "python"), gpu)]:
                _install(command, lock)
            (prefix / READY).touch()
            return
        except Unavailable as error:
            failure = str(error)
        finally:
            if not (prefix / READY).exists():
                shutil.rmtree(prefix, ignore_errors=True)
    raise Unavailable(
        f"Could not install torch {version} for {gpu or 'the CPU'}. Choose another release, "
        f"or name an interpreter that has it. The last attempt ended:\n{failure}"
    )


def _recipes(prefix: Path, version: str, gpu: builds.Gpu | None) -> list[list[list[str]]]:
    """Return ways to build it. The first holds Python, NumPy and the BLAS the same across arms."""
    release = builds.parse_version(version)
    if gpu and release < gpu.oldest_torch():
        first = builds.dotted(gpu.oldest_torch())
        raise Unavailable(f"torch {version} has no kernels for {gpu}. Choose {first} or later.")
    numpy = "numpy<2" if release < (2, 11) else "numpy"
    if conda := builds.find_conda():
        torch = builds.conda_torch(f"{version}.*", gpu)
        blas = ["libblas * *mkl"] if platform.machine() == "x86_64" else []
        return [
            [builds.conda_create(conda, str(prefix), [*torch, *others])]
            for others in (["python 3.10.*", numpy, *blas], [numpy], ["numpy"])
        ]
    if problem := builds.why_wheel_cannot_run(version, gpu):
        raise Unavailable(problem)
    python = str(prefix / "bin" / "python")
    # Old releases have no wheels for new Pythons, so older ones on the PATH are tried too.
    others = filter(None, (shutil.which(f"python3.{minor}") for minor in (11, 10)))
    return [
        [
            [base, "-m", "venv", str(prefix)],
            builds.pip_torch(python, version if len(release) == 3 else f"{version}.*"),
            [python, "-m", "pip", "install", "--quiet", numpy],
        ]
        for base in dict.fromkeys(map(os.path.realpath, [sys.executable, *others]))
    ]


def _install(command: list[str], lock: int) -> None:
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            pass_fds=[lock],  # an installer that outlives us must keep others out
        )
    except OSError as error:
        raise Unavailable(f"{command[0]}: {error.strerror}") from error
    with process:
        try:
            said = process.communicate(timeout=INSTALL_PATIENCE_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired as error:
            raise Unavailable("The installer did not finish in an hour.") from error
        finally:
            if process.poll() is None:
                signal_group(process.pid, signal.SIGKILL)
    if process.returncode:
        # An index's address may hold a password, and this text goes into a report.
        said = re.sub(r"\w+://\S+", "<address>", said)
        raise Unavailable("\n".join(said.strip().splitlines()[-6:])[-600:])
