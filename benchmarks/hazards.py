"""`slowbook diagnose` on scripts with a hazard and on their safe twins, judged by plain Python.

Give it `hazards` or `twins` to measure only those. Each is diagnosed at a length that is too long
to finish, where little may go into a patch, and at one that finishes.
"""

import json
import math
import subprocess
import sys
from pathlib import Path

import harness
from cases.hazards import CASES, script

LENGTHS, SHORT = (8, 2000), 4  # the script's argument: when it is diagnosed, and when it is judged
REMOVED_FIXES = ("one iterator", "sparse")
TOLERANCE = 0.1  # some of the scripts draw random numbers


def printed(*flags: str) -> list[float] | None:
    line = [sys.executable, "train.py", str(SHORT), *flags]
    done = subprocess.run(line, capture_output=True, text=True)
    return None if done.returncode else list(map(float, done.stdout.splitlines()[-1].split()))


def measure(name: str, is_a_twin: bool, length: int) -> harness.Row:
    Path("train.py").write_text(script(name, is_a_twin))
    line = [sys.executable, "-m", "slowbook", "diagnose", f"train.py {length}", "--json"]
    finding = json.loads(subprocess.run([*line, "--budget", "60"], capture_output=True).stdout)
    patched = [fix["change"] for fix in finding["fixes"] if fix.get("in_patch")]
    reasons = [
        c["text"]
        for c in finding["caveats"]
        if c["code"].startswith(("unsafe", "refused", "dataset"))
    ]
    reasons += [fix["risk"] for fix in finding["fixes"] if fix.get("risk")]
    row = {"status": finding["status"], "patched": "".join(patched[:1]), "reasons": reasons}
    suggested = finding["details"].get("suggested_fixes", [])
    row["suggested"] = "; ".join(each["change"] for each in suggested if each["diff"])
    row["checked_by"] = finding["details"].get("checked_by")
    row["tried"] = {each["change"]: each["outcome"][:40] for each in finding.get("tried", [])}
    if finding.get("patch"):
        before = printed()
        subprocess.run(["git", "apply", Path(finding["run"], "fix.patch")], check=True)
        after = printed(*finding["details"]["flags"])
        pairs = zip(before or [math.nan], after or [math.nan], strict=False)
        row |= {"before": before, "after": after}
        row["is_wrong"] = not all(math.isclose(*pair, rel_tol=TOLERANCE) for pair in pairs)
    return {"is_wrong": False} | row


if __name__ == "__main__":
    for kind in sys.argv[1:] or ["hazards", "twins"]:
        names = [name for name, case in CASES.items() if kind == "hazards" or case[3] is not None]
        names = [name for name in names if kind == "hazards" or CASES[name][0] not in REMOVED_FIXES]
        cases = [
            {"name": n, "is_a_twin": kind == "twins", "length": k} for k in LENGTHS for n in names
        ]
        rows = harness.record(kind, cases, measure)
        for column in ("patched", "suggested"):
            rows[column] = [CASES[row.name][0] in getattr(row, column) for row in rows.itertuples()]
        print(
            kind,
            rows.groupby("length").agg({"name": "count", "patched": "sum", "suggested": "sum"}),
        )
        print(f"  Wrong patches: {list(rows.name[rows.is_wrong])}")
