"""Find out, and describe, how well this machine can protect the user's files from their job."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache

from slowbook import temporary
from slowbook.book.parameters import names_a_target
from slowbook.book.planned_runs import PlannedRun
from slowbook.book.state import State
from slowbook.errors import BadInput, nearest
from slowbook.measure.parents import WORKER
from slowbook.records.findings import Caveat, Finding, Named
from slowbook.store import Run
from slowbook.worker.process import scratch
from slowbook_sandbox import inside

_PRINT_LEVEL = "slowbook_sandbox.inside:print_best_level"
PROMISES = {
    inside.COPY_ON_WRITE: "Your job and all that it starts work on a copy-on-write overlay, so no "
    "file of yours is changed.",
    inside.LANDLOCK: "What your job writes through Python goes to a temporary folder, and the "
    "kernel refuses any other write.",
    inside.PYTHON: "Only Python protects your files. What your job writes through Python goes to a "
    "temporary folder, but your files are NOT protected from other programs and native libraries, "
    "which can also send data. Back up your checkpoints first.",
}


def level() -> str:
    """Return the sandbox level that a job would get here: copy-on-write, landlock or python."""
    asked = os.environ.get(inside.VARIABLE)
    if asked and asked not in inside.LEVELS:
        raise BadInput(f"{inside.VARIABLE} cannot be {asked!r}. {nearest(asked, inside.LEVELS)}")
    return _tried(asked, os.getcwd(), tempfile.gettempdir())


@property  # type: ignore[misc]  # it becomes `run.guard`
def level_in_words(run: object) -> str:
    """The name of this machine's sandbox level, and a sentence on how it protects files."""
    return f"{level()}. {PROMISES[level()]}"


def give_notice(plans: Sequence[PlannedRun], say: Callable[[str], None]) -> None:
    """Tell the user how the sandbox protects their files and restricts the network.

    Raise BadInput if only the weakest level is available and the user has not accepted it. Do
    nothing if none of the planned runs has a job of the user's.
    """
    if not any(names_a_target(planned.notebook.rules, planned.values) for planned in plans):
        return
    if level() == inside.PYTHON and os.environ.get(inside.VARIABLE) != inside.PYTHON:
        raise BadInput(inside.NOT_CHOSEN)
    network = "Its GET and HEAD requests go out, and all other sending is stopped."
    if any(planned.values.get("allow_network") for planned in plans):
        network = "With --allow-network, every launch sends whatever your job sends."
    say(f"Your job is run many times, and usually stopped early. {PROMISES[level()]} {network}")


def warn_early(run: Run, rules: Named, values: Named) -> None:
    """Add a caveat to a run's result if the user's job will get only the weakest sandbox level.

    This is done before anything is measured, so that a run which is stopped has the caveat too.
    """
    if names_a_target(rules, values):
        run.amend_finding(caveats=_caveats(level()))


def add_level(finding: Finding, state: State, markdown: str) -> None:
    """Record in a run's result the weakest sandbox level of its trials, with any caveat."""
    levels = [trial.facts.guard for experiment in state.experiments for trial in experiment.trials]
    finding["guard"] = max(filter(None, levels), key=inside.LEVELS.index, default=None)
    finding["caveats"][:0] = _caveats(finding["guard"])


def _caveats(level: str | None) -> list[Caveat]:
    """Return a caveat that files are not fully protected, if the sandbox level is "python"."""
    return [{"code": "unprotected", "text": PROMISES[level]}] if level == inside.PYTHON else []


@cache
def _tried(*circumstances: str | None) -> str:
    """Return the strongest available sandbox level, found by trying it in a subprocess.

    The arguments only serve as the key of the cache.
    """
    folder = tempfile.mkdtemp(dir=temporary.folder().path)
    command = [sys.executable, "-I", "-S", "-B", str(WORKER), _PRINT_LEVEL]
    env = os.environ | {scratch.VARIABLE: folder}
    printed = subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()
    scratch.remove(folder)
    return printed or inside.PYTHON
