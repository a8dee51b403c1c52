"""Refuse a job whose libraries are older than slowbook can measure."""

import functools
import re
import sys

from slowbook.worker import patching
from slowbook.worker.process.failures import BadSetting
from slowbook.worker.process.job import Job
from slowbook_diagnose.scripts.inside.target import JobTarget

# By the module that slowbook hooks into. A job may use any transformers if it has no Trainer.
OLDEST = {
    "torch": (2, 1),
    "transformers.trainer": (4, 41),
    "lightning.pytorch": (2, 1),
    "pytorch_lightning": (2, 1),
}
OLDEST_IPYTHON = (7, 34)  # which runs a notebook's cells
_TOO_OLD = (
    "The job uses {0} {1}, and slowbook needs {0} {2}.{3} or later to measure it. Upgrade it, or "
    "name another environment with --python."
)


def enforce(job: Job) -> None:
    """Arrange to refuse the job if it imports too old a version of torch or another library."""
    is_a_notebook = JobTarget.of(job.start.target).cells is not None
    needed = dict(OLDEST, IPython=OLDEST_IPYTHON) if is_a_notebook else OLDEST
    for module, oldest in needed.items():
        patching.after_import(module, functools.partial(_check_library, job, module, oldest))


def _check_library(job: Job, module: str, oldest: tuple[int, int]) -> None:
    """Refuse the job if the package that contains `module` is older than version `oldest`."""
    package = module.partition(".")[0]
    _require(job, package, str(getattr(sys.modules[package], "__version__", "")), oldest)


def _require(job: Job, name: str, version: str, oldest: tuple[int, int]) -> None:
    """Refuse the job if `version` of the library `name` is older than `oldest`."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if numbers and numbers < oldest:  # not raised, since the job may catch an import's errors
        job.fail(BadSetting(_TOO_OLD.format(name, version, *oldest)))
