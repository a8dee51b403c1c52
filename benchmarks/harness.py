"""What the benchmarks share: a ledger that lets them resume, a neighbour, and a comparison."""

import hashlib
import json
import math
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import psutil

from slowbook.store import write_atomically

HERE = Path(__file__).resolve().parent
Row = dict[str, Any]
# Bursts of work and rest, of random lengths, on one core at a time.
_NEIGHBOUR = """
import os, random, time
parent = os.getppid()
while os.getppid() == parent:
    until = time.monotonic() + random.uniform(0.2, 2)
    while time.monotonic() < until:
        bytes(1 << 22).count(1)
    time.sleep(random.uniform(0, 1))
"""


def code_version() -> str:
    """Return a digest of all that decides a measurement."""
    root = HERE.parent
    files = [path for folder in ("lib", "addons") for path in (root / folder).rglob("*.py")]
    elsewhere = {"publish", "pages", "cli", "environments"}  # which show results, or install torch
    files = [path for path in files if elsewhere.isdisjoint(path.relative_to(root).parts)]
    files += [root / f"notebooks/{name}.ipynb" for name in ("compare", "diagnose")]
    files += (HERE / "cases").rglob("*.py")
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()[:12]


def record(
    name: str, cases: list[Row], measure: Callable[..., Row], keep_first_result: bool = False
) -> pd.DataFrame:
    """Measure each case that this code has not measured yet. None is ever measured twice.

    A case's result from other code stays until its new one replaces it. With `keep_first_result`,
    it still counts, and the case is not measured again.
    """
    path, code = HERE / "results" / f"{name}.jsonl", code_version()
    rows = list(map(json.loads, path.read_text().splitlines() if path.exists() else []))

    def counts(row: Row) -> bool:
        return keep_first_result or row["code"] == code

    for case in cases:
        if any(counts(row) and case.items() <= row.items() for row in rows):
            continue
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            new = {"code": code} | case | measure(**case)
        rows = [row for row in rows if not case.items() <= row.items()] + [new]
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))
        print(new, file=sys.stderr)
    return pd.DataFrame(filter(counts, rows))


@contextmanager
def neighbour(busy: bool) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _NEIGHBOUR if busy else ""]) as process:
        try:
            yield
        finally:
            process.kill()


def target(function: str) -> str:
    return f"{HERE / 'cases/workloads.py'}:{function}"


def compare(*arms: Any, budget: float, seed: int = 0, **options: Any) -> Row:
    """Compare through the library, in a new run."""
    import slowbook

    values = {"device": "cpu", "budget": budget, "quick": False, "seed": seed, "precision": 1.0}
    slowbook.start("benchmark", values | {"runs_dir": None, "reports_dir": None})
    began = time.monotonic()
    result = slowbook.compare(*arms, **options)
    return _summary(result.frame.to_dict("records")[0], time.monotonic() - began)


def command(*arguments: str) -> Row:
    """Compare through the command line, timed from its start to its report."""
    began = time.monotonic()
    line = [sys.executable, "-m", "slowbook", "compare", *arguments, "--json"]
    finding = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    row = _summary(finding["comparisons"][0], time.monotonic() - began)
    (experiment,) = Path(finding["run"]).glob("experiments/*/experiment.json")
    return row | {"measuring_seconds": round(json.loads(experiment.read_text())["seconds"], 2)}


def profiled(target: str, *options: str) -> tuple[Row, float]:
    """Diagnose until fixes are tried. Return the finding, and when its causes were printed."""
    line = [sys.executable, "-m", "slowbook", "diagnose", target, "--json", *options]
    began, seconds, pipe = time.monotonic(), math.nan, subprocess.PIPE
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    with subprocess.Popen(line, stdout=pipe, stderr=pipe, text=True) as process:
        for said in process.stderr or ():
            if said.startswith("A step takes") and math.isnan(seconds):
                seconds = round(time.monotonic() - began, 1)
            if said.lstrip().startswith("quick test"):
                process.send_signal(signal.SIGINT)
                break
        printed = process.communicate()[0]
    return json.loads(printed) if printed else {"causes": []}, seconds


def printed_by(*line: str, patience: float = 45) -> str:
    """Return what a program prints, or nothing if it takes too long."""
    with psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            return process.communicate(timeout=patience)[0].decode()
        except subprocess.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.kill()
            return ""


def _summary(comparison: Row, seconds: float) -> Row:
    kept = ("method", "pairs", "baseline_seconds", "time_ratio", "low", "high", "verdict")
    return {name: comparison[name] for name in kept} | {"seconds": round(seconds, 2)}
