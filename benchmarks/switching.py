"""Can switching be believed? With no change at all, and for loaders, against each arm alone."""

import shutil
import statistics

import harness
import slowbook
from slow_scripts import SCRIPTS
from slowbook.book.session import active
from slowbook_diagnose.fixes.inside.switches import NoCleanup, Settings
from slowbook_diagnose.fixes.proposal import UNCHANGED, Proposal
from slowbook_diagnose.fixes.trying.fixing import Fixer
from slowbook_diagnose.fixes.trying.quick_tests import QuickResults, QuickTester
from slowbook_diagnose.profile import recorder
from slowbook_diagnose.profile.context import Context
from slowbook_diagnose.profile.inside.record import RecordProfile
from slowbook_diagnose.profile.measurements import least_waiting

SECONDS = 5.0  # a diagnosis's usual measure
NOTHING = ["pendulum.py", "surrogate.py", "shoppers.py", "genes.py", "rainfall.py"]
LOADERS = {"crops.py": 1, "leaves.py": 1, "birdsong.py": 0, "boxes.py": 0}  # with their workers


def job(script: str) -> slowbook.Arm:
    shutil.copy(SCRIPTS / script, script)
    values = {"device": "cpu", "budget": 300, "quick": False, "seed": 0, "precision": 5.0}
    slowbook.start("benchmark", values | {"runs_dir": None, "reports_dir": None})
    return slowbook.Arm(script, "as it is")


def switched(arm: slowbook.Arm, fixes: list[Proposal]) -> QuickResults:
    bench = active()[0].bench
    context = Context(bench, 0.05, False, keep=id, note=print, not_run=print, tell=print)
    experiment, recordings = recorder.record(
        bench, "pace", arm, RecordProfile(SECONDS, only_breakdown=True)
    )
    arm.span = experiment.spans[arm.label]
    return QuickTester(Fixer(context, arm, least_waiting(recordings)), SECONDS).of(fixes)


def nothing(script: str) -> harness.Row:
    fixes = [
        Proposal(f"nothing {n}", 1.0, "", NoCleanup([]), changes="behaviour") for n in range(20)
    ]
    quick_tested = switched(job(script), fixes)
    return {"tries": len(quick_tested.results), "gains": len(quick_tested.suggested)}


def loader(script: str) -> harness.Row:
    arm, outside = job(script), {"num_workers": LOADERS[script]}
    fix = Proposal("workers", 1.0, "", Settings(outside), against=UNCHANGED)
    result = switched(arm, [fix]).results[fix.change]
    changed = arm.but("changed", outside=outside)
    alone = [slowbook.trace(arm, changed, steps=24, warmup=8).frame.seconds for _ in range(3)]
    ratio = statistics.median(seconds[1] / seconds[0] for seconds in alone)
    return {"switched": result.time_ratio, "low": result.low, "high": result.high, "alone": ratio}


if __name__ == "__main__":
    rows = harness.record("switched_nothing", [{"script": each} for each in NOTHING], nothing)
    print(f"False gains: {rows.gains.sum()} of {rows.tries.sum()}")
    print(harness.record("switched_loaders", [{"script": each} for each in LOADERS], loader))
