from pathlib import Path

import pytest

from slowbook import BadInput
from slowbook.book import parameter_files, parameters

RULES = parameters.COMMON_RULES | {
    "width": (4, 64, None),
    "size": ["auto", "report"],
    "versions": "versions",
    "interpreters": "interpreters",
}


@pytest.mark.parametrize(
    ("name", "given", "meant"),
    [
        ("quick", "false", False),
        ("quick", "no", False),
        ("quick", True, True),
        ("budget", "1e2", 100.0),
        ("budget", "None", None),
        ("width", "8", 8),
        ("versions", "2.1.2, 2.10", ["2.1.2", "2.10"]),
        ("versions", '["2.1.2", "2.10"]', ["2.1.2", "2.10"]),
    ],
)
def test_text_is_read_as_it_was_meant(name, given, meant):
    value = parameters.check("book", RULES, {name: given})[name]
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("widht", 8, "Did you mean width"),
        ("width", "wide", "whole number from 4 to 64"),
        ("width", True, "whole number"),
        ("width", 8.4, "nearest is 8"),
        ("width", 999, "nearest is 64"),
        ("budget", "nan", "number from 1"),
        ("size", "reprot", "Did you mean report"),
        ("quick", "flase", "Did you mean false"),
        ("device", "gpu", "Did you mean cuda"),
        ("versions", 2.1, "a list of strings"),
        ("versions", "latest", "not a PyTorch release"),
        ("interpreters", "no/such/python", "not a program"),
    ],
)
def test_a_bad_value_names_the_cause_and_the_nearest(name, given, message):
    with pytest.raises(BadInput, match=message):
        parameters.check("book", RULES, {name: given})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "quick: no\r\nversions: [2.1.2, 2.10]\r\nprecision: 1e-1\r\n",
        '{"quick": false, "versions": ["2.1.2", "2.10"], "precision": 0.1}',
        '{\n\t"quick": false,\n\t"versions": ["2.1.2", 2.10],\n\t"precision": 0.1\n}',
    ],
)
def test_files_are_read_as_people_save_them(text, encoding):
    Path("p").write_bytes(text.encode(encoding))
    read = parameters.check("book", RULES, parameter_files.read(Path("p")).values)
    assert read == {"quick": False, "versions": ["2.1.2", "2.10"], "precision": 0.1}


BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1, 1]\nb: [" + ", ".join(["*a"] * 2000) + "]"


@pytest.mark.parametrize(
    "text",
    ["a: 1\nb: [2", "a: 1\na: 2", "a: 1\nb: {c: 2}", "a: 1\nb: é", "a: 1\nb: \0", "a: 1\ngrid: 3"]
    + ["a: 1\nb: " + "[" * 30000, "a: 1\nb: &b [*b]", BOMB],
    ids=range(9),
)
def test_a_bad_file_names_the_line(text):
    Path("p").write_text(text, encoding="latin-1")
    with pytest.raises(BadInput, match="line 2"):
        parameter_files.read(Path("p"))


def test_an_endless_file_is_refused():
    with pytest.raises(BadInput, match="limit of 64 KiB"):
        parameter_files.read(Path("/dev/zero"))


def test_a_file_may_hold_a_grid_and_aliases():
    Path("p").write_text("seed: &n 3\ngrid:\n  width: [*n, 8]\n  versions: [[2.1, 2.10], [2.3]]")
    given = parameter_files.read(Path("p"))
    assert given.values == {"seed": "3"}
    assert given.grid == {"width": ["3", "8"], "versions": [["2.1", "2.10"], ["2.3"]]}
