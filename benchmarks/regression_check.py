"""The regression check and `bisect`, on commits of karpathy/minGPT. Pass the path of a clone.

It is installed with `pip install -e`, and its adder is run as its README says. The planted line
is sized by a plain timer within the loop, to 15% of a step.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness

TARGET, TRAINER = "projects/adder/adder.py", "mingpt/trainer.py"
ANCHOR = "            self.optimizer.step()\n"
PLANTED = "            norms = [p.detach().norm() for p in list(model.parameters()) * {}]\n"
TIMED = "            began = time.time()\n{}            print('@', began, time.time())\n"
COMMITS, SLOW_COMMIT = 16, 11


def run(*command: str | Path, check: bool = True) -> str:
    return subprocess.run(command, cwd=project, capture_output=True, text=True, check=check).stdout


def insert(text: str) -> None:
    trainer = project / TRAINER
    trainer.write_text(trainer.read_text().replace(ANCHOR, ANCHOR + text))


def commit(text: str) -> str:
    insert(text)
    run("git", "-c", "user.name=benchmark", "-c", "user.email=", "commit", "-am", text.strip())
    return run("git", "rev-parse", "--short", "HEAD").strip()


def cost(repeats: int) -> float:
    """Return the line's time over the rest of a step's, with no slowbook."""
    insert(TIMED.format(PLANTED.format(repeats)))
    printed = run(python, TARGET, "--trainer.max_iters=400")
    run("git", "checkout", TRAINER)
    spans = [tuple(map(float, found)) for found in re.findall(r"@ (\S+) (\S+)", printed)][20:]
    within = statistics.fmean(end - began for began, end in spans)
    return within / ((spans[-1][0] - spans[0][0]) / (len(spans) - 1) - within)


def sized() -> harness.Row:
    repeats = 10
    for _ in range(2):
        repeats = round(repeats * 0.15 / cost(repeats))
    began = time.monotonic()
    run(python, TARGET, "--trainer.max_iters=1")
    start_up = round(time.monotonic() - began, 1)
    return {"repeats": repeats, "cost": round(cost(repeats), 3), "start_up": start_up}


def slowbook(*words: str) -> tuple[harness.Row, float]:
    began, options = time.monotonic(), ["--python", str(python), "--json"]
    printed = run(sys.executable, "-m", "slowbook", *words, *options, check=False)
    return json.loads(printed), round(time.monotonic() - began, 1)


def regression_check(change: str, number: int) -> harness.Row:
    arms = f"{base},{comments[0]}" if change == "comment" else f"{comments[-1]},{slow}"
    finding, seconds = slowbook("compare", TARGET, "--git", arms, "--fail-if-slower", "5")
    row, lines = finding["comparisons"][0], finding["details"].get("gained", {}).get("lines", [])
    return {name: row[name] for name in ("method", "pairs", "time_ratio", "low", "high")} | {
        "gate": finding["details"]["gate"],
        "names_the_line": any(each["source"].startswith("norms =") for each in lines[:1]),
        "seconds": seconds,
    }


def bisect() -> harness.Row:
    finding, seconds = slowbook("bisect", TARGET, "--good", base, "--bad", "HEAD")
    return {"right": finding["details"]["first_slow"] == slow, "seconds": seconds}


with tempfile.TemporaryDirectory() as scratch:
    project, python = Path(scratch, "minGPT"), Path(scratch, "venv/bin/python")
    subprocess.run(["git", "clone", "--quiet", sys.argv[1], project], check=True)
    run(sys.executable, "-m", "venv", "--system-site-packages", python.parent.parent)
    run(python, "-m", "pip", "install", "--no-deps", "--editable", ".")
    size = harness.record("regression_check_size", [{}], sized).iloc[0]
    base = run("git", "rev-parse", "--short", "HEAD").strip()
    comments = [commit(f"            # Comment {n}\n") for n in range(1, SLOW_COMMIT)]
    slow = commit(PLANTED.format(size.repeats))
    for later in range(SLOW_COMMIT, COMMITS):
        commit(f"            # Comment {later}\n")
    cases = [{"change": c, "number": n} for n in range(10) for c in ("planted", "comment")]
    rows = harness.record("regression_check", cases, regression_check)
    print(f"Planted: {size.cost:.1%}. A start-up takes {size.start_up} s.")
    print(rows.groupby("change").gate.value_counts().to_string())
    print(f"Named the line: {rows.names_the_line.sum()}. Median seconds: {rows.seconds.median()}")
    print(harness.record("bisect_commits", [{}], bisect).to_string())
