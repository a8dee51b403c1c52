"""The accounts that a command may be run from, which decide how files are sandboxed."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from slowbook.measure.parents import WORKER
from slowbook.worker.process import scratch

NOBODY = 65534
PREFIXES = {
    "root": [],
    "root without mounts": ["setpriv", "--bounding-set=-sys_admin", "--inh-caps=-sys_admin"],
    "user": ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"],
}
# The last is a user on a kernel that offers neither mounts nor Landlock.
NAMES = [*PREFIXES, "user/landlock", "user/python"]


@dataclass
class Account:
    home: Path
    prefix: list
    env: dict

    def start(self, *command, launch=subprocess.Popen, before=(), env=None, **options):
        if self.prefix == PREFIXES["user"]:
            subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", self.home], check=True)
        line = [*before, *self.prefix, *map(str, command)]
        return launch(line, env=self.env | (env or {}), text=True, errors="replace", **options)

    def run(self, *command, **options):
        return self.start(*command, launch=subprocess.run, capture_output=True, **options)

    @property
    def level(self):
        own = {scratch.VARIABLE: self.env["TMPDIR"]}
        level = self.run(
            sys.executable, WORKER, "slowbook_sandbox.inside:print_best_level", env=own
        ).stdout.strip()
        scratch.remove(self.env["TMPDIR"])
        os.mkdir(self.env["TMPDIR"])
        return level


@pytest.fixture(params=NAMES)
def account(request, monkeypatch):
    """The test runs in home/project. Beside it are home/elsewhere and home/tmp."""
    name, _, level = request.param.partition("/")
    if os.geteuid() and name != "user":
        pytest.skip("it needs root")
    prefix = [] if os.geteuid() else PREFIXES[name]
    if prefix and not shutil.which("setpriv"):
        pytest.skip("it needs setpriv")
    home = Path(os.path.realpath(tempfile.mkdtemp(prefix="account-")))
    for folder in ("project", "elsewhere", "tmp"):
        (home / folder).mkdir()
    monkeypatch.chdir(home / "project")
    env = {n: v for n, v in os.environ.items() if not n.startswith(("XDG_", "HF_", "TORCH"))}
    env |= {"HOME": str(home), "TMPDIR": f"{home}/tmp", "SLOWBOOK_LOCKS": str(home)}
    env |= {"SLOWBOOK_GUARD": level, "PYTHONDONTWRITEBYTECODE": "1", "USER": "someone"}
    env |= {"MPLCONFIGDIR": f"{home}/matplotlib"}
    found = Account(home, prefix, env)
    try:
        if found.run(sys.executable, "-c", "import slowbook").returncode:
            pytest.skip("that account cannot be had here, or cannot read this checkout")
        yield found
    finally:
        scratch.remove(str(home))


def snapshot(*folders):
    """Return all that could be changed about the files in these folders."""
    found = {}
    for path in (path for folder in folders for path in Path(folder).rglob("*")):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path] = content, status.st_mode, status.st_mtime_ns, status.st_ino
    return found
