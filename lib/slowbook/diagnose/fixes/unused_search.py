"""Do not search for unused parameters where none was seen."""

import functools
import re

from slowbook.diagnose.analysis.causes.communication import LATER_UNUSED, Communication
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.fixes.candidate import Candidate, Causes
from slowbook.diagnose.fixes.reliance import Reliance
from slowbook.diagnose.patching import Unwritable
from slowbook.diagnose.patching.patch import Patch
from slowbook.records.location import Location

LEAST_SHARE = 0.005  # in the search itself


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found = Communication().of_search(measured)
    if not (found and found.share > LEAST_SHARE):
        return []
    return [
        Candidate(
            "find_unused_parameters=False",
            # It also costs an all-reduce and copies, which are not timed apart.
            found.share + measured.account.share("backward", "communication"),
            f"At {found.where}, {found.remedy}.",
            write=functools.partial(write, found.where),
            mends=(found.kind,),
            relies_on=(Reliance(LATER_UNUSED, names="."),),
        )
    ]


def write(made_at: Location | None, patch: Patch) -> None:
    for call in patch.calls(made_at, "DistributedDataParallel|DDP"):
        return call.set("find_unused_parameters", True, False)
    if "TrainingArguments" in patch.origins.settings:
        return patch.set_for_trainer("TrainingArguments", "ddp_find_unused_parameters", None, False)
    trainer = patch.origins.settings.get("Trainer")
    for call in patch.calls(trainer, "DDPStrategy"):
        return call.set("find_unused_parameters", True, False)
    call = patch.call(trainer, "Trainer")
    strategy = re.fullmatch(r".(\w+)_find_unused_parameters_true.", call.code("strategy") or "")
    if not strategy:
        raise Unwritable("the Trainer's strategy is chosen elsewhere")
    call.set("strategy", None, strategy[1])
