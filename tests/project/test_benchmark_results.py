"""How a benchmark's stored results are kept when the code changes."""

import json
import runpy

import pytest

from support import ROOT

HARNESS = ROOT / "benchmarks/harness.py"


@pytest.mark.parametrize("keep_first_result, expected", [(True, 1), (False, 2)])
def test_a_first_result_can_outlast_a_change_of_the_code(tmp_path, keep_first_result, expected):
    record = runpy.run_path(str(HARNESS))["record"]
    for seconds, code in ((1, "old"), (2, "new")):
        record.__globals__.update(HERE=tmp_path, code_version=lambda code=code: code)
        record("jobs", [{}], lambda seconds=seconds: {"seconds": seconds}, keep_first_result)
    assert json.loads((tmp_path / "results/jobs.jsonl").read_text())["seconds"] == expected


def test_an_old_result_stays_until_its_own_case_has_a_new_one(tmp_path):
    def failing_on_the_second(job):
        return {"seconds": {"first": 2}[job]}

    record, cases = runpy.run_path(str(HARNESS))["record"], [{"job": "first"}, {"job": "second"}]
    record.__globals__.update(HERE=tmp_path, code_version=lambda: "old")
    record("jobs", cases, lambda job: {"seconds": 1})
    record.__globals__.update(code_version=lambda: "new")
    with pytest.raises(KeyError):
        record("jobs", cases, failing_on_the_second)
    rows = map(json.loads, (tmp_path / "results/jobs.jsonl").read_text().splitlines())
    assert {row["job"]: row["code"] for row in rows} == {"first": "new", "second": "old"}
