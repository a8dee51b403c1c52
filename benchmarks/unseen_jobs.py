"""Score `slowbook diagnose` on ten scripts after public reports, and on eight public projects.

    unseen_jobs.py CLONES PYTHON [known | slowbook | train-doctor]...

CLONES is a folder with a clone of each repository in unseen_set.py. PYTHON has their dependencies,
and train-doctor. The stage `known` times each known fix, and the usual settings, without slowbook.
Only the first result counts: a job is no longer unseen once the code has been changed for it.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd

import harness
from cases.unseen_set import JOBS, SCRIPTS, Edit, Job
from harness import printed_by

ROUNDS, WARMUP_STEPS = 2, 3
LARGE_GAIN = 1.2
PEER_PATIENCE_SECONDS = 150
KEPT = harness.HERE.parent / "runs/unseen"  # the whole answers, to be read against the code
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
# Each setting, and a text by which it is recognized in a diagnosis.
SETTINGS = {"threads": "set_num_threads", "memory": "glibc", "fused": "fused", "workers": "workers"}


def prepare(job: Job, copy: str) -> Path:
    """Copy the job, and write its data. Return the folder in which it is run."""
    folder = Path(copy, job.folder)
    if job.repository:
        shutil.copytree(clone_of(job), copy, ignore=shutil.ignore_patterns(".git"))
    else:
        folder.mkdir()
        shutil.copy(harness.HERE / "cases/unseen" / job.command, folder)
    edit(folder, job.repairs)
    if job.data:
        subprocess.run([PYTHON, "-c", job.data], cwd=folder, check=True)
    return folder


def clone_of(job: Job) -> Path:
    return CLONES / job.repository.partition("/")[2]


def edit(folder: Path, edits: list[Edit]) -> None:
    for name, old, new in edits:
        text = (folder / name).read_text()
        assert old in text, f"{name} no longer has {old!r}"
        (folder / name).write_text(text.replace(old, new))


def give_option(folder: Path, called: str, option: str) -> bool:
    """Add an option to every call that matches a pattern. Say whether there was one."""
    calls = 0
    for path in folder.rglob("*.py"):
        with_option = rf"__import__('functools').partial(\1, {option})("
        text, count = re.subn(rf"([\w.]*{called})\(", with_option, path.read_text())
        path.write_text(text)
        calls += count
    return calls > 0


def environment(job: Job) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": job.import_path} if job.import_path else dict(os.environ)


def step_seconds(job: Job, folder: Path, flags: str, variables: dict[str, str]) -> float:
    line = [PYTHON, str(harness.HERE / "plain_steps.py"), str(WARMUP_STEPS), str(job.steps)]
    line += shlex.split(f"{job.command} {flags}")
    variables = {**environment(job), **variables}
    printed = subprocess.check_output(line, cwd=folder, env=variables, text=True)
    return float(printed.rpartition("seconds a step: ")[2])


def time_known_fixes(name: str) -> harness.Row:
    """Return the gain of the known fix and of each setting, in each round."""
    job = JOBS[name]
    original, fixed = prepare(job, "original"), prepare(job, "fixed")
    edit(fixed, job.fix)
    one_thread = {"OMP_NUM_THREADS": "1"}
    variants = {
        "original": (original, "", {}),
        "fix": (fixed, job.fix_flags, {}),
        "threads": (original, "", one_thread),
        "memory": (original, "", KEEP_MEMORY),
    }
    if give_option(fused := prepare(job, "fused"), r"optim\.AdamW?", "fused=True"):
        variants["fused"] = (fused, "", {})
    one_worker = "num_workers=1, persistent_workers=True"
    if job.worker_flags:
        variants["workers"] = (original, job.worker_flags, {})
    elif give_option(with_worker := prepare(job, "workers"), "DataLoader", one_worker):
        variants["workers"] = (with_worker, "", one_thread)
    times: dict[str, list[float]] = {variant: [] for variant in variants}
    for number in range(ROUNDS):
        for variant in reversed(variants) if number % 2 else variants:
            times[variant].append(step_seconds(job, *variants[variant]))
    before = times.pop("original")
    gains = {
        variant: [round(old / new, 2) for old, new in zip(before, after, strict=True)]
        for variant, after in times.items()
    }
    return {"plain_step_seconds": round(min(before), 4), "gains": gains}


def diagnose(name: str) -> harness.Row:
    job = JOBS[name]
    folder = prepare(job, "original")
    (KEPT / name).mkdir(parents=True)
    line = [sys.executable, "-m", "slowbook", "diagnose", job.command, "--json", "--python", PYTHON]
    line += [f"--runs={KEPT / name}", f"--reports={KEPT / name}"]
    began, line_seconds = time.monotonic(), None
    with (
        open(KEPT / name / "finding.json", "w") as out,
        open(KEPT / name / "log", "w") as log,
        subprocess.Popen(
            line, cwd=folder, env=environment(job), stdout=out, stderr=subprocess.PIPE, text=True
        ) as process,
    ):
        for said in process.stderr or ():
            log.write(f"{time.monotonic() - began:6.1f} {said}")
            if line_seconds is None and re.match(r"\S+\.py:\d+", said):
                line_seconds = round(time.monotonic() - began, 1)
    row: harness.Row = {"seconds": round(time.monotonic() - began), "line_seconds": line_seconds}
    if job.repository:
        asked = ["git", "-C", str(clone_of(job)), "rev-parse", "--short", "HEAD"]
        row["commit"] = subprocess.check_output(asked, text=True).strip()
    return row | statements(json.loads((KEPT / name / "finding.json").read_text() or "{}"))


def statements(finding: harness.Row) -> harness.Row:
    """Return what a diagnosis said, without the source code that it quotes."""
    details = finding.get("details", {})
    return {
        "status": finding.get("status", "refused"),
        "startup_seconds": details.get("startup_seconds"),
        "lines": [
            {field: line[field] for field in ("where", "heading", "facts")}
            for line in details.get("slow_lines", [])
        ],
        "conclusions": details.get("conclusions", []),
        "tried": finding.get("tried", []),
        "has_patch": bool(finding.get("patch") or details.get("flags")),
    }


def ask_train_doctor(name: str) -> harness.Row:
    os.chdir(prepare(JOBS[name], "original"))
    program, job = str(Path(PYTHON).with_name("train-doctor")), ["--", PYTHON, JOBS[name].command]
    profile = json.loads(printed_by(program, "profile", "--json", *job) or "{}")
    began = time.monotonic()
    options = ["--json", "--no-card", "--steps", "20", "--seconds", "1"]
    said = printed_by(program, "fix", *options, *job, patience=PEER_PATIENCE_SECONDS)
    shutil.copytree(".", KEPT / name / "train-doctor")
    return {
        "findings": [finding["id"] for finding in profile.get("findings", [])],
        "finished": bool(said),
        "has_patch": any(Path().rglob("*.patch")),
        "seconds": round(time.monotonic() - began),
    }


def score(row: pd.Series) -> pd.Series:
    shown = [Path(line["where"].split()[0]).name for line in row.lines[:2]]
    advised = [t["change"] for t in row.tried if t["outcome"].startswith(("in the", "suggested"))]
    large = [s for s in SETTINGS if min(row.gains.get(s, [1])) >= LARGE_GAIN]
    scores = {
        "has_the_line": any(line in JOBS[row["name"]].lines for line in shown),
        "line_after_startup": (row.line_seconds or float("inf")) - (row.startup_seconds or 0),
        "large_settings": large,
        "advised": [s for s in large if any(SETTINGS[s] in change for change in advised)],
    }
    return pd.concat([row[["name", "plain_step_seconds", "seconds", "status"]], pd.Series(scores)])


if __name__ == "__main__":
    CLONES, PYTHON = Path(sys.argv[1]).resolve(), str(Path(sys.argv[2]).absolute())
    stages = sys.argv[3:] or ["known", "slowbook", "train-doctor"]
    cases = [{"name": name} for name in JOBS]
    record = partial(harness.record, keep_first_result=True)
    known = record("unseen_known_fixes", cases, time_known_fixes)
    if "slowbook" in stages:
        scored = record("unseen_jobs", cases, diagnose).merge(known).apply(score, axis=1)
        print(scored.to_string())
        print(f"With the line among the first two: {scored.has_the_line.sum()} of {len(scored)}")
        print(f"Seconds, at the median: {scored.seconds.median()}")
    if "train-doctor" in stages:
        cases = [{"name": name} for name in SCRIPTS]
        print(record("unseen_train_doctor", cases, ask_train_doctor).to_string())
