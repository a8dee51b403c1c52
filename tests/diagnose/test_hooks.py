"""All that slowbook reaches for in torch and the trainers is there in the installed releases."""

import functools
import importlib
import re

import pytest

from slowbook.worker import patching
from slowbook_diagnose.profile.inside import phases
from slowbook_diagnose.scripts.inside import hooks
from support import ROOT

# slowbook uses these without wrapping them.
PRIVATE_NAMES = (
    "torch.nn:Module._call_impl",
    "torch.nn:Module._compiled_call_impl",
    "torch.nn.parallel.distributed:DistributedDataParallel._post_forward",
    "torch:Tensor._version",
    "torch:_disable_dynamo",
    "torch.distributions:Distribution._validate_args",
    "torch:_C._set_deterministic_algorithms",
    "torch:_C.DisableTorchFunction",
    "torch:_C._is_any_autocast_enabled",
    "torch.autograd:_profiler_enabled",
    "torch.autograd:_enable_record_function",
    "torch.autograd:Variable._execution_engine",
    "torch._dynamo.utils:counters",
)


@pytest.mark.parametrize("name", [*sorted(hooks.all_names()), *PRIVATE_NAMES])
def test_the_installed_release_has_it(name):
    module, _, attributes = name.partition(":")
    pytest.importorskip(module.partition(".")[0])
    *owners, last = attributes.split(".")
    assert hasattr(functools.reduce(getattr, owners, importlib.import_module(module)), last)


def test_one_that_is_missing_is_noted(monkeypatch):
    monkeypatch.setattr(patching, "missing", set())
    patching.wrap("functools:partial.gone", print)
    assert patching.missing == {"functools:partial.gone"}


def test_the_functions_that_phases_are_known_by_exist():
    named = re.findall(r"slowbook/[^:]*:\(?([\w|]+)", " ".join(phases._ROLES.values()))
    names = {"_timed_save", *"|".join(named).split("|")}
    paths = [path for folder in ("lib", "addons") for path in (ROOT / folder).rglob("*.py")]
    defined = set(re.findall(r"def (\w+)", "".join(path.read_text() for path in paths)))
    assert len(names) > 5 and names <= defined
