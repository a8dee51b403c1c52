"""All that slowbook reaches for in torch and the trainers is there in the installed releases."""

import functools
import importlib

import pytest

from slowbook.worker import hooks, patching


@pytest.mark.parametrize("name", sorted(hooks.all_names()))
def test_the_installed_release_has_it(name):
    module, _, attributes = name.partition(":")
    pytest.importorskip(module.partition(".")[0])
    *owners, last = attributes.split(".")
    assert hasattr(functools.reduce(getattr, owners, importlib.import_module(module)), last)


def test_one_that_is_missing_is_noted(monkeypatch):
    monkeypatch.setattr(patching, "missing", set())
    patching.wrap("functools:partial.gone", print)
    assert patching.missing == {"functools:partial.gone"}
