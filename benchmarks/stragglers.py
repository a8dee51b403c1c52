"""`slowbook diagnose` on eight two-rank jobs with a planted straggler, and four without."""

import re
import shutil
from pathlib import Path

import harness

TORCHRUN = "torchrun --nproc-per-node 2"
NAMES = ["slow_disk", "histograms", "long_rows", "snapshots", "far_bucket"]
PLANTED = [f"{TORCHRUN} {name}.py" for name in NAMES]
PLANTED += [f"{TORCHRUN} by_hand.py penalty", "spawned.py collect", "callback.py"]
EVEN = [f"{TORCHRUN} {name}.py" for name in ("by_hand", "random_lengths", "accumulating")]
EVEN += ["spawned.py"]


def planted(target: str) -> tuple[int, str]:
    """Return the rank, and the place that its comment marks."""
    name = next(word for word in target.split() if word.endswith(".py"))
    for file, pattern in ((name, r"planted on rank (\d)"), ("network.py", "more rows cost")):
        for number, line in enumerate(Path(file).read_text().splitlines(), start=1):
            if marked := re.search(pattern, line):
                return int(marked[1]) if marked.groups() else 1, f"{file}:{number}"
    raise LookupError(target)


def diagnose(target: str) -> harness.Row:
    shutil.copytree(harness.HERE / "cases/ranks", ".", dirs_exist_ok=True)
    finding, seconds = harness.profiled(target)
    named = [cause for cause in finding["causes"] if cause["kind"] == "straggler"]
    found = [(cause["rank"], cause["where"].split()[0]) for cause in named]
    return {
        "seconds": seconds,
        "causes": [cause["kind"] for cause in finding["causes"]],
        "straggler": found,
        "waiting": [round(each["waiting"], 2) for each in finding["details"]["ranks"]],
        "right": found == ([planted(target)] if target in PLANTED else []),
    }


if __name__ == "__main__":
    rows = harness.record("stragglers", [{"target": each} for each in PLANTED + EVEN], diagnose)
    is_planted = rows.target.isin(PLANTED)
    print(f"Rank and line right: {rows.right[is_planted].sum()} of {is_planted.sum()}")
    print(f"False stragglers: {(~rows.right[~is_planted]).sum()} of {(~is_planted).sum()}")
