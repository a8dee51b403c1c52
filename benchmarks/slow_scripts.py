"""`slowbook diagnose` on scripts that follow public reports, and on the fixed versions of ten.

It also keeps each one's recording in tests/recordings/, on which the tests score the rules.
"""

import gzip
import json
import re
import shutil
from pathlib import Path

import pandas as pd

import harness

SCRIPTS = harness.HERE / "cases/scripts"
RECORDINGS = harness.HERE.parent / "tests/recordings"
ANSWERS = pd.DataFrame(json.loads((SCRIPTS / "answers.json").read_text()))


def diagnose(script: str) -> harness.Row:
    shutil.copy(SCRIPTS / script, script)
    finding, seconds = harness.profiled(script)
    keep_recording(Path(finding["run"]), script)
    return {
        "seconds": seconds,
        "causes": [cause["kind"] for cause in finding["causes"]],
        "where": [cause["where"] for cause in finding["causes"]],
        "shares": [round(cause["share"], 2) for cause in finding["causes"]],
    }


def keep_recording(run: Path, script: str) -> None:
    """Without this machine's folders."""
    (path,) = run.glob("experiments/*/recording.json")
    text = path.read_text().replace(str(Path.cwd()), "/job")
    text = re.sub(r'"[^"]*/lib/python[\d.]+/', '"/python/', text)
    for folder in ("lib", "addons"):
        text = text.replace(str(harness.HERE.parent / folder), "/python/site-packages")
    RECORDINGS.mkdir(exist_ok=True)
    (RECORDINGS / script).with_suffix(".json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def summarize(rows: pd.DataFrame) -> None:
    slow = ANSWERS.merge(rows, on="script")
    slow["line"] = slow["where"].str[0].str.extract(r":(\d+)")[0].astype(float)
    right = slow.causes.str[0] == slow.kind
    placed = right & slow.apply(lambda row: row.line in row.lines, axis=1)
    print(slow[~placed][["script", "kind", "lines", "causes", "line", "shares"]].to_string())
    print(f"First cause right: {right.sum()} of {len(slow)}; with its line: {placed.sum()}")
    twofold = slow[slow.also.notna()]
    named = sum(row.also in row.causes for row in twofold.itertuples())
    print(f"Second cause named: {named} of {len(twofold)}")
    print(f"Put down to compute: {(slow.causes.str[0] == 'compute').sum()}")
    controls = ANSWERS.merge(rows, left_on="fixed", right_on="script")
    accused = [row.fixed for row in controls.itertuples() if row.kind in row.causes]
    print(f"Controls still accused: {len(accused)} of {len(controls)} {accused}")
    print(f"Seconds to the causes: median {rows.seconds.median()}, most {rows.seconds.max()}")


if __name__ == "__main__":
    cases = [{"script": name} for name in [*ANSWERS.script, *ANSWERS.fixed.dropna()]]
    summarize(harness.record("slow_scripts", cases, diagnose))
