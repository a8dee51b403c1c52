"""What works on macOS and Windows, tried here by hiding the names that those systems lack."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from made_up_traces import MadeUpTrace
from support import ROOT, findings

# The libraries come first, since they have their own code for each system.
HIDING = """
import os, runpy, signal, sys
import jinja2, matplotlib.pyplot, nbconvert, pandas, psutil, scipy.stats, seaborn
system, program, *sys.argv[1:] = sys.argv[1:]
hidden = "SIGRTMIN sched_getaffinity sched_setaffinity getxattr listxattr O_PATH waitid"
if system == "win32":
    hidden += " SIGHUP SIGKILL SIGSTOP SIGCONT SIGUSR1 SIGCHLD fork getuid geteuid killpg statvfs"
    hidden += " O_NOFOLLOW uname register_at_fork"
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
for name in hidden.split():
    for module in (os, signal):
        vars(module).pop(name, None)
sys.platform = system
run = runpy.run_module if program == "slowbook" else runpy.run_path
run(program, run_name="__main__")
"""


@pytest.fixture(params=["darwin", "win32"])
def there(request):
    # Windows reads text in a code page by default, and not in UTF-8.
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    def run(*arguments):
        command = [sys.executable, "-c", HIDING, request.param, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=env)

    return run


def test_traces_are_read_and_runs_are_listed_and_reported(there):
    MadeUpTrace().kernel("aten::mm", 0, 0, 50).write()
    (finding,) = findings(there("slowbook", "diagnose", "trace.json", "--json"))
    assert finding["causes"][0]["kind"] == "host_work" and Path(finding["report"]).is_file()
    shutil.copytree(ROOT / "tests/fixtures/format-1-43ec46e", "runs", dirs_exist_ok=True)
    Path("own.py").write_text(
        "from slowbook import compare_traces, load_runs, read_trace, show_timeline\n"
        "show_timeline(found := read_trace('trace.json'))\n"
        "print(compare_traces(found, found).phases, len(load_runs()))"
    )
    for arguments, expected in {
        ("slowbook", "--help"): "diagnose",
        ("slowbook", "list"): "missing_prefetch",
        ("slowbook", "report"): "diagnose-87a595.html",
        ("own.py",): "added",
    }.items():
        done = there(*arguments)
        assert done.returncode == 0 and expected in done.stdout, done.stderr


def test_all_else_says_that_it_needs_linux(there):
    Path("job.py").write_text("from slowbook import compare")
    for arguments in (
        ("slowbook", "run"),
        ("slowbook", "diagnose", "job.py"),
        ("slowbook", "environments"),
        ("job.py",),
        (ROOT / "scripts/setup_env.py",),
    ):
        done = there(*arguments)
        assert done.returncode and "Linux, or WSL 2" in done.stderr, done.stderr
    assert not Path("runs").exists()
