"""What train-doctor and TraceML say of the slow scripts. Install train-doctor and traceml-ai."""

import json
import shutil
import subprocess
from contextlib import suppress

import pandas as pd
import psutil

import harness
from slow_scripts import ANSWERS, SCRIPTS

PATIENCE_SECONDS = 45
NO_ANSWER = "no answer"


def printed_by(*line: str, patience: float = PATIENCE_SECONDS) -> str:
    with psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            return process.communicate(timeout=patience)[0].decode()
        except subprocess.TimeoutExpired:
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.Error):
                    each.kill()
            return ""


def train_doctor(script: str) -> str:
    line = ["train-doctor", "profile", "--json", "--timeout", "25", "--", "python", script]
    said = json.loads(printed_by(*line) or "{}")
    if not said.get("split"):
        return NO_ANSWER
    return said["findings"][0]["id"] if said["findings"] else "no finding"


def traceml(script: str) -> str:
    marking = str(harness.HERE / "script_under_traceml.py")
    printed_by("traceml", "run", marking, "--mode=summary", "--args", script)
    return harness.traceml_status() or NO_ANSWER


def ask(tool: str, script: str) -> harness.Row:
    shutil.copy(SCRIPTS / script, script)
    return {"says": TOOLS[tool](script)}


TOOLS = {"train-doctor": train_doctor, "traceml": traceml}

if __name__ == "__main__":
    cases = [{"tool": tool, "script": script} for tool in TOOLS for script in ANSWERS.script]
    rows = harness.record("peers_on_scripts", cases, ask).merge(ANSWERS, on="script")
    for _, own in rows.groupby("tool"):
        print(pd.crosstab(own.kind, own.says).to_string())
