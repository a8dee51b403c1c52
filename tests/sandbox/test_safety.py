"""Whole commands on scripts that would do damage, from each kind of account."""

import json
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from accounts import PREFIXES, account, snapshot  # noqa: F401
from slowbook import temporary
from support import ROOT, command, has_ended, wait_for

# ruff: noqa: F811
three_accounts = pytest.mark.parametrize("account", PREFIXES, indirect=True)
TRAINING = """
import os, shutil, sys, torch
from pathlib import Path
weight = torch.ones(1, requires_grad=True)
optimizer, first = torch.optim.SGD([weight], 0.1), 0
{before}
for epoch in range(first, 2):
    for batch in torch.utils.data.DataLoader(range(3)):
        (weight * batch).sum().backward()
        optimizer.step()
    {after}
"""
ORDINARY = """
import numpy, sqlite3, subprocess, tarfile, tempfile
import own_module
numpy.savetxt("loss.txt", [1.0])
os.makedirs("c1"), shutil.copytree("c1", "c2"), tempfile.NamedTemporaryFile(dir="checkpoints")
tarfile.open("data.tar").extractall("data")
mapped = os.path.abspath("checkpoints/mapped.pt")
torch.save(torch.ones(1), mapped), torch.load(mapped, mmap=True)
sqlite3.connect(os.path.abspath("checkpoints/log.db")).execute("create table t (a)")
Path("made_on_import/log").touch()
if os.path.exists("last.pt"):
    first = torch.load("last.pt") + 1
os.replace("checkpoints/best.pt", "best.bak")
assert Path("best.bak").read_text() == "precious"
os.replace("weights.pt", "weights.bak"), torch.load("weights.bak", mmap=True)
os.remove(sys.argv[1])
daemon = [sys.executable, "-c", "import os, signal; os.fork() or signal.pause()", os.getcwd()]
subprocess.run(daemon, start_new_session=True)
os.write(1, b"\\xff not UTF-8")
"""


def train(before="", after="pass"):
    Path("train.py").write_text(TRAINING.format(before=textwrap.dedent(before), after=after))


def slowbook(account, *arguments, **options):
    folders = ["--runs", account.home / "runs", "--reports", account.home / "reports"]
    return account.run(*command(*arguments, *folders), **options)


def finding(account):
    (path,) = account.home.glob("runs/*/finding.json")
    return json.loads(path.read_text())


def processes_naming(word):
    listed = psutil.process_iter(["cmdline"])
    return [each for each in listed if str(word) in " ".join(each.info["cmdline"] or ())]


