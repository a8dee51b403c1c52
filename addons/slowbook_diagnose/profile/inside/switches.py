"""Temporary changes to a running job, to measure it or fix it. Each `on` is a context manager."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from slowbook.records.location import Location
from slowbook.worker import patching, stacks
from slowbook_diagnose.profile.inside.live_job import LiveJob


class Switch(Protocol):
    def on(self, live: LiveJob) -> contextlib.AbstractContextManager[object]:
        """Return a context manager within which the running job is changed."""


class NoAnomaly(NamedTuple):
    @contextlib.contextmanager
    def on(self, live: LiveJob) -> Iterator[None]:
        """Turn anomaly detection off, and keep the job from turning it on again."""
        import torch

        before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        torch.set_anomaly_enabled(False)
        # The job may turn it on in each step.
        try:
            with patching.replaced(torch, "set_anomaly_enabled", lambda *_, **__: None):
                yield
        finally:
            torch.set_anomaly_enabled(*before)


class NoAttentionWeights(NamedTuple):
    lines: list[Location]

    def on(self, live: LiveJob) -> Any:
        """Return a context manager that sets `need_weights=False` on `MultiheadAttention` calls.

        Only the calls from the source lines in `self.lines` are changed.
        """
        import torch

        forward = torch.nn.MultiheadAttention.forward

        def attending(layer: Any, *arguments: Any, **options: Any) -> Any:
            """Call the attention layer, with `need_weights=False` if a listed line calls it."""
            if len(arguments) < 5 and stacks.caller() in self.lines:
                options["need_weights"] = False
            return forward(layer, *arguments, **options)

        return patching.replaced(torch.nn.MultiheadAttention, "forward", attending)
