"""What must hold of a job for a fix to be safe, and the check of that against the job's run."""

import re
from collections.abc import Callable
from typing import NamedTuple

from slowbook.records.location import Location
from slowbook_diagnose.training.coverage import Piece
from slowbook_diagnose.training.inside.records import LoaderUse, TrainingRun


class Precondition(NamedTuple):
    """Something that must hold for a fix to be safe. The training check catches the rest."""

    risk: str  # how the fix could change the job if this does not hold, beginning with "if"
    names: str = ""  # a regex. Code that did not run could break the fix if it uses such a name
    loader_at: Location | None = None  # or if that code could change a loader that this line makes
    broken_by: Callable[[LoaderUse], str] = lambda use: ""  # why a loader is unsafe, or ""

    def loaders(self, run: TrainingRun) -> list[LoaderUse]:
        """Return every DataLoader created at the line that the fix edits, as all are affected."""
        return [use for use in run.loaders if self.loader_at and use.made_at == self.loader_at]

    def could_be_broken_by(self, piece: Piece, run: TrainingRun) -> bool:
        """Say whether a piece of code that did not run could break this precondition."""
        if self.names and any(re.search(self.names, name, re.I) for name in piece.names):
            return True
        if self.loader_at and self.loader_at.function in piece.names:  # it makes another loader
            return True
        return any(piece.may_change.intersection(use.names) for use in self.loaders(run))
