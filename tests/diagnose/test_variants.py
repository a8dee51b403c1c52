"""The options of `slowbook compare` become the right arms."""

import sys
from types import SimpleNamespace

import pytest

from slowbook import BadInput, Variants


def labels(variants):
    return [arm.label for arm in variants.arms(None)]


def test_with_no_options_the_example_is_compared():
    assert labels(Variants()) == ["repeats=50", "repeats=51"]


def test_a_varied_setting_replaces_a_shared_one_and_keeps_the_others():
    arms = Variants(["a.py:build"], ["size=1", "rate=2"], vary=" size = 3, 4").arms(None)
    assert [arm.settings for arm in arms] == [{"size": size, "rate": "2"} for size in "34"]


@pytest.mark.parametrize("name", ["label", "env", "python"])
def test_a_setting_may_have_the_name_of_an_argument_of_arm(name):
    arms = Variants(["a.py:build"], vary=f"{name}=1,2").arms(None)
    assert [arm.settings for arm in arms] == [{name: "1"}, {name: "2"}]


def test_a_variable_is_no_setting():
    arms = Variants(["a.py"], env="THREADS=1,2").arms(None)
    assert [(arm.env, arm.settings) for arm in arms] == [({"THREADS": n}, {}) for n in "12"]


def test_a_target_that_is_named_twice_is_numbered():
    assert labels(Variants(["a.py", "b.py", "a.py"])) == ["a.py", "b.py", "a.py (no. 3)"]


def test_one_python_is_that_of_every_variant():
    arms = Variants(["a.py", "b.py"], interpreters=["/old/python"]).arms(None)
    assert {arm.python for arm in arms} == {"/old/python"}


def test_releases_are_installed_beside_the_jobs_own_python():
    def interpreters(versions, named, required, beside):
        return {f"torch {version}": f"{beside}-{version}" for version in versions}

    variants = Variants(["a.py"], versions=["2.1", "2.2"], interpreters=["/own"])
    arms = variants.arms(SimpleNamespace(interpreters=interpreters))
    assert [arm.python for arm in arms] == ["/own-2.1", "/own-2.2"]


@pytest.mark.parametrize(
    ("targets", "are_scripts"),
    [([], False), (["a.py --rate 1", "b.py"], True), (["a.py", "b.py:build"], False)],
)
def test_scripts_are_told_from_build_functions(targets, are_scripts):
    assert Variants(targets).are_scripts == are_scripts


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "None of them"),
        ({"vary": "size=1"}, "only one variant"),
        ({"vary": "1,2"}, "NAME=V1,V2"),
        ({"vary": "size=1,2", "env": "A=1,2"}, "--vary and --env"),
        ({"interpreters": [sys.executable]}, "One --python"),
    ],
)
def test_options_that_give_no_comparison_are_refused(options, said):
    with pytest.raises(BadInput, match=said):
        Variants(["a.py"], **options).check()
