"""Register the rules in kinds/, each of which looks for one cause."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple

from slowbook_diagnose.causes import kinds
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.traces.cause import Cause as Found
from slowbook_diagnose.traces.causes import cause_of

LEAST_SHARE = 0.08  # a fix for less could hardly be confirmed at 5%


Finder = Callable[[Measurements], Found | None]


class Rule(NamedTuple):
    """A decorator that registers a function which looks for one cause of slowness."""

    kind: str
    least_share: float = LEAST_SHARE
    # A general cause describes a whole phase. A specific one in that phase explains part of it.
    is_general: bool = False
    phases: tuple[str, ...] = ()  # in which its time lies. By default, those of its line
    see_also: tuple[str, ...] = ()  # notebooks of the workbook

    def __call__(self, finder: Finder) -> Finder:
        """Register `finder` as the function that looks for this rule's cause of slowness."""
        _rules[finder] = self
        return finder


_rules: dict[Finder, Rule] = {}


def all_rules() -> dict[Finder, Rule]:
    """Import every file in kinds/, and return the functions that look for causes of slowness.

    Each function maps to its `Rule`. They are sorted by the kind of cause.
    """
    for module in pkgutil.iter_modules(kinds.__path__):
        importlib.import_module(f"{kinds.__name__}.{module.name}")
    return dict(sorted(_rules.items(), key=lambda entry: entry[1].kind))


def largest(*causes: Found | None) -> Found | None:
    """Return the cause of slowness with the largest share of the time, ignoring None."""
    return max(filter(None, causes), key=lambda cause: cause.share, default=None)


def traced_cause(measured: Measurements, kind: str) -> Found | None:
    """Return one kind of slowness found in the GPU trace, scaled to the unprofiled step time."""
    traced = measured.breakdown.traced
    if not (traced and (cause := cause_of(traced, kind))):
        return None
    return cause._replace(share=measured.share(cause.share * traced.step_seconds), is_traced=True)
