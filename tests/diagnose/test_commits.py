"""Commits as arms: checked out aside, each importing its own code, on a fake clock."""

import hashlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from slowbook import Arm, BadInput, compare, trace
from slowbook.cli import commands
from slowbook_diagnose.comparing import regression_check, variants
from slowbook_diagnose.comparing.gains import line_gains
from slowbook_diagnose.git.commits import Repository
from support import findings, program, slowbook, write_notebook

LIBRARY = """
import clock
def step(model, x):
    clock.spend(0.02)
{}    return model(x).sum()
"""
SLOW_LINE = "    clock.spend(0.006)\n"
TRAIN = """
import torch, toolkit
assert open("data/rows.txt").read() == "untracked" and open("../beside.txt").read() == "outside"
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
while True:
    toolkit.step(model, torch.ones(2)).backward()
    optimizer.step()
"""
SAYING = "import toolkit\ndef build(device):\n    return [0], lambda _: {'said': toolkit.WORD}\n"
# As setuptools writes for a flat layout, where nothing is added to sys.path.
EDITABLE_FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        if name == "toolkit":
            return importlib.util.spec_from_file_location(name, {!r})
sys.meta_path.append(Finder)
"""


def git(*words):
    who = ["-c", "user.name=test", "-c", "user.email=", "-c", "protocol.file.allow=always"]
    return subprocess.check_output(["git", *who, *words], text=True).strip()


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(textwrap.dedent(text))


def commit(files):
    write(files)
    git("add", *files)
    git("commit", "--quiet", "--allow-empty", "-m", "A change")
    return git("rev-parse", "--short", "HEAD")


def everything():
    own = (p for p in Path().rglob("*") if p.is_file() and p.parts[0] not in ("runs", "reports"))
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in own}


@pytest.fixture(autouse=True)
def project(empty_folder, monkeypatch):
    write({"beside.txt": "outside", "my project/data/rows.txt": "untracked"})
    monkeypatch.chdir("my project")
    git("init", "--quiet")


def said(run, commits, env):
    arms = [run.at_commit(Arm("jobs/say.py:build", c, env=env), c) for c in commits]
    return trace(*arms, steps=1).steps.said.tolist()


@pytest.mark.parametrize("install", ["src", "path", "finder"])
def test_each_arm_imports_its_own_commit(open_run, install):
    home = Path("src" if install == "src" else "python/lib", "toolkit/__init__.py")
    commit({str(home): "from .words import WORD", "jobs/say.py": SAYING})
    commit({str(home.with_name("words.py")): "WORD = 'old'"})
    old, new = "HEAD~1", commit({str(home.with_name("words.py")): "WORD = 'new'"})
    write({str(home.with_name("words.py")): "WORD = 'unsaved'"})
    write({"../site/sitecustomize.py": EDITABLE_FINDER.format(str(home.absolute()))})
    paths = {"path": home.absolute().parent.parent, "finder": Path("../site").resolve()}
    env = {"PYTHONPATH": paths[install]} if install in paths else {}
    assert said(open_run(), [old, new, "."], env) == ["old", "new", "unsaved"]


def test_a_checkout_has_its_own_files_submodules_and_hash():
    for word in ("old", "new"):
        git("init", "--quiet", "../part")
        write({"../part/word.txt": word})
        git("-C", "../part", "add", ".")
        git("-C", "../part", "commit", "-m", word)
    git("submodule", "--quiet", "add", "../part", "part")
    git("-C", "part", "checkout", "--quiet", "HEAD~1")
    git("add", "part")
    old = commit({"was/tracked.txt": "old"})
    git("-C", "part", "checkout", "--quiet", "-")
    git("rm", "-r", "--cached", "was")
    commit({"later.py": ""})
    write({"was/tracked.txt": "new", "was/more.txt": "more", "__pycache__/x.pyc": ""})
    repository = Repository(Path())
    folder = Path(repository.checkout(old).folder)
    names = ("part/word.txt", "was/tracked.txt", "was/more.txt")
    assert [(folder / name).read_text() for name in names] == ["old", "old", "more"]
    assert not (folder / "later.py").exists() and not (folder / "__pycache__").exists()
    assert git("-C", folder, "rev-parse", "--short", "HEAD") == old
    del repository
    assert not folder.exists() and Path("data/rows.txt").exists()


def test_a_regression_check_names_the_line_and_leaves_the_tree_alone(fake_clock):
    commit({"train.py": TRAIN, "src/toolkit.py": LIBRARY.format("")})
    commit({"src/toolkit.py": "# Every line moves down.\n" + LIBRARY.format(SLOW_LINE)})
    write({"staged.py": "", "src/toolkit.py": "raise SystemExit"})
    git("add", "staged.py")
    before = everything()
    python = program("../own/python", f'touch ../used; exec "{sys.executable}" "$@"')
    base = git("rev-parse", "HEAD~1")  # in full, as CI gives it, it looks like a token
    options = ["--git", f"{base},HEAD", "--fail-if-slower", 5, "--python", python, "--steps", 4]
    done = slowbook("compare", "train.py", *options, "--json", "--device", "cpu")
    (finding,) = findings(done)
    assert done.returncode == 3 and everything() == before and Path("../used").exists()
    (line,), (phase,) = (finding["details"]["gained"][name] for name in ("lines", "phases"))
    assert (line["file"], line["line"]) == ("src/toolkit.py", 6)
    assert line["added"] == pytest.approx(0.3, abs=0.02) and phase["phase"] == line["phase"]
    markdown = Path(finding["run"], "summary.md").read_text()
    assert "`src/toolkit.py:6`" in markdown and "1.30×" in markdown and markdown in done.stderr
    assert f"`{base[:10]}`" in markdown
    old, new = finding["details"]["imported"].values()
    assert old["train.py"] == new["train.py"] and old["src/toolkit.py"] != new["src/toolkit.py"]
    assert "same_code" not in [caveat["code"] for caveat in finding["caveats"]]


def warnings(*arms):
    caveats = compare(*arms, steps=2, warmup=0).caveats()
    return [caveat["text"] for caveat in caveats if caveat["code"] == "same_code"]


def test_arms_that_should_differ_and_do_not_are_warned_of(open_run):
    commit({"jobs/say.py": SAYING, "src/toolkit.py": "WORD = 1"})
    commit({"README": "words"})
    run = open_run({"quick": True})
    arms = [run.at_commit(Arm("jobs/say.py:build", name), name) for name in ("HEAD~1", "HEAD")]
    assert "every Python file of yours" in warnings(*arms)[0]

    write({"old/say.py": SAYING, "old/lib/toolkit.py": "WORD = 1"})
    write({"new/say.py": SAYING + "# Changed", "new/lib/toolkit.py": "WORD = 2"})
    old, new = (Arm(f"{name}/say.py:build", name) for name in ("old", "new"))
    envs = [{"PYTHONPATH": os.path.abspath(f"{name}/lib")} for name in ("old", "new")]
    installed = old.but("old", env=envs[0])
    assert "old/lib/toolkit.py" in warnings(installed, new.but("new", env=envs[0]))[0]
    assert not warnings(installed, new.but("new", env=envs[1]))
    assert not warnings(installed, installed.but("again"))


def test_a_commit_without_the_target_is_refused(open_run):
    old = commit({"README": ""})
    commit({"jobs/say.py": SAYING})
    with pytest.raises(BadInput, match=f"{old} has no jobs/say.py"):
        said(open_run(), [old], {})


@pytest.mark.parametrize(
    "words, message",
    [
        ("compare a.py --git HEAD", "only one variant"),
        ("compare a.py --git HEAD,mian", "no commit 'mian'"),
        ("compare a.py --git HEAD,. --vary n=1,2", "--vary and --git were given"),
        ("compare a.py a.py --python sh --python sh", "several targets and several --python"),
        ("compare a.py --python sh", "only one variant"),
        ("compare a.py --env A", "NAME=V1,V2"),
        ("bisect a.py --good HEAD --bad HEAD~1", "must be an ancestor"),
        ("bisect a.py --good 2.1.2 --bad HEAD", "two of a kind"),
        ("bisect a.py --good 2.6.0 --bad 2.1.2", "Swap them"),
        ("diagnose a.py --python sh --python sh", "takes one --python"),
    ],
)
def test_bad_combinations_are_refused_before_anything_starts(words, message, capsys):
    commit({"a.py": ""})
    commit({"a.py": "#"})
    assert commands.run_command(words.split()) == 2
    assert message in capsys.readouterr().err and not list(Path().glob("runs/*"))


def test_a_users_own_notebook_of_that_name_is_left_alone():
    assert variants.check_parameters({"targets": ["a.py"]}) is None


def test_a_copy_of_an_older_notebook_says_that_it_lacks_the_option(capsys):
    write_notebook("compare")
    write({"a.py": ""})
    assert commands.run_command(["compare", "a.py", "--git", "HEAD,."]) == 2
    assert "had no parameter" in capsys.readouterr().err


@pytest.mark.slow
def test_bisect_names_the_commit_and_skips_a_broken_one(fake_clock):
    good = commit({"train.py": TRAIN, "src/toolkit.py": LIBRARY.format("")})
    texts = [LIBRARY.format(SLOW_LINE * (n >= 11)) for n in range(1, 17)]
    texts[7] = "raise ValueError('half done')"
    commits = [commit({"src/toolkit.py": text, "notes": str(n)}) for n, text in enumerate(texts)]
    options = ["--good", good, "--bad", "HEAD", "--steps", 4, "--json", "--device", "cpu"]
    (finding,) = findings(slowbook("bisect", "train.py", *options))
    details = finding["details"]
    assert [details["last_good"], details["first_slow"]] == commits[9:11]
    assert details["skipped"] == [commits[7]] and details["gained"]["lines"][0]["line"] == 5
    assert "same_code" not in [caveat["code"] for caveat in finding["caveats"]]


def test_a_merge_counts_as_one_commit():
    good = commit({"a": ""})
    git("checkout", "--quiet", "-b", "side")
    commit({"b": ""})
    git("checkout", "--quiet", "-")
    own = commit({"c": ""})
    git("merge", "--quiet", "--no-edit", "side")
    line = [each[: len(own)] for each in Repository(Path()).between(good, "HEAD")]
    assert line == [own, git("rev-parse", "--short", "HEAD")]


def test_a_rewritten_line_gains_only_the_difference():
    def rows(*lines):
        usual = {"file": "a.py", "line": 1, "cell": None, "phase": "forward", "function": "f"}
        return [usual | {"source": source, "share": share} for source, share in lines]

    found = line_gains(rows(("same", 0.5), ("old", 0.5)), rows(("same", 0.5), ("new", 0.7)))
    assert {e["source"]: e["added"] for e in found} == pytest.approx({"same": 0, "new": 0.2})


def test_source_stays_text_in_markdown():
    assert regression_check.code("a | `b` <i>") == "``` a \\| `b` <i> ```"
