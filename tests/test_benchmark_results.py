"""How a benchmark's stored results are kept when the code changes."""

import json
import runpy
from pathlib import Path

import pytest

HARNESS = Path(__file__).parents[1] / "benchmarks/harness.py"


@pytest.mark.parametrize("keep_first_result, expected", [(True, 1), (False, 2)])
def test_a_first_result_can_outlast_a_change_of_the_code(tmp_path, keep_first_result, expected):
    record = runpy.run_path(str(HARNESS))["record"]
    for seconds, code in ((1, "old"), (2, "new")):
        record.__globals__.update(HERE=tmp_path, code_version=lambda code=code: code)
        record("jobs", [{}], lambda seconds=seconds: {"seconds": seconds}, keep_first_result)
    assert json.loads((tmp_path / "results/jobs.jsonl").read_text())["seconds"] == expected
