import json
import re
from pathlib import Path

import pytest

from slowbook import BadInput, load_runs
from slowbook.book import catalog, parameter_files, planned_runs
from support import findings, slowbook, write_notebook

COMPARE = "compare(Arm('work', 'a'), Arm('work', 'b'), steps=count)"
FAIL_ONCE = "import os; assert count == 1 or os.path.exists('fixed')"


@pytest.mark.slow
def test_a_grid_is_resumed_summarized_and_loaded():
    write_notebook("small", FAIL_ONCE, COMPARE, "run.conclude()")
    Path("grid.yaml").write_text("grid:\n  count: [1, 2]\n  seed: [5]")
    first = slowbook("run", "small", "--grid", "count=1,2", "--grid", "seed=5", "--quick", "--json")
    assert [finding["status"] for finding in findings(first)] == ["finished", "failed"]
    Path("fixed").touch()
    second = slowbook("run", "small", "-f", "grid.yaml", "--quick", "--json", "--resume")
    assert [finding["parameters"]["count"] for finding in findings(second)] == [2]

    (page,) = Path("reports").glob("*-grid-*.html")
    assert re.search(r"2 of 2\s+points.*<img.*<td>1</td>.*<td>2</td>", page.read_text(), re.DOTALL)
    assert page.name in Path("reports/index.html").read_text()
    frame = load_runs().query("status == 'finished'")
    assert sorted(frame.parameter_count) == [1, 2] and frame.grid.nunique() == 1
    assert frame.time_ratio.notna().all()


def planned(text):
    Path("p.yaml").write_text(text)
    return planned_runs.plan(
        catalog.select(["queue_starvation"]), parameter_files.read(Path("p.yaml"))
    )


def test_every_combination_is_planned_in_its_own_type():
    points = [job.given for job in planned("grid: {width: [4, 8], precision: [1e-1, 2]}")]
    assert points == [{"precision": p, "width": w} for w in (4, 8) for p in (0.1, 2.0)]


def test_other_parameters_are_another_grid():
    (job,) = planned("grid: {width: [4]}")
    job.create_run().amend_finding(status="finished")
    assert not planned_runs.resumed(planned("grid: {width: [4]}"))[0]
    assert planned_runs.resumed(planned("seed: 1\ngrid: {width: [4]}"))[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nwidth: wide", "line 2: Cannot set width"),
        ("grid:\n  widht: [4]", "line 2.*Did you mean width"),
        ("grid:\n  width: [4, 4.0]", "line 2.*each once"),
        ("grid:\n  width: []", "line 2.*one or more"),
        (json.dumps({"grid": {f"p{n}": [1, 2] for n in range(99)}}), "limit is 1,000"),
    ],
)
def test_a_bad_grid_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        planned(text)


def test_a_partitions_name_cannot_reach_the_job_script():
    done = slowbook("run", "--executor", "slurm", "--partition", "a\ntouch x")
    assert done.returncode == 2 and "not a partition's name" in done.stderr
