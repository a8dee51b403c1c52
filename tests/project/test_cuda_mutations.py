"""Each CUDA test must fail when the line that it guards is broken. Run by `make test-mutations`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.mutation

LOOP, FUNCTION, JOB, FAILURES, DEVICES = (
    f"lib/slowbook/worker/{name}.py"
    for name in (
        "recorder",
        "function",
        "process/serving",
        "process/failures",
        "machine/devices",
    )
)
PLANNING, PREFETCH = "lib/slowbook/measure/planning.py", "notebooks/missing_prefetch.ipynb"
COMMAND, WATCH = (f"addons/slowbook_diagnose/training/inside/{n}.py" for n in ("command", "watch"))
CLOSING = "device.synchronize()\n        draining"
# The test, the file, the text there, and what replaces it.
MUTATIONS = [
    ("includes_all_the_work", LOOP, CLOSING, "draining"),
    (
        "includes_all_the_work",
        DEVICES,
        "self.cuda.synchronize(index)",
        "self.cuda.current_stream().synchronize()",
    ),
    ("leaves_out_work", LOOP, "device.synchronize()\n        before", "before"),
    ("nothing_synchronizes", FUNCTION, " if type(v) in PLAIN_TYPES", ""),
    ("nothing_synchronizes", DEVICES, "return event", "event.synchronize(); return event"),
    ("device_time_is_in_seconds", DEVICES, " / 1000", ""),
    ("before_the_others_turn", JOB, "job.recorder.device.synchronize()", ""),
    ("before_the_others_turn", DEVICES, "self.cuda.synchronize(index)", "pass"),
    ("not_read_before_its_copy", PREFETCH, "compute.wait_stream(side)", ""),
    ("not_read_before_its_copy", PREFETCH, "tensor.record_stream(compute)", "pass"),
    ("not_read_before_its_copy", PREFETCH, ".pin_memory()", ""),
    (
        "no_parent_initializes",
        "lib/slowbook/worker/process/parent.py",
        "import torch ",
        "import torch; torch.cuda.is_available()",
    ),
    ("out_of_memory_falls_back", FAILURES, '"out of memory", ', ""),
    (
        "out_of_memory_falls_back",
        "lib/slowbook/measure/bench.py",
        "if not error.crowded",
        "if True",
    ),
    ("every_gpu_in_use", DEVICES, "{self.index, *gpus_in_use()}", "{self.index}"),
    ("queued_time", COMMAND, "if self._watch and identity.is_training_thread():", "if False:"),
    ("do_not_repeat", WATCH, "deterministic_algorithms(True", "deterministic_algorithms(False"),
    ("cached_memory", "addons/slowbook_diagnose/cells/copying.py", "torch.cuda.empty_cache()", ""),
    ("too_large_to_share", PLANNING, "if needed >", "if 0 >"),
    ("other_jobs_hold", DEVICES, "mem_get_info(self.index)[0]", "mem_get_info(self.index)[1]"),
    ("one_after_the_other", "lib/slowbook/measure/rounds.py", "if self.on_cpu", "if True"),
    ("exclusive_gpu_is_measured", PLANNING, ".exclusive", ".exclusive and False"),
    ("does_not_say_so", FAILURES, ', "busy or unavailable"', ""),
]


def run_on_a_copy(selected, path=None, text="", replacement=""):
    for folder in ("lib", "addons", "notebooks", "tests"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", ".")
    if path:
        source = Path(path).read_text()
        assert source.count(text) == 1
        Path(path).write_text(source.replace(text, replacement))
    files = ["tests/workbook/test_cuda_worker.py", "tests/workbook/test_cuda_runs.py"]
    env = os.environ | {"PYTHONPATH": f"{Path.cwd()}/lib:{Path.cwd()}/addons"}
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", selected]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_the_copy_passes_when_nothing_is_broken():
    done = run_on_a_copy(" or ".join({mutation[0] for mutation in MUTATIONS}))
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("mutation", MUTATIONS, ids=lambda mutation: mutation[0])
def test_a_broken_line_fails_its_test(mutation):
    output = run_on_a_copy(*mutation).stdout
    assert "1 failed" in output and "SyntaxError" not in output, output
