"""Time and profile the step by itself, with the loader idle."""

from slowbook.worker.commands import ProfileOperators
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe

PROFILED_STEPS = 2


class ReplayProbe(Probe):
    replays, least_steps = True, 7

    def look(self, live: LiveJob) -> Routine:
        """Time steps on preloaded batches, and then the same steps again."""
        return self.replay.time_twice()


class FewerThreads(Probe):
    replays, least_steps = True, 8

    def look(self, live: LiveJob) -> Routine:
        """Time the step on the job's own number of CPU threads, and on smaller numbers."""
        import torch

        threads, cores = torch.get_num_threads(), live.cores
        workers = getattr(live.loader, "num_workers", 0)
        counts = (1, cores // 2, cores - min(cores - 1, workers or 1), cores)
        fewer = sorted({count for count in counts if 1 <= count < threads})
        return (yield from self.replay.by_threads([threads, *fewer])) if fewer else None


class OperatorsProbe(Probe):
    replays, least_steps = True, 2

    def look(self, live: LiveJob) -> Routine:
        """Profile two steps, and return the operators of the quicker one.

        The slower step may include a validation.
        """
        if live.has_own_profiler or live.on_gpu:
            return None  # two profilers cannot run at once, and a GPU's trace has the operators
        replays = []
        for number in range(PROFILED_STEPS):
            if number and (live.steps_left < 2 or live.is_slow):
                break
            # A step ends within the optimizer's own annotation. One that opens under one profiler
            # and closes under the next corrupts memory, so a step goes between them.
            yield
            replays.append((yield from ProfileOperators(1).run(live.job)))
        best = min(
            replays, key=lambda result: sum(operator.host_seconds for operator in result.operators)
        )
        return best.operators
