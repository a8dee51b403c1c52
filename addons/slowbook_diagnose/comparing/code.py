"""Warn when variants that should differ in the user's files imported the same ones."""

from pathlib import Path

from slowbook.measure.arm import Arm
from slowbook.measure.trials import Experiment
from slowbook.records.findings import Caveat
from slowbook_diagnose.git.arms import checkout_of

_OWN_COPY = "one of them has its own copy"


def caveats(experiment: Experiment) -> list[Caveat]:
    """Return a caveat for each candidate that ran the same code as the baseline."""
    baseline, *candidates = experiment.arms
    texts = [_warning(experiment, baseline, arm) for arm in candidates]
    return [{"code": "same_code", "text": text} for text in texts if text]


def wrongly_shared(experiment: Experiment) -> list[str]:
    """Return a warning for each variant pair that has two versions of a file but imported one."""
    return [caveat["text"] for caveat in caveats(experiment) if _OWN_COPY in caveat["text"]]


def _warning(experiment: Experiment, first: Arm, second: Arm) -> str:
    """Return a warning if two variants ran the same code, or an empty string."""
    ours, theirs = experiment.code(first), experiment.code(second)
    if not (ours and theirs and _differ_only_in_files(first, second, ours, theirs)):
        return ""
    both = f"“{first.label}” and “{second.label}”"
    if shared := _wrongly_shared(ours, theirs):
        return (
            f"{both} ran the same code from {shared}, though {_OWN_COPY}. An "
            "editable install does that. Use --git, or set PYTHONPATH for each."
        )
    if sorted(ours.values()) != sorted(theirs.values()):
        return ""
    return (
        f"{both} ran the same code: every Python file of yours that they imported was identical. "
        "Unless they differ in a config or data file, the change was not measured. Check that "
        "it is committed, and that the job does not import an installed copy."
    )


def _differ_only_in_files(first: Arm, second: Arm, *codes: dict[str, str]) -> bool:
    """Say whether two variants can differ only through their source files."""
    if checkout_of(first) or checkout_of(second):
        return checkout_of(first) != checkout_of(second) or first.label != second.label
    names = ("python", "env", "outside", "settings", "job_changes")
    if any(getattr(first, name) != getattr(second, name) for name in names):
        return False
    scripts = [Path(next(iter(code))) for code in codes]
    rests = [
        arm.workload.partition(s.name)[2] for arm, s in zip((first, second), scripts, strict=True)
    ]
    return scripts[0] != scripts[1] and rests[0] == rests[1]


def _wrongly_shared(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Return a file that two variants imported from one project copy, though their copies differ.

    Return an empty string if there is none.
    """
    first, second = (Path(next(iter(code))) for code in (ours, theirs))  # the scripts
    while first.name == second.name and first != second:
        first, second = first.parent, second.parent
    if first.is_file():  # scripts with different names, one of which may import the other
        return ""
    for path in map(Path, sorted(ours.keys() & theirs.keys())):
        for root, other in ((first, second), (second, first)):
            copy = other / path.relative_to(root) if path.is_relative_to(root) else path
            if copy.is_file() and path.is_file() and copy.read_bytes() != path.read_bytes():
                return str(path)
    return ""
