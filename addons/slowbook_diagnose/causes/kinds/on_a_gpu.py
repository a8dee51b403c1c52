"""The causes that only a GPU has. They are read from its trace, as those of a file are."""

import functools

from slowbook_diagnose.causes.cause import Rule, traced_cause

for rule in (
    Rule("sync"),
    Rule("transfer", see_also=("missing_prefetch",)),
    Rule("attention"),
    Rule("precision"),
    Rule("cpu_compute", see_also=("missing_prefetch",)),
    Rule("peer_copies"),
    Rule("stall"),
):
    rule(functools.partial(traced_cause, kind=rule.kind))
