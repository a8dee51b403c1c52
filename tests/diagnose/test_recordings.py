"""All the rules, scored on what the probe saw of the benchmark's scripts.

`benchmarks/slow_scripts.py` records them again, and the answers are those that it scores.
"""

import gzip
import json
from pathlib import Path

import pytest

from slowbook import BadInput, analyse
from slowbook_diagnose.fixes.proposal import propose_fixes
from support import ROOT

ANSWERS = json.loads((ROOT / "benchmarks/cases/scripts/answers.json").read_text())
RECORDINGS = ROOT / "tests/recordings"
# What the rules get wrong in these recordings. One that they come to get right fails too.
WRONG = json.loads((RECORDINGS / "wrong.json").read_text())


def analysed(script):
    return analyse(RECORDINGS / script.replace(".py", ".json.gz"))


@pytest.mark.parametrize("answer", ANSWERS, ids=lambda answer: answer["script"])
def test_the_first_cause_and_its_line(answer):
    analysis = analysed(answer["script"])
    named = [(c["kind"], int(c["where"].split(":")[1].split()[0])) for c in analysis.causes[:1]]
    is_right = any(named == [(answer["kind"], line)] for line in answer["lines"])
    assert is_right == (answer["script"] not in WRONG), analysis.causes
    assert not analysis.left_out and not propose_fixes(analysis.measured, analysis.found)[1]


@pytest.mark.parametrize("answer", [a for a in ANSWERS if a["fixed"]], ids=lambda a: a["fixed"])
def test_a_fixed_script_is_no_longer_accused(answer):
    kinds = [cause["kind"] for cause in analysed(answer["fixed"]).causes]
    assert (answer["kind"] in kinds) == (answer["fixed"] in WRONG)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored | {"version": 99}, "Upgrade slowbook"),
        (lambda stored: stored | {"ranks": []}, "Cannot read"),
        (lambda stored: stored | {"ranks": [{"$record": ["os", "system"]}]}, "Cannot read"),
        (lambda stored: stored | {"ranks": [stored["ranks"][0] | {"cores": "x"}]}, "0.cores"),
        (lambda stored: [], "Cannot read"),
    ],
)
def test_a_file_that_is_no_recording_is_refused(change, message):
    stored = json.loads(gzip.decompress((RECORDINGS / "pendulum.json.gz").read_bytes()))
    Path("recording.json").write_text(json.dumps(change(stored)))
    with pytest.raises(BadInput, match=message):
        analyse("recording.json")


def test_a_run_with_no_recording_says_so():
    with pytest.raises(BadInput, match="holds no recording"):
        analyse(next((ROOT / "tests/fixtures/format-1").iterdir()))


@pytest.mark.parametrize("answer", ANSWERS, ids=lambda answer: answer["script"])
def test_the_table_of_causes_gives_the_shares_that_the_sentences_do(answer):
    analysis = analysed(answer["script"])
    table = analysis.table()
    shown = dict(zip(table.kind, table.share, strict=True)) if table is not None else {}
    for cause in analysis.found:
        assert shown[cause.kind] == f"{cause.share:.0%}"


def test_work_that_a_fix_moves_into_the_start_up_is_counted():
    (run,) = ROOT.glob("tests/fixtures/format-1-43ec46e/*/")
    measured = analyse(run).measured
    outline = measured.recording.outline
    start_up, *rest = outline.parts
    later = outline._replace(parts=[start_up._replace(seconds=start_up.seconds + 5), *rest])
    added = measured.run_of(later, 1.0)["startup"] - measured.whole_run["startup"]
    assert added == pytest.approx(5)


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.gz")), ids=lambda path: path.name)
def test_every_cause_has_a_line_and_no_time_is_counted_twice(path):
    causes = analyse(path).causes
    assert all(cause["where"] for cause in causes)
    assert sum(cause["share"] for cause in causes) <= 1 + 1e-9
