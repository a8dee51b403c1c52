"""What a fix relies on, and the check of that against a rehearsal of the job as it is."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from slowbook.records.location import Location
from slowbook.records.rehearsal import Branch, LoaderUse, Rehearsal


class Reliance(NamedTuple):
    """Whatever this does not catch shows when the patched job is rehearsed in its turn."""

    risk: str  # how the fix could change the job if this does not hold, beginning with "if"
    broken_by: Callable[[Rehearsal], Iterator[str]] = lambda rehearsal: iter(())  # its reasons
    names: str = ""  # a pattern. A branch that was not reached may break it, if it uses such a name
    loader_at: Location | None = None  # and if it sets something that this line's loaders read
    assigns: bool = False  # and if it changes any state that a kept result may be made from

    def rests_on(self, rehearsal: Rehearsal) -> Branch | None:
        reads = {name for each in loaders_of(rehearsal, self.loader_at) for name in each.reads}
        for branch in rehearsal.unreached:
            is_named = self.names and any(re.search(self.names, n, re.I) for n in branch.names)
            calls_its_maker = self.loader_at and self.loader_at.function in branch.names
            is_named = is_named or (self.assigns and _may_change_state(branch))
            if is_named or calls_its_maker or reads.intersection(branch.assigned):
                return branch
        return None


def _may_change_state(branch: Branch) -> bool:
    changing = r"\w*[^_]_|load\w*|train|update\w*|append|set\w*"
    return bool(branch.assigned) or any(re.fullmatch(changing, name) for name in branch.names)


def loaders_of(rehearsal: Rehearsal, made_at: Location | None) -> list[LoaderUse]:
    """An edit to a line reaches every loader that the line makes, whoever calls it."""
    return [each for each in rehearsal.loaders if made_at and each.made_at == made_at]


def of_loaders(
    risk: str, made_at: Location | None, why_not: Callable[[LoaderUse], str]
) -> Reliance:
    def broken_by(rehearsal: Rehearsal) -> Iterator[str]:
        return filter(None, map(why_not, loaders_of(rehearsal, made_at)))

    return Reliance(risk, broken_by, "dataset|transform|loader|sampler", made_at)
