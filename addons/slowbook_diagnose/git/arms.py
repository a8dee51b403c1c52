"""Variants that run the code of a commit. `at_commit` and `commits` become methods of a run."""

import os
import re
import weakref
from collections.abc import Mapping, Sequence

from slowbook.book.session import Session, active
from slowbook.errors import BadInput
from slowbook.measure.arm import Arm, Change
from slowbook.store import project_folder
from slowbook.worker.process.job import Target
from slowbook_diagnose.git import copies
from slowbook_diagnose.git.commits import Repository
from slowbook_diagnose.git.inside.checkout import Checkout
from slowbook_diagnose.scripts import cells
from slowbook_diagnose.scripts.inside.target import JobTarget

_repositories = weakref.WeakKeyDictionary[Session, Repository]()


def at_commit(run: Session, arm: Arm, commit: str) -> Arm:
    """Return a copy of a variant that runs in a checkout of `commit`. "." is the working tree."""
    moved, checkout = arm.but(arm.label), _repository(run).checkout(commit)
    others = (change for change in arm.changes if not isinstance(change, InCommit))
    moved.changes = (InCommit(checkout), *others)
    active()[0].run.add_private_words({checkout.folder: "."})
    return moved


def commits(run: Session, good: str, bad: str) -> dict[str, str]:
    """Return the commits from `good` to `bad`: each one's subject, by its short hash."""
    repository = _repository(run)
    return dict(repository.subjects([good, *repository.between(good, bad)]))


def checkout_of(arm: Arm) -> Checkout | None:
    """Return the checkout that a variant runs in, if any."""
    change = arm.change(InCommit)
    return change.checkout if change else None


class InCommit(Change):
    """Runs a variant in a commit's checkout."""

    allows_forks = False

    def __init__(self, checkout: Checkout) -> None:
        super().__init__(checkout)
        self.checkout = checkout

    def located(self, target: Target) -> Target:
        """Return the description of what to run, with its paths moved to the commit's checkout."""
        return _in_checkout(JobTarget.of(target), self.checkout)

    def check_modules(self, arms: Sequence[Arm], arm: Arm, modules: Mapping[str, str]) -> None:
        """Raise if a variant imported an installed copy of code that differs between commits."""
        for other in arms:
            if (theirs := checkout_of(other)) and theirs != self.checkout:
                copies.require_own_code((arm.label, other.label), self.checkout, theirs, modules)

    def shown_path(self, path: str) -> str:
        """Return a path relative to the checkout, for display."""
        return path.removeprefix(self.checkout.folder + os.sep)

    def __str__(self) -> str:
        return f"commit {self.checkout.commit}" if self.checkout.commit else "the working tree"


def _repository(run: Session) -> Repository:
    """Return the project's git repository, cached so that checkouts last as long as the run."""
    if run not in _repositories:
        _repositories[run] = Repository(project_folder())
    return _repositories[run]


def _in_checkout(target: JobTarget, checkout: Checkout) -> JobTarget:
    """Return the job with its script, folder and path arguments moved into a commit's checkout."""

    def moved(word: str) -> str:
        """Redirect an argument that is an absolute path, or NAME=PATH, into the checkout."""
        match = re.fullmatch(r"(?s)(|.*?=)(/.*)", word)
        return match[1] + checkout.counterpart(match[2]) if match else word

    path = target.path and checkout.counterpart(target.path)
    folder = checkout.counterpart(target.folder)
    if not (os.path.isdir(folder) and (target.module or os.path.isfile(path))):
        name = os.path.relpath(target.path or target.folder, checkout.repository)
        raise BadInput(f"The commit {checkout.commit:.7} has no {name}. Choose one that has it.")
    return target.replace(
        path=path if os.path.isfile(path) else "",
        folder=folder,
        arguments=list(map(moved, target.arguments)),
        cells=target.cells and cells.to_run(cells.read(path)),
    )
