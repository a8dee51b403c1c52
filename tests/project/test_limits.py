"""The code stays within its size limits. Lower a limit whenever the code shrinks."""

import ast

import pytest

from support import ROOT

MOST_LINES = {
    "lib": 10_169,  # the aim is 8,000
    "addons/slowbook_diagnose": 16_114,  # the aim is 12,500
    "addons/slowbook_sandbox": 2_101,
}
MOST_MONKEYPATCH_SITES = 75  # the aim is 60


def sources(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    assert paths
    return [path.read_text() for path in paths]


def lines_of_code(source):
    """Count the lines that are not blank, a comment or part of a docstring."""
    docstrings = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            docstrings.update(range(node.lineno, node.end_lineno + 1))
    lines = (line.strip() for n, line in enumerate(source.splitlines(), 1) if n not in docstrings)
    return sum(1 for line in lines if line and not line.startswith("#"))


def calls(source, *functions):
    nodes = ast.walk(ast.parse(source))
    return [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) in functions]


def test_comments_and_docstrings_are_not_counted():
    assert lines_of_code('"""A\ndocstring."""\n\n# A comment.\nx = (\n    1\n)\n') == 3


@pytest.mark.parametrize("folder", MOST_LINES)
def test_a_package_is_within_its_limit(folder):
    assert sum(map(lines_of_code, sources(folder))) <= MOST_LINES[folder]


def test_few_places_patch_other_code():
    patches = ("patching.wrap", "patching.replaced")
    sites = [call for source in sources("lib", "addons") for call in calls(source, *patches)]
    assert len(sites) <= MOST_MONKEYPATCH_SITES
