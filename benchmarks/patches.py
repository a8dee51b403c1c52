"""The patches of `slowbook diagnose` and `train-doctor fix`, applied and timed without either."""

import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

import harness
from peers_on_scripts import printed_by
from slow_scripts import ANSWERS, SCRIPTS

PAIRS = 3
PEER_PATIENCE_SECONDS = 150
# For each script whose known fix is of a kind that slowbook writes: that fix, by hand.
KNOWN_FIXES = {
    "birdsong.py": (r"os\.sched_setaffinity\(.*", "pass"),
    "commands.py": (r"num_workers=2", "num_workers=2, persistent_workers=True"),
    "genes.py": (r"weight_decay=0\.05", "weight_decay=0.05, fused=True"),
    "hashtags.py": (r"Embedding\(WORDS, 50", "Embedding(WORDS, 50, sparse=True"),
    "pendulum.py": (r"anomaly\(True", "anomaly(False"),
    "retrieval.py": (r"default=48", "default=2"),
    "supernet.py": (
        r"(    for step in .*\n.*)iter\(queue\)",
        r"    endless = (b for _ in range(steps) for b in queue)\n\1endless",
    ),
    "surrogate.py": (r"lr=1e-4", "lr=1e-4, fused=True"),
    "transcripts.py": (r"gc\.collect\(\)", "pass"),
}


def slowbook(script: str) -> harness.Row:
    line = [sys.executable, "-m", "slowbook", "diagnose", script, "--json"]
    finding = json.loads(subprocess.run(line, capture_output=True).stdout)
    confirmed = [fix for fix in finding["fixes"] if fix["measured"] == "in fresh processes"]
    first: harness.Row = next((fix for fix in confirmed if not fix.get("risk")), {})
    offered: harness.Row = next((fix for fix in confirmed if fix.get("risk")), {})
    patch = Path(finding["run"], "fix.patch")
    return {
        "status": finding["status"],
        "step_seconds": finding["details"].get("whole_step_seconds"),
        "patch": patch.read_text() if patch.exists() else None,
        "flags": finding["details"].get("flags", []),
        "offered": offered.get("change"),
        "offered_time_ratio": offered.get("time_ratio"),
        **{n: first.get(n) for n in ("change", "changes", "time_ratio")},
    }


def train_doctor(script: str) -> harness.Row:
    line = ["train-doctor", "fix", "--json", "--no-card", "--steps", "20", "--seconds", "1"]
    said = printed_by(*line, "--", "python", script, patience=PEER_PATIENCE_SECONDS)
    patch = max(Path().rglob("*.patch"), key=lambda path: path.stat().st_mtime, default=None)
    status = "finished" if said else "no answer in time"
    return {"status": status, "patch": patch and patch.read_text(), "flags": []}


def by_hand(script: str, changed: dict[str, list[str]]) -> harness.Row:
    """Time the script in each folder, with its flags, against the one in this folder."""
    asked = json.dumps([script, {".": [], **changed}, PAIRS])
    line = [sys.executable, str(harness.HERE / "plain_timing.py"), asked]
    return json.loads(subprocess.check_output(line))


def measure(tool: str, script: str) -> harness.Row:
    shutil.copy(SCRIPTS / script, script)
    began = time.monotonic()
    row = {"slowbook": slowbook, "train-doctor": train_doctor}[tool](script)
    row["seconds"] = round(time.monotonic() - began, 1)
    changed = {}
    if row["patch"] or row["flags"]:
        Path("patched").mkdir()
        shutil.copy(SCRIPTS / script, "patched")
        applying = ["git", "apply"] if row["patch"] else ["true"]
        done = subprocess.run(applying, input=row["patch"], text=True, cwd="patched")
        row["applies"], changed["patched"] = not done.returncode, row["flags"]
    if script in KNOWN_FIXES and tool == "slowbook":
        Path("known").mkdir()
        Path("known", script).write_text(re.sub(*KNOWN_FIXES[script], Path(script).read_text()))
        changed["known"] = []
    return row | (by_hand(script, changed) if changed else {})


def measure_all(tool: str) -> pd.DataFrame:
    """Each tool has its own ledger, so that measuring one again leaves the other's rows."""
    cases = [{"tool": tool, "script": script} for script in ANSWERS.script]
    return harness.record("patches" if tool == "slowbook" else "peer_patches", cases, measure)


def summarize(rows: pd.DataFrame) -> None:
    rows["gain"] = rows.patched_gain.fillna(1.0)
    ours = rows[rows.tool == "slowbook"]
    shown = [
        "script",
        "change",
        "time_ratio",
        "offered",
        "offered_time_ratio",
        "gain",
        "known_gain",
    ]
    print(ours[[*shown, "patched_loss_error", "seconds"]].round(3).to_string())
    for tool, own in rows.groupby("tool"):
        patched = own[own.applies.notna()]
        bad = ~patched.applies.astype(bool) | ~(patched.patched_gain > 1)
        bad |= (patched.patched_loss_error > 0.01) & (patched.changes != "sample order")
        mean = math.exp(statistics.fmean(map(math.log, own.gain)))
        print(f"{tool}: {len(patched)} patches for {len(own)} scripts; geometric mean {mean:.2f}")
        print(f"  Not applying, failing, slower or different: {list(patched.script[bad])}")
    known = ours[ours.known_gain.notna()]
    enough = known.gain - 1 >= 0.8 * (known.known_gain - 1)
    print(f"With 80% of the known fix's gain: {enough.sum()} of {len(known)}")
    print(f"Offered with a risk, outside the patch: {list(ours.script[ours.offered.notna()])}")
    quick = ours[ours.step_seconds <= 0.1].seconds
    print(f"Seconds, for steps to 100 ms: median {quick.median()}, most {quick.max()}")


def confirmed(script: str) -> harness.Row:
    """Only what slowbook itself confirms, which takes half as long."""
    shutil.copy(SCRIPTS / script, script)
    began = time.monotonic()
    return slowbook(script) | {"seconds": round(time.monotonic() - began, 1)}


if __name__ == "__main__" and sys.argv[1:] == ["confirmed"]:
    earlier = pd.read_json(harness.HERE / "results/patches.jsonl", lines=True)
    cases = [{"script": script} for script in earlier.script[earlier.change.notna()]]
    found = harness.record("confirmed_fixes", cases, confirmed)
    print(found.drop(columns=["code", "patch", "flags", "changes"]).round(2).to_string())
elif __name__ == "__main__":
    tools = sys.argv[1:] or ["slowbook", "train-doctor"]
    summarize(pd.concat(map(measure_all, tools), ignore_index=True))
