import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support import ROOT, findings, slowbook, write_notebook

COMPARE = "compare(Arm('work', 'a'), Arm('work', 'b'), steps=count)"


def test_lists_the_notebooks_and_their_parameters():
    listed = slowbook("list").stdout
    assert "queue_starvation" in listed and "versions=" in listed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["queue_starvatoin"], "Did you mean queue_starvation"),
        (["queue_starvation", "-p", "widht", "8"], "Did you mean width"),
        (["-p", "width", "8"], "missing_prefetch has no parameter width"),
        (["--budget", "-3"], "nearest is 1"),
        (["--budget", "0"], "nearest is 1"),
        (["--device", "cuda:99"], "no device cuda:99"),
        (["-f", "absent.yaml"], "Cannot read absent.yaml"),
        (["--runs", os.devnull], "not a writable folder"),
    ],
)
def test_bad_input_exits_2_and_makes_no_run(arguments, message):
    done = slowbook("run", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr
    assert not Path("runs").exists()


@pytest.mark.slow
def test_a_failed_workload_exits_1_after_the_other_notebooks_have_run():
    write_notebook("broken", COMPARE, workload="def build(device):\n    raise KeyError('mine')")
    write_notebook("quitter", "import sys; sys.exit(0)", "run.conclude()")
    write_notebook(
        "sound", COMPARE, "assert 'torch' not in __import__('sys').modules", "run.conclude()"
    )
    folders = ["--runs", "my {runs} é", "--reports", "my {pages}"]
    done = slowbook(
        "run", "broken", "quitter", "sound", "--quick", "--json", "-p", "count", 2, *folders
    )
    broken, quitter, sound = findings(done)
    assert done.returncode == 1
    assert "raise KeyError('mine')" in broken["error"] and broken["error"] in done.stderr
    assert [f["status"] for f in (broken, quitter, sound)] == ["failed", "failed", "finished"]
    assert Path(broken["run"], "workloads/work.py").exists() and Path(broken["report"]).exists()
    stored = json.loads(Path(sound["run"], "finding.json").read_text())
    assert stored | {"run": sound["run"], "report": sound["report"]} == sound
    assert sound["parameters"]["count"] == 2

    shutil.move(sound["run"], "elsewhere")
    assert slowbook("report", "elsewhere").returncode == 0
    page = Path(sound["report"])
    assert Path("reports", page.name).read_text() == page.read_text()


def papermill(*arguments):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    line = [sys.executable, "-m", "papermill", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | {"PATH": path})


def test_plain_papermill_raises_the_same_error():
    done = papermill(write_notebook("plain"), "out.ipynb", "-p", "cuont", 2)
    message = slowbook("run", "plain", "-p", "cuont", 2).stderr.splitlines()[0]
    assert done.returncode and "Did you mean count" in message and message in done.stderr
    assert not Path("runs").exists()


def test_plain_papermill_writes_a_report():
    notebook = write_notebook("plain", COMPARE, "run.conclude()")
    assert papermill(notebook, "out.ipynb", "-p", "quick", "true").returncode == 0
    assert "Quick smoke run" in next(Path("reports").glob("*plain*.html")).read_text()


def test_a_wheel_carries_the_notebooks_and_init_keeps_edits():
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    assert Path("site/slowbook/publish/templates/report.html.j2").exists()
    Path("site/slowbook/notebooks/only_in_the_wheel.ipynb").write_text("{}")
    Path("mine").mkdir()
    Path("mine/queue_starvation.ipynb").write_text("edited")
    assert slowbook("init", "mine", env=os.environ | {"PYTHONPATH": "site"}).returncode == 0
    assert Path("mine/queue_starvation.ipynb").read_text() == "edited"
    assert {"only_in_the_wheel.ipynb", "missing_prefetch.ipynb"} <= set(os.listdir("mine"))


def test_colabs_settings_for_ipython_do_not_stop_the_kernel(monkeypatch):
    Path("ipython/profile_default").mkdir(parents=True)
    Path("ipython/profile_default/ipython_config.py").write_text(
        "c.IPKernelApp.kernel_class = 'google.colab._kernel.Kernel'\n"
        "c.InteractiveShellApp.extensions = ['google.colab']\n"
        "c.InteractiveShellApp.reraise_ipython_extension_failures = True\n"
    )
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    done = slowbook("run", write_notebook("mine", "run.conclude()"))
    assert done.returncode == 0, done.stdout + done.stderr
