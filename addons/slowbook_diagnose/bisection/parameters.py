"""Check the parameters of a bisection, before any Jupyter kernel is started."""

from typing import Any

from slowbook.environments import builds, releases
from slowbook.errors import BadInput
from slowbook.records.findings import Named
from slowbook_diagnose.git.commits import repository_for
from slowbook_diagnose.scripts.command import require_one_python


def revision(value: Any) -> str:
    """Return a parameter that names a torch release or a commit as a string, or raise BadInput.

    An integer is accepted, because papermill reads an all-digit hash as a number.
    """
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not (isinstance(value, str) and value):
        raise BadInput("It takes a release of torch or a commit, as text, such as 2.3.1 or main.")
    return value


def check(values: Named) -> None:
    """Raise BadInput if the parameters of `slowbook bisect` do not fit together.

    A user's own notebook named `bisect` may have other parameters, so missing ones are allowed.
    """
    if {"good", "bad", "interpreters"} <= values.keys():
        _check_ends(values)
    require_one_python("bisect", values)


def _check_ends(values: Named) -> None:
    """Raise BadInput unless `good` and `bad` are both releases or both commits, `good` first."""
    good, bad = values["good"], values["bad"]
    if releases.is_a_version(good) != releases.is_a_version(bad):
        raise BadInput(
            f"Of {good} and {bad}, one names a release of torch and one a commit. Give two of a "
            "kind. A tag that looks like a release is written as tags/1.2.0."
        )
    if not releases.is_a_version(good):
        repository_for(values["target"]).between(good, bad)
    elif builds.parse_version(good) >= builds.parse_version(bad):
        raise BadInput(
            f"The good release, {good}, must be older than the bad one, {bad}. Swap them."
        )
