"""Refuse parameters that cannot go together, before any kernel is started."""

from slowbook.environments import builds, releases
from slowbook.errors import BadInput
from slowbook.measure import targets
from slowbook.records.findings import Named
from slowbook_diagnose.git import commits


def check(notebook: str, values: Named) -> None:
    """A user's notebook may have one of these names, and so is known by its parameters too."""
    if notebook == "compare" and {"targets", "vary", "env", "git"} <= values.keys():
        _check_arms(values)
    if notebook == "bisect" and {"good", "bad", "interpreters"} <= values.keys():
        _check_ends(values)
    if notebook in ("bisect", "diagnose") and values.get("interpreters", [])[1:]:
        raise BadInput(f"{notebook} takes one --python. To compare two, use `slowbook compare`.")


def _check_arms(values: Named) -> None:
    ways = {
        "several targets": values["targets"] if values["targets"][1:] else [],
        "--vary": _listed(values["vary"]),
        "--env": _listed(values["env"]),
        "--git": values["git"],
        "--torch": values["versions"],
        "several --python": values["interpreters"] if values["interpreters"][1:] else [],
    }
    chosen = [way for way, arms in ways.items() if arms]
    if values["targets"] and values["interpreters"] and not chosen:
        raise BadInput(
            "One --python gives only one variant. Add a second, another target or --git."
        )
    if len(chosen) > 1 or (values["targets"] and not chosen):
        given = " and ".join(chosen) or "None of them"
        raise BadInput(f"Variants come from just one of: {', '.join(ways)}. {given} were given.")
    if chosen and len(ways[chosen[0]]) < 2:
        raise BadInput(f"{chosen[0]} gives only one variant. Give two or more values.")
    if values["git"]:
        repository = _repository(values["targets"])
        for name in values["git"]:
            if name != commits.WORKING_TREE:
                repository.commit(name)


def _check_ends(values: Named) -> None:
    good, bad = values["good"], values["bad"]
    if releases.is_a_version(good) != releases.is_a_version(bad):
        raise BadInput(
            f"Of {good} and {bad}, one names a release of torch and one a commit. Give two of a "
            "kind. A tag that looks like a release is written as tags/1.2.0."
        )
    if not releases.is_a_version(good):
        _repository(values["target"]).between(good, bad)
    elif builds.parse_version(good) >= builds.parse_version(bad):
        raise BadInput(
            f"The good release, {good}, must be older than the bad one, {bad}. Swap them."
        )


def _repository(target: object) -> commits.Repository:
    if not target:
        raise BadInput("Name the target that each commit is to run.")
    return commits.Repository(targets.project_folder())


def _listed(text: str | None) -> list[str]:
    name, equals, listed = (text or "").partition("=")
    if text and not (equals and name.strip().isidentifier()):
        raise BadInput(f"Cannot read {text!r}. Write it as NAME=V1,V2.")
    return listed.split(",") if text else []
