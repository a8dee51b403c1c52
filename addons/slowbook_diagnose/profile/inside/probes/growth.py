"""Measure what the job holds before and after the timed steps, to find what grows."""

import collections
import math
import sys
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import patching, stacks
from slowbook_diagnose.profile.inside import statements
from slowbook_diagnose.profile.inside.evidence import GrowingValue, GrowthEvidence
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes import census
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.scripts.inside import hooks


class Growth(Probe):
    def watch(self, live: LiveJob) -> None:
        """Start counting the PyTorch hooks that the job registers."""
        self._handles: dict[Location | None, list[Any]] = collections.defaultdict(list)
        self._memory: list[tuple[int, int]] = []
        self._first: Any = None
        self._read_at = -math.inf
        patching.wrap(hooks.HOOK_REGISTERED, self._registering)

    def on_timed_step(self, live: LiveJob) -> None:
        """Measure the size of the job's variables after the first step, and memory now and then."""
        recorder = live.recorder
        if self._first is None:
            held = census.take(getattr(live.job.runner, "step", None))
            self._first = recorder.count, held, self._live_hooks()
        if recorder.clock() - self._read_at > live.seconds / 100:
            self._read_at = recorder.clock()
            on_gpu = sys.modules["torch"].cuda.memory_allocated() if live.on_gpu else 0
            self._memory.append((recorder.count, census.private_bytes() + on_gpu))

    def read(self, live: LiveJob) -> GrowthEvidence:
        """Return the job's variables and PyTorch hooks that grew since the first timed step."""
        number, before, handles = self._first
        steps, growing_values, does_more = live.recorder.count - number, [], False
        for line, count in self._live_hooks().items():
            if (added := count - handles.get(line, 0)) >= steps / 2:
                growing_values.append(
                    GrowingValue("the list of hooks", line, added / steps, "hooks", False)
                )
        for key, held in census.take(getattr(live.job.runner, "step", None)).items():
            added = held.size - before[key].size if key in before else 0
            was_emptied = added > 0 and before[key].size and held.first is not before[key].first
            if was_emptied and live.recorder.loader is None:
                does_more |= added > before[key].size / 2
            elif added >= max(steps / 10, 3):
                names = [name for name in reversed(key[1:]) if name.isidentifier()]
                lines = (statements.accumulating(held.path, name) for name in names)
                if where := next(filter(None, lines), None):
                    growing_values.append(
                        GrowingValue(held.name, where, added / steps, held.unit, held.has_tensors)
                    )
        return GrowthEvidence(growing_values, does_more, self._memory)

    def _registering(self, register: Any, *arguments: Any, **options: Any) -> Any:
        """Register a PyTorch hook, and keep its handle under the line that registered it."""
        handle = register(*arguments, **options)
        self._handles[stacks.caller()].append(handle)
        return handle

    def _live_hooks(self) -> dict[Location | None, int]:
        """Count the job's PyTorch hooks that are still registered, by the line that added them."""
        return {
            line: sum(handle.id in (handle.hooks_dict_ref() or ()) for handle in handles)
            for line, handles in self._handles.items()
        }
