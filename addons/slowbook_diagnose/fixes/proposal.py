"""The record of a proposed fix, and the collection of proposals from kinds/."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from slowbook_diagnose.causes.cause import Found
from slowbook_diagnose.fixes import kinds
from slowbook_diagnose.fixes.inside.switches import Settings
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.profile.inside.recording import own_failure
from slowbook_diagnose.profile.inside.switches import Switch
from slowbook_diagnose.profile.measurements import Measurements

# What a fix may change, the mildest first. The last two are never in a patch.
CHANGES = ("nothing", "rounding", "sample order", "precision", "behaviour")
COMPILING = "torch.compile"  # the group that is tried last, and only on a large budget
LOADER = "loader"  # the group of loader settings and threads, which are chosen together
UNCHANGED = Settings({})  # the job's own loader settings, with a new iterator
Causes = Mapping[str, Found]  # by their kind


class Proposal(NamedTuple):
    """A proposed fix. It has a `switch` for the running job, a source edit to `write`, or both."""

    change: str
    share: float  # the most of the job's time that it could save
    advice: str  # what the user should write, once it is confirmed
    switch: Switch | None = None  # from inside/switches.py
    write: Callable[[Patch], None] | None = None  # it raises `Unwritable` where it cannot
    causes: tuple[str, ...] = ()  # the kinds of cause that it fixes
    changes: str = "nothing"  # one of CHANGES
    preconditions: tuple[Precondition, ...] = ()
    risk: str = ""  # in sentences: why it is only suggested, and never in the patch
    group: str = ""  # fixes that share it are alternatives, the simplest first
    # How it is measured.
    ratios: Sequence[float] = ()  # measured by a probe, so that it needs no quick test
    against: Switch | None = None  # the switch of its baseline, if that needs one
    needs_new_process: bool = False
    needs_whole_epochs: bool = False
    changes_loading: bool = False

    @property
    def changes_results(self) -> bool:
        """Whether the fix changes the precision or the training, and so is never in a patch."""
        return self.changes in CHANGES[-2:]

    @property
    def overrides(self) -> dict[str, Any] | None:
        """The settings that apply this fix at the job's launch, or None if it needs more."""
        return self.switch.overrides if isinstance(self.switch, Settings) else None


def propose_fixes(
    measured: Measurements, causes: list[Found]
) -> tuple[list[Proposal], dict[str, str]]:
    """Return every fix that applies to the profiled job, and any errors in proposing fixes."""
    by_kind, proposals, failed = {cause.kind: cause for cause in causes}, list[Proposal](), {}
    for name in sorted(module.name for module in pkgutil.iter_modules(kinds.__path__)):
        module = importlib.import_module(f"{kinds.__name__}.{name}")
        try:
            proposals += module.propose(measured, by_kind) if hasattr(module, "propose") else []
        except Exception as error:  # one fix must not lose the others
            failed[f"the fix {name}"] = own_failure(error)
    return proposals, failed
