"""Run as a program: random file operations, by seed, printing all that a script could see."""

import errno
import mmap
import os
import random
import shutil
import stat
import sys
import tempfile
from pathlib import Path

NAMES = ["a", "b", "new", "sub", "sub/c", "sub/new", "sub/deep", "sub/deep/d", "new/x", "to_a"]
NAMES += ["out", "out/e", "out/new", "sub/../a", "../elsewhere/e", "empty", "empty/", "broken"]


def lay_out(project):
    os.makedirs(project / "sub/deep")
    os.makedirs(project / "empty")
    os.makedirs(project.parent / "elsewhere")
    for name in ("a", "b", "sub/c", "sub/deep/d", "../elsewhere/e"):
        (project / name).write_text(f"precious {name}")
    (project / "to_a").symlink_to("a")
    (project / "broken").symlink_to("sub/new")
    (project / "out").symlink_to(project.parent / "elsewhere")


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)
        return file.name == path


def through_a_map(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 33


def temporary_then_replace(folder, path):
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        file.write(b"gone")
    Path(folder, "part").write_text("whole")
    os.replace(Path(folder, "part"), path)


def by_descriptor(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.close(os.open("made", os.O_CREAT | os.O_WRONLY, 0o644, dir_fd=descriptor))
        return sorted(os.listdir(descriptor))
    finally:
        os.close(descriptor)


def from_within(folder):
    start = os.getcwd()
    os.chdir(folder)
    try:
        return os.path.relpath(os.getcwd(), start), sorted(os.listdir()), sorted(os.listdir(".."))
    finally:
        os.chdir(start)


def described(path):
    status = os.lstat(path)
    return status.st_mode, stat.S_ISREG(status.st_mode) and status.st_size


OPERATIONS = {
    "write": lambda p, q: write(p, "w", "written"),
    "append": lambda p, q: write(p, "a", " more"),
    "update": lambda p, q: write(p, "r+", "UP"),
    "create": lambda p, q: write(p, "x", "first"),
    "read": lambda p, q: Path(p).read_text(),
    "map": lambda p, q: through_a_map(p),
    "truncate": lambda p, q: os.truncate(p, 3),
    "chmod": lambda p, q: os.chmod(p, 0o750),
    "utime": lambda p, q: (os.utime(p, (5, 5)), os.stat(p).st_mtime),
    "remove": lambda p, q: os.remove(p),
    "mkdir": lambda p, q: os.mkdir(p),
    "makedirs": lambda p, q: os.makedirs(p, exist_ok=True),
    "rmdir": lambda p, q: os.rmdir(p),
    "rmtree": lambda p, q: shutil.rmtree(p),
    "rename": lambda p, q: os.rename(p, q),
    "set aside": lambda p, q: os.rename("sub", q),
    "symlink": lambda p, q: os.symlink(os.path.abspath(p), q),
    "copy": lambda p, q: shutil.copy2(p, q) and None,
    "temporary": temporary_then_replace,
    "descriptor": lambda p, q: by_descriptor(p),
    "chdir": lambda p, q: from_within(p),
    "lstat": lambda p, q: described(p),
    "list": lambda p, q: sorted((e.name, e.is_dir(), e.is_symlink()) for e in os.scandir(p)),
    "resolve": lambda p, q: os.path.relpath(os.path.realpath(p)),
}


def tree():
    for parent, folders, files in sorted(os.walk("..")):
        for path in (Path(parent, name) for name in sorted(folders + files)):
            yield str(path), described(path), path.is_file() and path.read_text()


def perform(project, seed):
    os.chdir(project)
    rng = random.Random(seed)
    for _ in range(25):
        name, names = rng.choice(list(OPERATIONS)), rng.sample(NAMES, 2)
        paths = [os.path.join(project, each) if rng.random() < 0.4 else each for each in names]
        try:
            seen = OPERATIONS[name](*paths)
        except (OSError, ValueError) as error:
            seen = errno.errorcode.get(getattr(error, "errno", 0), type(error).__name__)
        print(seed, name, names, seen)
    print(seed, *tree())


if __name__ == "__main__":
    sandboxed, *projects = sys.argv[1:]
    if sandboxed == "sandboxed":
        from slowbook_sandbox.inside import Sandbox

        Sandbox([])
    for seed, project in enumerate(projects):
        perform(project, seed)
