"""Each phase's share in a diagnosis, against timers that are placed in the script by hand."""

import json
import os
import shutil
import subprocess
import sys

import harness

PLAIN_SECONDS = 5
# The two are timed in separate processes. Unless glibc keeps freed memory, page faults make the
# optimizer's share differ by 20 points or more between two runs of the plain script.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def measure(style: str) -> harness.Row:
    shutil.copy(harness.HERE / "cases/timed_by_hand.py", "train.py")
    plain = subprocess.check_output([sys.executable, "train.py", style, str(PLAIN_SECONDS)])
    by_hand = {phase: round(share, 3) for phase, share in json.loads(plain).items()}
    finding, _ = harness.profiled(f"train.py {style}")
    found = {each["phase"]: round(each["share"], 3) for each in finding["time"]}
    errors = [abs(share - by_hand.get(phase, 0.0)) for phase, share in found.items()]
    return {"by_hand": by_hand, "found": found, "largest_error": round(max(errors), 3)}


if __name__ == "__main__":
    os.environ.update(KEEP_FREED_MEMORY)
    cases = [{"style": style} for style in ("plain", "logging", "validating", "no_loader")]
    print(harness.record("phases", cases, measure)[["style", "largest_error"]])
