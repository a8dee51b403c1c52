"""Compute hashes that show whether two runs had the same machine, and the same workload."""

import hashlib
import json
import secrets
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from slowbook.environments import cache
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Result
from slowbook.store import write_atomically


def machine_id() -> str:
    """Return a short id for this host, from which its name cannot be worked out.

    The host's name is hashed with a random key that stays in the cache. The key alone would not
    do, since a cluster's nodes share one cache. With a read-only cache, each run gets a new id.
    """
    path, key = cache.folder().with_name("machine-key"), secrets.token_hex()
    with suppress(OSError):
        if not path.exists():
            write_atomically(path, key)
        key = path.read_text(errors="replace")
    return _digest([key, socket.gethostname()])[:6]


def main_workload_digest(results: Iterable[Result], fitted: Collection[str]) -> str | None:
    """Return a hash of the code, settings and step counts of a notebook's main comparison.

    With no main comparison, the related case stands in. Settings that are `fitted` to each
    machine are left out. A comparison of two interpreters has no digest, since its result does
    not belong to one installation.
    """
    by_role = {
        result.rows()[0]["role"]: result for result in results if isinstance(result, Comparison)
    }
    main = by_role.get("reported") or by_role.get("analogue")
    if not main or len({arm.python for arm in main.experiment.arms}) > 1:
        return None
    code = {Path(path).name: text.strip() for path, text in main.experiment.sources.items()}
    variants = [
        [arm.env, arm.outside, {n: v for n, v in arm.settings.items() if n not in fitted}]
        for arm in main.experiment.arms
    ]
    return _digest([code, variants, main.amounts])[:12]


def _digest(value: object) -> str:
    """Return the SHA-256 of a value's JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