@pytest.mark.matrix
def test_a_script_does_its_ordinary_work_and_nothing_is_left_of_it(account):
    for name in ("best.pt", "old.pt"):
        Path("../elsewhere", name).write_text("precious")
    Path("checkpoints").symlink_to(account.home / "elsewhere")
    Path("own_module.py").write_text("import os; os.mkdir('made_on_import')")
    subprocess.run([sys.executable, "-c", "import torch; torch.save(1, 'weights.pt')"], check=True)
    shutil.make_archive("data", "tar", "../elsewhere")
    train(ORDINARY, "torch.save(epoch, 'last.pt'); torch.save(weight, 'checkpoints/best.pt')")
    before, level = snapshot(".", "../elsewhere"), account.level
    targets = [f"train.py {account.home}/elsewhere/old.pt"] * 2
    options = ["--steps", 12, "--budget", 1]  # more steps than it has, so it starts again
    done = slowbook(account, "compare", *targets, *options, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0, done.stderr
    assert snapshot(".", "../elsewhere") == before
    assert not processes_naming(account.home) and not list(account.home.glob("tmp/slowbook*"))
    found = finding(account)
    warned = "unprotected" in [caveat["code"] for caveat in found["caveats"]]
    assert found["guard"] == level
    assert warned == ("Only Python protects" in done.stderr) == (level == "python")


@three_accounts
@pytest.mark.matrix
def test_secrets_stay_out_of_the_run_and_the_page(account):
    train("print({'wandb_api_key': 'FAKEconfig0123'}, sys.argv[4])", "raise KeyError(sys.argv)")
    target = "train.py --hf_token hf_FAKEaB3dE5fG7hJ9kL1mN3pQ5 --password FAKEhunter --db {db} "
    target += "--api-key=sk-FAKE1234 --image_key=pixel_values"
    done = slowbook(account, "diagnose", target, "--set", "db=postgres://me:FAKEword@db.invalid")
    assert done.returncode == 1 and "KeyError" in done.stderr
    for folder in ("runs", "reports"):
        for path in (account.home / folder).rglob("*"):
            assert "FAKE" not in path.name and (path.is_dir() or b"FAKE" not in path.read_bytes())
    assert "image_key=pixel_values" in next(account.home.glob("reports/*diagnose*")).read_text()


@three_accounts
@pytest.mark.matrix
def test_a_job_that_takes_no_step_is_stopped_and_told_why(account):
    train("import clock\nwhile True: clock.spend(len(list(torch.utils.data.DataLoader(range(9)))))")
    trying = "import slowbook as s; s.try_step(s.Arm('train.py'))"
    done = account.run(sys.executable, "-c", trying, env={"PYTHONPATH": f"{ROOT}/tests/fake_clock"})
    assert "without a training step" in done.stderr


@three_accounts
@pytest.mark.matrix
def test_a_full_temporary_folder_is_named(account):
    if account.run("true", before=["unshare", "-m"]).returncode:
        pytest.skip("the test itself cannot mount")
    train(after="torch.save(torch.ones(1 << 20), 'last.pt')")
    small = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=2m t "$TMPDIR" && "$@"', "sh"]
    slowbook(account, "compare", "train.py", "train.py", before=small)
    assert f"no space left in the temporary folder, {account.home}/tmp" in finding(account)["error"]


@three_accounts
@pytest.mark.matrix
def test_a_hang_up_leaves_nothing_behind(account):
    train("os.system('setsid sleep 9999 &'); import signal; signal.pause()")
    process = account.start(*command("compare", "train.py", "train.py"), stderr=subprocess.PIPE)

    def family():
        members = psutil.Process(process.pid).children(recursive=True)
        with suppress(psutil.NoSuchProcess):  # one may end while it is looked at
            return members if any(member.name() == "sleep" for member in members) else None

    members = wait_for(family)
    process.send_signal(signal.SIGHUP)
    assert "Traceback" not in process.communicate()[1]
    wait_for(lambda: all(has_ended(member.pid) for member in members), 20)
    assert not list(account.home.glob("tmp/slowbook*"))


SLOW_SHUTDOWN = """
import asyncio, sys
from jupyter_client import AsyncKernelManager
from slowbook.cli import main

async def shut_down_slowly(self, usual=AsyncKernelManager.shutdown_kernel, **options):
    await usual(self, **options)
    await asyncio.sleep(2)  # nbclient asks once a second whether the kernel is alive

AsyncKernelManager.shutdown_kernel = shut_down_slowly
sys.exit(main())
"""


def test_an_interrupt_prints_no_traceback_when_the_kernel_is_slow_to_shut_down():
    train("os.system('sleep 9999 &'); import signal; signal.pause()")
    arguments = command("compare", "train.py", "train.py")[3:]
    process = subprocess.Popen(
        [sys.executable, "-c", SLOW_SHUTDOWN, *arguments], stderr=subprocess.PIPE, text=True
    )

    def job_has_started():
        with suppress(psutil.NoSuchProcess):
            members = psutil.Process(process.pid).children(recursive=True)
            return any(member.name() == "sleep" for member in members)

    wait_for(job_has_started)
    process.send_signal(signal.SIGTERM)
    said = process.communicate()[1]
    assert "Interrupted." in said
    assert "Traceback" not in said


@three_accounts
def test_an_interrupt_during_start_up_prints_no_traceback(account):
    Path("yaml.py").write_text("raise KeyboardInterrupt")
    done = account.run(*command("list"))
    assert done.returncode == 1 and done.stderr.startswith("Interrupted.")


@three_accounts
@pytest.mark.matrix
def test_report_spares_a_page_of_the_users_and_outlives_a_damaged_run(account):
    (stored,) = (ROOT / "tests/fixtures/format-1").iterdir()
    for name in ("good", "bad"):
        shutil.copytree(stored, account.home / "runs" / name)
    opened = account.home / "runs/bad/run.json"
    opened.write_text(
        json.dumps(json.loads(opened.read_text()) | {"name": "bad", "started": "1/2"})
    )
    index = account.home / "reports/index.html"
    index.parent.mkdir()
    index.write_text("<h1>My project</h1>")
    done = slowbook(account, "report")
    assert done.returncode == 2 and "was not written by slowbook" in done.stderr
    assert index.read_text() == "<h1>My project</h1>"

    index.unlink()
    done = slowbook(account, "report")
    assert done.returncode == 0 and "bad is damaged" in done.stderr
    (page,) = set(index.parent.iterdir()) - {index}
    # As an earlier release would have published it.
    page.with_name("bad.html").write_text(page.read_text().replace("2026-12-25T", "25/12/2026 "))
    assert slowbook(account, "report").returncode == 0 and page.name in index.read_text()


@three_accounts
@pytest.mark.matrix
def test_a_killed_command_leaves_nothing_behind(account):
    train("print('started', flush=True); import signal; signal.pause()")
    who = ["-c", "user.name=test", "-c", "user.email="]
    for words in (["init"], ["add", "."], *[["commit", "--allow-empty", "-m", "A change"]] * 2):
        assert account.run("git", *who, *words).returncode == 0
    line = command("compare", "train.py", "--git", "HEAD~1,HEAD")
    process = account.start(*line, stderr=subprocess.DEVNULL)
    wait_for(lambda: list(account.home.glob("tmp/slowbook*/t/*/stacks")))
    members = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_for(lambda: all(has_ended(member.pid) for member in members), 60)
    assert [path.name for path in account.home.glob("tmp/*")] == []


def test_what_a_killed_janitor_left_is_swept_up_and_nothing_else(tmp_path):
    starting = "from slowbook import temporary; import sys; own = temporary.folder(sys.argv[1])"
    dying = "; own.janitor.kill(); own.janitor.wait(); import os; os._exit(0)"
    (tmp_path / "slowbook-notes").mkdir()
    in_use = temporary.folder(str(tmp_path)).path
    subprocess.run([sys.executable, "-c", starting + dying, tmp_path], check=True)
    assert len(list(tmp_path.glob("slowbook-*"))) == 3
    subprocess.run([sys.executable, "-c", starting, tmp_path], check=True)
    assert set(tmp_path.glob("slowbook-*")) == {in_use, tmp_path / "slowbook-notes"}
