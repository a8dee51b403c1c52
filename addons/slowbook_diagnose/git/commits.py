"""Check out commits in a temporary folder. The user's tree, index and repository are only read."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slowbook import temporary
from slowbook.errors import BadInput
from slowbook.store import project_folder
from slowbook_diagnose.git.inside.checkout import Checkout

WORKING_TREE = "."
LEVELS_ABOVE = 2  # parent folders that are mirrored, so that a path such as ../data still works
_PLAIN_INDEX = ["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"]
_PLAIN_INDEX += ["-c", "core.fsmonitor=false", "-c", f"core.hooksPath={os.devnull}"]


class Repository:
    def __init__(self, folder: Path) -> None:
        try:
            self.root = Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()
        except BadInput as error:
            raise BadInput(f"Start slowbook inside the project's git repository. {error}") from None
        self._aside: tempfile.TemporaryDirectory[str] | None = None
        self._checkouts: dict[str, Checkout] = {}

    def commit(self, name: str) -> str:
        """Return the full hash of a branch, tag or hash, or raise BadInput."""
        try:
            return _git(self.root, "rev-parse", "--verify", "--end-of-options", name + "^{commit}")
        except BadInput:
            raise BadInput(
                f"git knows no commit {name!r} here. Give a branch, a tag or a hash, and fetch it "
                "first if this clone is shallow. A branch that is not checked out may be "
                f"origin/{name}."
            ) from None

    def subjects(self, names: list[str]) -> list[tuple[str, str]]:
        """Return each commit's short hash, with the first line of its message."""
        commits = [self.commit(names[0]), *names[1:]]
        options = ["--no-walk=unsorted", "--no-show-signature", "--format=%h %s"]
        listed = _git(self.root, "log", *options, *commits, "--").split("\n")
        return [line.partition(" ")[::2] for line in listed]

    def between(self, good: str, bad: str) -> list[str]:
        """Return the commits after `good` up to `bad`, oldest first. A merge counts as one."""
        span = f"{self.commit(good)}..{self.commit(bad)}"
        descendants = set(_git(self.root, "rev-list", "--ancestry-path", span, "--").split())
        if not descendants:
            raise BadInput(
                f"The good commit, {good}, must be an ancestor of the bad one, {bad}. Swap them, "
                f"or start from `git merge-base {good} {bad}`."
            )
        line = _git(self.root, "rev-list", "--first-parent", "--reverse", span, "--").split()
        return [commit for commit in line if commit in descendants]

    def checkout(self, name: str) -> Checkout:
        """Check out a commit in a temporary folder, which lasts as long as this object."""
        if name == WORKING_TREE:
            return Checkout(str(self.root), str(self.root))
        if (commit := self.commit(name)) not in self._checkouts:
            self._aside = self._aside or tempfile.TemporaryDirectory(dir=temporary.folder().path)
            folder = Path(self._aside.name, commit[:7]).resolve()
            for above in reversed([self.root, *self.root.parents][:LEVELS_ABOVE]):
                if above.name:
                    (folder / above.name).mkdir(parents=True)
                    _link_missing(above.parent, folder, but=above.name)
                    folder /= above.name
            _write(self.root, commit, folder)
            self._checkouts[commit] = Checkout(str(self.root), str(folder), commit)
        return self._checkouts[commit]


def repository_for(target: object) -> Repository:
    """Return the project's git repository, or raise BadInput if no job to run was named."""
    if not target:
        raise BadInput("Name the target that each commit is to run.")
    return Repository(project_folder())


def tracked(checkout: Checkout) -> list[str]:
    """Return the paths of a checkout's tracked files, including those of submodules."""

    def within(folder: Path) -> Iterator[Path]:
        """Yield the tracked files in a repository and its submodules."""
        for name in filter(None, _git(folder, "ls-files", "-z").split("\0")):
            is_a_submodule = (folder / name / ".git").exists() and not (folder / name).is_symlink()
            yield from within(folder / name) if is_a_submodule else [folder / name]

    return [str(path.relative_to(checkout.folder)) for path in within(Path(checkout.folder))]


def _write(tree: Path, commit: str, folder: Path) -> None:
    """Write a commit's files into a folder, with links to the tree's untracked files.

    The folder becomes a repository of its own, since many scripts ask git for their commit.
    """
    objects = (tree / _git(tree, "rev-parse", "--git-path", "objects")).resolve()
    _git(folder, "init", "--quiet", "--template=")
    (folder / ".git/objects/info/alternates").write_text(f"{objects}\n")
    (folder / ".git/HEAD").write_text(f"{commit}\n")
    # Through the user's repository, which has the settings for LFS and for partial clones.
    aside = {"GIT_INDEX_FILE": str(folder / ".git/index")}
    _git(tree, *_PLAIN_INDEX, "read-tree", commit, **aside)
    _git(tree, *_PLAIN_INDEX, f"--work-tree={folder}", "checkout-index", "--all", **aside)
    for entry in _git(tree, "ls-tree", "-r", "-z", commit).split("\0"):
        if entry.startswith("160000 "):  # a submodule
            (*_, its_commit), path = entry.partition("\t")[0].split(), entry.partition("\t")[2]
            _require_submodule(tree / path, its_commit, commit)
            _write(tree / path, its_commit, folder / path)
    for path in _git(tree, "ls-files", "--others", "--directory", "-z").split("\0"):
        if path:
            _link(tree / path, folder / path)


def _require_submodule(tree: Path, its_commit: str, commit: str) -> None:
    """Raise BadInput unless the clone has the submodule's commit."""
    with suppress(BadInput):
        if (tree / ".git").exists():
            _git(tree, "cat-file", "-e", its_commit)
            return
    raise BadInput(
        f"The commit {commit:.7} needs the submodule {os.path.relpath(tree)} at {its_commit:.7}, "
        "which this clone does not have. Run `git submodule update --init --recursive`, and "
        "`git fetch` within the submodule. In GitHub Actions, check out with submodules: recursive."
    )


def _link(in_tree: Path, aside: Path) -> None:
    """Symlink an untracked file or folder at `aside`, without hiding the commit's own files."""
    if "__pycache__" in in_tree.parts:  # which was compiled from other code
        return
    if not os.path.lexists(aside):
        if all(parent.is_dir() or not os.path.lexists(parent) for parent in aside.parents):
            aside.parent.mkdir(parents=True, exist_ok=True)
            aside.symlink_to(in_tree)
    elif in_tree.is_dir() and aside.is_dir() and not aside.is_symlink():
        _link_missing(in_tree, aside)


def _link_missing(in_tree: Path, aside: Path, but: str = "") -> None:
    """Symlink into the folder `aside` each entry of `in_tree` that it lacks, except `but`."""
    for entry in in_tree.iterdir() if os.access(in_tree, os.R_OK) else ():
        if entry.name != but and not aside.is_relative_to(entry):
            _link(entry, aside / entry.name)


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    """Run git in a folder, and return its output. A failure raises BadInput."""
    # A hook's variables would point every command at the user's own index.
    ours = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    env = {name: value for name, value in os.environ.items() if name not in ours} | variables
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True)
    except FileNotFoundError:
        raise BadInput("git is not on the path. Install it, to compare commits.") from None
    if done.returncode:
        raise BadInput(f"git said: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).rstrip("\n")
