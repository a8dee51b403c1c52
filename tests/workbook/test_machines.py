"""Survey files as `slowbook report` reads them, and the index's table of machines."""

import json
import random
from pathlib import Path

import pytest

from made_up_surveys import saved, survey
from slowbook.publish import site
from slowbook.surveys import record
from support import ROOT, slowbook
from test_pages import QUEUE, full_run, parsed
from test_publish import REPORTS, SCRIPT


def index_with(*own, published=()):
    saved(record.PUBLISHED, *published)
    _, problems = site.rebuild(saved("mine", *own), Path("runs"), REPORTS)
    assert not problems
    return parsed(REPORTS / "index.html")


def rows_by_table(index):
    return [table.select(":scope > tr") for table in index.select("table.machines")]


def sizes(index):
    return [len(rows) for rows in rows_by_table(index)]


def run_on(machine_id, digest="aaaaaa", **fields):
    run = full_run(device="Tesla T4", details={"main_workload_digest": digest}, **fields)
    environment = json.loads(
        next(ROOT.glob("tests/fixtures/format-1-43ec46e/*/environment.json")).read_text()
    )
    run.write("environment.json", environment | {"machine_id": machine_id, "own_torch": "2.9.0"})
    return run


def test_the_published_files_are_valid_and_whole():
    surveys, problems = record.read_all(record.files_in(ROOT / "reports/machines"))
    assert surveys and not problems
    assert not any(each.quick for each in surveys)


def test_a_users_survey_comes_first_beside_the_published_ones_and_is_marked():
    index = index_with(survey(1), published=[survey(2), survey(3)])
    (rows,) = rows_by_table(index)
    assert [bool(row.select(".yours")) for row in rows] == [True, False, False]
    assert [len(index.select(f".scores circle.{kind}")) for kind in ("yours", "here")] == [4, 8]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (survey(0, id="ffffff"), [2]),  # another host with the same card
        (survey(0, torch="2.8.0"), [2]),
        (survey(0) | {"started": "2026-02-01T00:00:00Z"}, [1]),
        (survey(1, digest="bbbbbb"), [1, 1]),
        (survey(1, device_type="cpu"), [1, 1]),
    ],
)
def test_what_shares_a_row_or_a_table(other, expected):
    assert sizes(index_with(survey(0), other)) == expected


def test_a_machines_latest_survey_is_the_one_shown():
    later = survey(5, id="000000", device="Tesla T4") | {"started": "2026-02-01T00:00:00Z"}
    ratio = later["notebooks"][QUEUE]["comparisons"][0]["time_ratio"]
    assert index_with(later, survey(0)).select_one(".machines td b").text == f"{ratio:.2f}×"


def test_no_table_ever_mixes_workloads():
    chance, rows = random.Random(0), []
    for number in range(200):
        made_up = survey(number, chance.choice(["cpu", "cuda"]))
        for result in made_up["notebooks"].values():
            result["workload_digest"] = chance.choice(["aaaaaa", "bbbbbb", None])
        read = record.Survey.model_validate_json(json.dumps(made_up))
        rows.append(site.machines.survey_row(read, is_published=True))
    tables = site.machines.tables(rows)
    assert sum(len(table.rows) for table in tables) == 200
    for table in tables:
        assert {row.machine.device_type for row in table.rows} == {table.device_type}
        for notebook in record.NOTEBOOKS:
            cells = [row.cells[notebook] for row in table.rows]
            assert len({cell.digest for cell in cells if cell.ratio}) <= 1


def test_a_survey_that_is_published_is_not_also_the_users():
    index = index_with(survey(0), published=[survey(0)])
    assert sizes(index) == [1] and not index.select(".machines .yours")


def test_full_runs_join_the_table_of_their_workload_and_two_hosts_stay_apart():
    saved(record.PUBLISHED, survey(0))
    for run in (run_on("111111"), run_on("222222"), run_on("333333", "bbbbbb")):
        site.publish(run, REPORTS)
    site.publish(run_on("444444", quick=True), REPORTS)
    index = parsed(REPORTS / "index.html")
    assert sizes(index) == [3, 1] and len(index.select(".machines .yours")) == 3
    assert len(index.select(f"#{QUEUE} .on")) == 4


def test_an_added_survey_stays_in_later_indexes():
    index_with(survey(0))
    site.publish(full_run(), REPORTS)
    assert sizes(parsed(REPORTS / "index.html")) == [1]


def test_a_failed_notebook_and_a_failed_check_show_in_the_row():
    failed = survey(0)
    failed["notebooks"][QUEUE] |= {"status": "failed", "error": "Traceback\nKeyError: 3"}
    failed["doctor"]["checks"][0]["result"] = "FAILED"
    ((row,),) = rows_by_table(index_with(failed))
    assert "KeyError: 3" in row.select_one("td.failed").text and not row.select("td.failed b")
    assert row.select_one(".problem").text == "doctor: “Clock” failed"


def test_a_strangers_text_stays_text():
    text = f'">{SCRIPT}{{{{ 7 * 7 }}}}'
    hostile = survey(0, device=text, torch=text)
    hostile["notebooks"][QUEUE] |= {"status": "failed", "error": text}
    hostile["doctor"]["checks"] = [{"check": text, "result": "FAILED", "text": text}]
    index = index_with(hostile)
    assert not index.select("script") and index.select_one(".machines").text.count(text) == 4


def with_ratio(**fields):
    changed = survey(0)
    changed["notebooks"][QUEUE]["comparisons"][0] |= fields
    return json.dumps(changed)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "Invalid JSON"),
        ("[" * 50_000, "Invalid JSON"),
        ("[]", "object"),
        (json.dumps(survey(0))[:-9], "Invalid JSON"),
        (json.dumps(survey(0)) + " " * 100_000, "larger than"),
        (json.dumps(survey(0) | {"slowbook_survey": 2}), "slowbook_survey"),
        (json.dumps(survey(0) | {"started": "yesterday"}), "started"),
        (json.dumps(survey(0, device="T4\x1b[2J")), "machine.device"),
        (json.dumps(survey(0, device="T" * 500)), "machine.device"),
        (json.dumps(survey(0, id="../x")), "machine.id"),
        (json.dumps(survey(0) | {"environment": {"\x1b[2J": "x"}}), "environment"),
        (with_ratio(time_ratio=float("nan")), "time_ratio"),
        (with_ratio(time_ratio=0), "time_ratio"),
        (with_ratio(time_ratio="1.5"), "time_ratio"),
        (with_ratio(low=9.0), "between low and high"),
        (with_ratio(high=None), "between low and high"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_named_and_skipped(content, cause):
    (good,) = saved("mine", survey(1))
    Path("bad.json").write_text(content)
    _, (problem,) = site.rebuild([Path("bad.json"), good], Path("runs"), REPORTS)
    assert problem.startswith("bad.json") and cause in problem and problem.isprintable()
    assert sizes(parsed(REPORTS / "index.html")) == [1]


def test_a_file_saved_on_windows_is_the_same_survey():
    (clean,) = saved("mine", survey(0))
    Path("saved.json").write_text(json.dumps(survey(0), indent=2), "utf-8-sig", newline="\r\n")
    assert record.read(Path("saved.json")) == record.read(clean)


def test_report_finds_the_surveys_among_the_runs():
    saved("runs", survey(0))
    Path("runs/notes.json").write_text("{}")
    done = slowbook("report")
    assert done.returncode == 0 and "Skipped: runs/notes.json" in done.stderr
    assert len(parsed(REPORTS / "index.html").select(".machines .yours")) == 1
