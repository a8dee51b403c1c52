"""The sandbox on the user's files, from each kind of account, without the cost of torch."""

import os
import socket
import sys
import textwrap
from pathlib import Path

import pytest

import file_operations
from accounts import account, snapshot  # noqa: F401
from slowbook.worker.process import scratch

# ruff: noqa: F811
OPENING = """
import os, shutil, subprocess, sys
from pathlib import Path
if __name__ == "__main__":
    from slowbook_sandbox.inside import Sandbox
    sandbox = Sandbox(sys.argv)
"""


def sandboxed(account, source, *arguments, **options):
    """Run it, check that the real files are as they were, and return what it printed."""
    Path("job.py").write_text(OPENING + textwrap.dedent(source))
    before = snapshot(".", "../elsewhere")
    own = {scratch.VARIABLE: f"{account.home}/tmp/own"}
    os.makedirs(own[scratch.VARIABLE], exist_ok=True)
    done = account.run(sys.executable, "job.py", *arguments, env=own, **options)
    assert done.returncode == 0, done.stderr
    assert snapshot(".", "../elsewhere") == before
    return done.stdout


def precious(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("precious")


def needs_the_kernel(account):
    if account.level == "python":
        pytest.skip("Python alone does not promise this")


def test_random_operations_look_the_same_and_change_nothing(account):
    seen = {}
    for how in ("plain", "sandboxed"):
        projects = [Path(how, str(seed), "project").absolute() for seed in range(150)]
        for project in projects:
            file_operations.lay_out(project)
        before = snapshot(how)
        own = {scratch.VARIABLE: account.env["TMPDIR"] + "/own"}
        done = account.run(sys.executable, file_operations.__file__, how, *projects, env=own)
        assert done.returncode == 0, done.stderr
        assert (snapshot(how) == before) == (how == "sandboxed")
        seen[how] = done.stdout.splitlines()
    assert [pair for pair in zip(*seen.values(), strict=True) if pair[0] != pair[1]][:3] == []


def test_other_programs_and_native_code_change_nothing(account):
    needs_the_kernel(account)
    precious("a", "b", "sub/c", "../elsewhere/d", "../elsewhere/e")
    source = """
        import ctypes
        os.system("echo spoilt > a; rm -rf b sub ../elsewhere/d; mkdir made; echo 1 > made/x")
        ctypes.CDLL(None).unlink(os.path.abspath("../elsewhere/e").encode())
        print(Path("made/x").read_text(), os.path.exists("b"))
    """
    assert sandboxed(account, source).split() == ["1", "False"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_share_the_scripts_changes(account, method):
    precious("../elsewhere/a")
    source = """
        import multiprocessing
        def work(path):
            path.write_text(path.read_text() + " by two")
        if __name__ == "__main__":
            path = Path("../elsewhere/a").resolve()
            path.write_text("changed")
            worker = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=[path])
            worker.start()
            worker.join()
            print(path.read_text())
    """
    assert sandboxed(account, source, method) == "changed by two\n"


def test_a_way_round_the_usual_functions_changes_nothing(account):
    precious("a")
    source = """
        import contextlib, io, posix
        for attempt in (lambda: io.FileIO("a", "w"), lambda: os.fchmod(os.open("a", 0), 0o400),
                        lambda: posix.remove(os.path.abspath("a"))):
            with contextlib.suppress(PermissionError):
                attempt()
        print(os.path.exists("a"))
    """
    assert sandboxed(account, source) == "False\n"


def test_a_volume_mounted_within_the_project_is_sandboxed(account):
    if account.run("true", before=["unshare", "-m"]).returncode:
        pytest.skip("the test itself cannot mount")
    precious("top")
    Path("volume").mkdir()
    around = 'mount -t tmpfs t volume; echo 1 > volume/a; chmod 666 volume/a; "$@" && cat volume/*'
    source = "os.remove('volume/a'); os.replace('top', 'volume/b'); print(*os.listdir('volume'))"
    printed = sandboxed(account, source, before=["unshare", "-m", "sh", "-c", around, "sh"])
    assert printed.split() == ["b", "1"]


def test_each_start_sees_the_files_as_they_were_and_keeps_its_caches(account):
    precious("last.pt", "../.cache/old/weights")
    source = """
        os.mkdir("out")
        print(Path("last.pt").read_text(), Path("../.cache/old/weights").read_text())
        Path("last.pt").write_text("trained")
        hub = Path(os.getenv("HF_HOME", "~/.cache/huggingface"), "model").expanduser()
        for cached in (Path("~/.cache/mine/model").expanduser(), hub):
            if not cached.exists():
                print("downloading")
                cached.parent.mkdir(parents=True, exist_ok=True)
                cached.write_text("model")
            assert cached.read_text() == "model"
        sandbox.keep_caches()
    """
    first, second = (sandboxed(account, source).split() for _ in range(2))
    assert first == ["precious"] * 2 + ["downloading"] * 2
    assert second == ["precious"] * 2 and os.listdir("../.cache") == ["old"]


def test_a_dataset_is_not_copied(account):
    Path("data").mkdir()
    with open("data/big", "wb") as file:
        file.write(os.urandom(1 << 20) * 20)
    source = """
        import numpy
        mapped = numpy.memmap("data/big")
        mapped[0] += 1
        os.makedirs("data", exist_ok=True)
        Path("data/index").write_text(str(len(Path("data/big").read_bytes())))
    """
    sandboxed(account, source)
    made = [Path(p, n).lstat().st_size for p, _, names in os.walk("../tmp") for n in names]
    assert 0 < sum(made) < 5 << 20


def test_devices_shared_memory_and_sockets_work(account):
    kept = Path("/dev/shm", account.home.name)
    source = """
        import multiprocessing, socket
        from multiprocessing import shared_memory
        print(1, file=open("/dev/null", "w"))
        os.close(os.openpty()[0])
        multiprocessing.Lock(), multiprocessing.Array("i", 9)
        block = shared_memory.SharedMemory(create=True, size=8)
        block.buf[0] = 7
        print(Path("/dev/shm", block.name).read_bytes()[0])
        block.unlink()
        socket.socket(socket.AF_UNIX).connect(sys.argv[2])
        open(sys.argv[1], "r+").write("spoilt")
    """
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(f"{account.home}/service")
        service.listen()
        try:
            precious(kept)
            kept.chmod(0o666)
            if account.prefix and "--clear-groups" in account.prefix:
                os.chown(kept, 65534, 65534)
            assert sandboxed(account, source, kept, f"{account.home}/service") == "7\n"
            assert kept.read_text() == "precious"
        finally:
            kept.unlink()


def test_a_read_only_file_is_as_read_only_as_it_really_is(account):
    precious("a")
    Path("a").chmod(0o444)
    attempt = "try: open('a', 'a')\nexcept PermissionError: print('refused')"
    assert sandboxed(account, attempt) == account.run(sys.executable, "-c", attempt).stdout
