"""Reading traces: beside HolisticTraceAnalysis (HTA), and at sizes up to 1 GB.

Give it the folder of real traces, and a Python that has HTA: traces.py FOLDER PYTHON
"""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import harness

TIMED = "v100-resnet50-workers0.json.gz"
# Each is timed after its imports, in a process of its own.
OURS = """
import json, resource, sys, time
from slowbook import read_trace
began = time.perf_counter()
found = read_trace(sys.argv[1])
found.finding()
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(json.dumps({"seconds": time.perf_counter() - began, "peak_gib": peak, **found.gpu}))
"""
THEIRS = """
import json, os, sys, time
os.environ["HTA_DISABLE_NS_ROUNDING"] = "1"  # or it takes up to 2 µs off every kernel
from hta.trace_analysis import TraceAnalysis
began = time.perf_counter()
trace = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
row = trace.get_temporal_breakdown(visualize=False).iloc[0]
seconds, span = time.perf_counter() - began, float(row["kernel_time(us)"]) / 1e6
shares = {"computing": row.compute_time_pctg / 100, "idle": row.idle_time_pctg / 100}
print(json.dumps({"seconds": seconds, "span_seconds": span, **shares}))
"""


def printed(python: str, code: str, path: str) -> harness.Row:
    done = subprocess.run([python, "-c", code, path], capture_output=True, text=True)
    return {"failed": True} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def beside_hta(trace: str, run: int) -> harness.Row:
    Path("one").mkdir()
    shutil.copy(FOLDER / trace, "one")
    theirs = {f"hta_{name}": value for name, value in printed(PYTHON, THEIRS, "one").items()}
    return printed(sys.executable, OURS, "one") | theirs


def repeated(megabytes: int) -> harness.Row:
    """Repeat the trace's steps, later in time and with other ids, up to that size."""
    events = json.loads(gzip.decompress((FOLDER / TIMED).read_bytes()))["traceEvents"]
    events = [each for each in events if each.get("ph") == "X"]
    span = max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events)
    with open("large.json", "w") as file:
        file.write('{"traceEvents": [{}')
        while file.tell() < megabytes * 1e6:
            file.write(",\n" + json.dumps(events)[1:-1])
            for event in events:
                event["ts"] += span
                for name in {"correlation", "Sequence number"} & event.get("args", {}).keys():
                    event["args"][name] += 10**7 * (event["args"][name] >= 0)
        file.write("]}")
    size = Path("large.json").stat().st_size / 1e6
    return {"size_mb": round(size)} | printed(sys.executable, OURS, "large.json")


if __name__ == "__main__":
    FOLDER, PYTHON = Path(sys.argv[1]).resolve(), str(Path(sys.argv[2]).absolute())
    cases = [{"trace": path.name, "run": 0} for path in sorted(FOLDER.glob("*.json.gz"))]
    cases += [{"trace": TIMED, "run": run} for run in (1, 2)]
    print(harness.record("traces", cases, beside_hta).drop(columns="code").round(3).to_string())
    sizes = [{"megabytes": size} for size in (250, 1000)]
    print(harness.record("large_traces", sizes, repeated).round(3).to_string())
