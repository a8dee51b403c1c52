"""`slowbook diagnose` on jobs with planted causes, and each fix that it recommends, by hand."""

import importlib
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

import harness

JOBS = harness.HERE / "jobs"
sys.path.insert(0, str(JOBS))
KINDS = ("compute", "input", "restart", "threads", "shapes")
BY_HAND_PAIRS, BY_HAND_SECONDS = 3, 1.0


def cases() -> list[harness.Row]:
    return [
        {"file": path.stem, "job": line[4 : line.index("(")]}
        for path in sorted(JOBS.glob("*_jobs.py"))
        for line in path.read_text().splitlines()
        if line.startswith(tuple(f"def {kind}_" for kind in KINDS))
    ]


def diagnose(file: str, job: str) -> harness.Row:
    began = time.monotonic()
    line = [sys.executable, "-m", "slowbook", "diagnose", f"{JOBS / file}.py:{job}", "--json"]
    finding = json.loads(subprocess.run(line, capture_output=True).stdout)
    details = finding["details"]
    fix = [each for each in finding["fixes"] if each["measured"] == "in fresh processes"]
    tried = details.get("confirmation") or {}
    candidate: harness.Row = next(
        (
            each
            for each in details.get("candidates", [])
            if each["change"] == tried.get("candidate")
        ),
        {},
    )
    row = {
        "seconds": round(time.monotonic() - began, 1),
        "step_seconds": details.get("step_seconds"),
        "causes": [cause["kind"] for cause in finding["causes"]] or ["failed"],
        "where": [cause["where"] for cause in finding["causes"]],
        "advised": bool(finding.get("advice")),
        "tried": candidate.get("change"),
        "measured": tried.get("time_ratio"),
        "recommended": bool(fix),
    }
    if fix and candidate.get("outside"):  # patches.py tries the others by hand
        asked = json.dumps([file, job, candidate["outside"], details["epoch_steps"]])
        row |= json.loads(subprocess.check_output([sys.executable, __file__, asked]))
    return row


def first_cause(file: str, job: str) -> harness.Row:
    finding, seconds = harness.examined(f"{JOBS / file}.py:{job}")
    return {"seconds": seconds, "causes": [cause["kind"] for cause in finding["causes"]]}


def run_by_hand(file: str, job: str, fix: dict[str, Any], steps: int, answers: Any) -> None:
    """A plain loop, with the fix given to the job's own DataLoader. No steps means one epoch."""
    batches, step = getattr(importlib.import_module(file), job)("cpu", **fix)
    if not steps:
        return answers.put(Counter(int(index) for batch in batches for index in batch[1]))
    ends: list[float] = []
    while len(ends) <= 10 + steps or ends[-1] - ends[10] < BY_HAND_SECONDS:
        for batch in batches:
            step(batch)
            ends.append(time.perf_counter())
            if steps == 1 and len(ends) > 11 and ends[-1] - ends[10] > 1.5 * BY_HAND_SECONDS:
                break
    answers.put((ends[-1] - ends[10]) / (len(ends) - 11))


def by_hand(file: str, job: str, fix: dict[str, Any], epoch_steps: int | None) -> harness.Row:
    import torch._dynamo  # noqa: F401 - once, for all the forks

    def forked(settings: dict[str, Any], steps: int) -> Any:
        context = multiprocessing.get_context("fork")
        answers = context.Queue()
        process = context.Process(target=run_by_hand, args=(file, job, settings, steps, answers))
        process.start()
        answer = answers.get(timeout=300)
        process.join()
        return answer

    steps = epoch_steps if epoch_steps and epoch_steps <= 40 else 1
    ratios = [forked(fix, steps) / forked({}, steps) for _ in range(BY_HAND_PAIRS)]
    return {"by_hand": statistics.median(ratios), "same_by_hand": forked(fix, 0) == forked({}, 0)}


def with_traceml(file: str, job: str) -> harness.Row:
    Path("train.py").write_text((JOBS / "under_traceml.py").read_text())
    traceml = Path(sys.executable).with_name("traceml")
    line = [str(traceml), "run", "train.py", "--mode=summary", "--args", str(JOBS), file, job]
    subprocess.run(line, capture_output=True, timeout=300)
    return {"says": harness.traceml_status() or "did not run"}


def summarize(rows: pd.DataFrame) -> None:
    rows["planted"], rows["named"] = rows.job.str.partition("_")[0], rows.causes.str[0]
    shown = ["job", "causes", "tried", "measured", "recommended", "by_hand", "seconds"]
    print(rows[shown].round(2).to_string())
    for file, part in rows.groupby("file"):
        sound, fixed = part[part.planted == "compute"], part[part.by_hand.notna()]
        print(f"\n{file}\n{pd.crosstab(part.planted, part.named)}")
        print(f"First cause right: {(part.planted == part.named).sum()} of {len(part)}")
        print(f"Compute-bound jobs advised to change: {sound.advised.sum()} of {len(sound)}")
        wrong = (fixed.by_hand >= 1) | ~fixed.same_by_hand.astype(bool)
        print(f"Fixes slower or different by hand: {wrong.sum()} of {len(fixed)}")
        print(f"Longest command, steps to 50 ms: {part[part.step_seconds <= 0.05].seconds.max()} s")


if __name__ == "__main__" and sys.argv[1:] == ["traceml"]:
    said = harness.record("traceml", cases(), with_traceml)
    print(pd.crosstab(said.job.str.partition("_")[0], said.says))
elif __name__ == "__main__" and sys.argv[1:] == ["causes"]:
    said = harness.record("first_causes", cases(), first_cause)
    print(pd.crosstab(said.job.str.partition("_")[0], said.causes.str[0].fillna("none")))
elif __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(by_hand(*json.loads(sys.argv[1]))))
elif __name__ == "__main__":
    summarize(harness.record("diagnoses", cases(), diagnose))
