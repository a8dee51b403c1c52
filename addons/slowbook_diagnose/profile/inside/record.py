"""The command that profiles a job: timed steps, and then each probe (an extra measurement)."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any

from slowbook.worker import patching
from slowbook.worker.process.job import Command, Job
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside.evidence import Evidence
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes import PROBES
from slowbook_diagnose.profile.inside.recording import Recording, own_failure
from slowbook_diagnose.profile.inside.replay import Replay
from slowbook_diagnose.profile.inside.step_profiler import FOLLOWING, StepProfiler
from slowbook_diagnose.scripts.inside import hooks, requirements

NO_TIME = "its steps are slow, and the time for profiling ran out. Raise the budget"
TOO_FEW_STEPS = "the job stops too soon. Give it more epochs or steps"


@dataclass(frozen=True)
class RecordProfile(Command):
    needs_torch = True

    seconds: float  # for which the steps are timed
    only_breakdown: bool = False
    pauses_after_timing: bool = False  # the same command without this then goes on with the probes
    budget: float = math.inf  # that the user gave
    probing_seconds: float = math.inf  # after which the probes that take steps are left out
    failed: dict[str, str] = field(
        default_factory=dict
    )  # the reason for each failure in an earlier launch, by the name of what was running
    # What earlier launches have saved.
    timed: Recording | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    begun: str = ""  # a probe that had a whole launch to itself

    def prepare(self, job: Job) -> None:
        """Check the job's library versions, and install the hooks that profiling needs."""
        requirements.enforce(job)
        job.prepared = Probing(LiveJob(job, self.seconds), self)

    def run(self, job: Job) -> Routine:
        """Profile the job, and return the recording."""
        return job.prepared.run(self)


class Probing:
    """Runs the timed steps and the probes, and resumes them in a new launch if the job ends."""

    def __init__(self, live: LiveJob, planned: RecordProfile) -> None:
        self._live, self._replay = live, Replay(live)
        self._left_out = dict(planned.failed)
        self._timed: Recording | None = None  # in this launch of the job
        self._profiler = StepProfiler(
            live, FOLLOWING not in planned.failed, lambda: self._tell("on_timed_step", live)
        )
        names = ["gpu_trace"] if planned.only_breakdown else list(PROBES)
        self._probes = {name: PROBES[name](self._replay) for name in names}
        live.job.events.after_torch_call.append(functools.partial(self._tell, "on_call"))
        live.job.events.before_model.append(functools.partial(self._tell, "on_model_input"))
        self._tell("watch", live)

    def run(self, asked: RecordProfile) -> Routine:
        """Time the steps, take the extra measurements (probes), and return the recording."""
        live, profiler = self._live, self._profiler
        recording = self._timed
        if recording is None and asked.timed:
            recording = yield from profiler.resume(asked.timed)
        elif recording is None:
            recording = self._timed = yield from profiler.record(asked.budget)
            live.job.save_progress(timed=recording)
        if asked.pauses_after_timing:
            return recording
        live.evidence.update(asked.evidence)
        live.origins = recording.origins
        if not asked.only_breakdown:
            yield from self._look(asked)
        elif live.on_gpu:  # whose time breakdown is read from a trace
            live.evidence["gpu_trace"] = yield from self._probes["gpu_trace"].look(live)
        return recording._replace(
            background=recording.background or live.recorder.background,
            evidence=Evidence(**{n: v for n, v in live.evidence.items() if v is not None}),
            left_out=self._left_out,
            missing_hooks=sorted(patching.missing & hooks.all_names()),
        )

    def _look(self, asked: RecordProfile) -> Routine:
        """Take each extra measurement (probe) that is still missing, as far as time allows."""
        live, left_out, has_the_start = self._live, self._left_out, self._timed is None
        left_out.update(asked.left_out)
        if asked.begun:
            left_out.setdefault(asked.begun, TOO_FEW_STEPS)
        deadline = live.recorder.clock() + asked.probing_seconds
        for name, probe in self._probes.items():
            if live.recorder.clock() + probe.least_steps * live.step_seconds > deadline:
                left_out.update({name: NO_TIME} if probe.least_steps and live.is_slow else {})
            # All ranks intervene together, or not at all.
            for theirs in (yield from live.recorder.team.gather(left_out)):
                left_out.update(theirs)
            if name in live.evidence or name in left_out:
                continue
            begun = name if has_the_start else ""
            live.job.save_progress(evidence=live.evidence, left_out=left_out, begun=begun)
            count = live.recorder.count
            with live.attempting(name):
                if probe.replays and "replay" not in asked.failed:
                    yield from self._replay.begin()
                live.evidence[name] = yield from probe.look(live)
            has_the_start &= live.recorder.count == count
            live.recorder.beat()

    def _tell(self, event: str, *details: Any) -> None:
        """Call the method named `event` on every probe (an object that takes a measurement).

        A probe that raises is left out, since its error must never reach the job's own code.
        """
        for name, probe in self._probes.items():
            try:
                if name not in self._left_out:
                    getattr(probe, event)(*details)
            except Exception as error:
                self._left_out[name] = own_failure(error)
