"""Can switching be believed? With no change at all, and for loaders, against each arm alone."""

import shutil
import statistics
from typing import Any

import harness
import slowbook
from slow_scripts import SCRIPTS
from slowbook.book.experiments import once
from slowbook.diagnose.job.feeding import Rearranged
from slowbook.diagnose.job.screen import Group, Screen
from slowbook.diagnose.screening import blocks

SECONDS = 5.0  # a diagnosis's usual measure, from which the blocks below follow
NOTHING = ["pendulum.py", "surrogate.py", "shoppers.py", "genes.py", "rainfall.py"]
LOADERS = {"crops.py": 1, "leaves.py": 1, "birdsong.py": 0, "boxes.py": 0}  # with their workers


def job(script: str) -> slowbook.Arm:
    shutil.copy(SCRIPTS / script, script)
    values = {"device": "cpu", "budget": 300, "quick": False, "seed": 0, "precision": 5.0}
    slowbook.start("benchmark", values | {"runs_dir": None, "reports_dir": None})
    return slowbook.Arm(script, "as it is")


def switched(arm: slowbook.Arm, groups: list[Group]) -> Any:
    return once("screening", "screen", [arm], then=Screen(groups, SECONDS)).trials[0].found.screened


def nothing(script: str) -> harness.Row:
    group = Group({"nothing": None}, 1.0, *blocks(SECONDS, of_loader=False), is_kept=False)
    results = switched(job(script), [group] * 20)
    return {"tries": len(results), "gains": sum(each.is_winner for each in results)}


def loader(script: str) -> harness.Row:
    arm, outside = job(script), {"num_workers": LOADERS[script]}
    group = Group({"workers": Rearranged(outside)}, 1.0, *blocks(SECONDS, of_loader=True))
    (result,) = switched(arm, [group])
    changed = arm.but("changed", outside=outside)
    alone = [slowbook.trace(arm, changed, steps=24, warmup=8).frame.seconds for _ in range(3)]
    ratio = statistics.median(seconds[1] / seconds[0] for seconds in alone)
    return {"switched": result.time_ratio, "low": result.low, "high": result.high, "alone": ratio}


if __name__ == "__main__":
    rows = harness.record("switched_nothing", [{"script": each} for each in NOTHING], nothing)
    print(f"False gains: {rows.gains.sum()} of {rows.tries.sum()}")
    print(harness.record("switched_loaders", [{"script": each} for each in LOADERS], loader))
