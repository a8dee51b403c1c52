"""Turn a choice of fixes into a patch, and into the variant that runs it."""

import math
from collections.abc import Sequence
from functools import cached_property

from slowbook.measure.arm import Arm, Change
from slowbook.measure.planning import Plan
from slowbook_diagnose.fixes.inside.changed import IncludePauses, Patched, SwitchedOn
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.proposal import Proposal
from slowbook_diagnose.profile.context import Context
from slowbook_diagnose.profile.measurements import Measurements
from slowbook_diagnose.scripts.inside.target import JobTarget

LONGEST_CYCLE_SECONDS = 2.0


class Fixer:
    """Builds patches and patched variants for one job."""

    def __init__(self, context: Context, job: Arm, measured: Measurements) -> None:
        self.context, self.job, self.measured = context, job, measured
        self.target = JobTarget.of(context.bench.locate(job))
        self._obstacles: dict[str, str] = {}

    @cached_property
    def cycle_steps(self) -> int:
        """The number of steps after which epochs, validation and checkpoints all repeat.

        It is 0 if that cycle takes too long to time. In a job with rollouts, a cycle is the steps
        of one rollout, however long they take.
        """
        if rollout_steps := self.measured.breakdown.rollout_steps:
            return rollout_steps  # however long: without a rollout, the steps are another job
        periods = [round(period) for period in self.measured.breakdown.periods.values()]
        epoch = self.measured.recording.epoch_steps or 1
        # A period is estimated from samples, and is mostly just the epoch.
        periods = [epoch if abs(period / epoch - 1) < 0.25 else period for period in periods]
        for steps in (math.lcm(epoch, *periods), math.lcm(*periods) if periods else epoch):
            if steps * self.measured.whole < LONGEST_CYCLE_SECONDS:
                return steps
        return 0

    @property
    def counts_everything(self) -> bool:
        """Whether validation and checkpoints come often enough to be timed with the steps."""
        breakdown = self.measured.breakdown
        return bool(breakdown.periods and self.cycle_steps and not breakdown.rollout_steps)

    @cached_property
    def original(self) -> Arm:
        """The job with no fix, timed in the same way as the patched variants."""
        arm = self.job.but(self.job.label)
        arm.changes += (Change(IncludePauses()),) if self.counts_everything else ()
        return arm

    def obstacle(self, fix: Proposal) -> str:
        """Return why a fix cannot be written into the source, or an empty string if it can."""
        if fix.change not in self._obstacles:
            try:
                patch = self._empty_patch()
                if fix.write is None:
                    raise Unwritable("slowbook cannot write this change")
                fix.write(patch)
                patch.for_trials()
                self._obstacles[fix.change] = ""
            except Unwritable as error:
                self._obstacles[fix.change] = str(error)
        return self._obstacles[fix.change]

    def with_its_risk(self, fix: Proposal) -> Proposal:
        """Return the fix, marked as only a suggestion if a running notebook cannot be given it."""
        if not (self.target.copy and self.obstacle(fix)) or fix.risk or fix.changes_results:
            return fix
        return fix._replace(risk=f"It is not in the code for this kernel: {self.obstacle(fix)}.")

    def can_apply(self, fix: Proposal) -> bool:
        """Say whether a fix can be applied, either to the running job or as a source edit."""
        return fix.switch is not None or not self.obstacle(fix)

    def patch(self, fixes: Sequence[Proposal]) -> Patch:
        """Return the patch with every one of these fixes that can be written."""
        patch = self._empty_patch()
        for place, fix in enumerate(fixes):
            if fix.write and not (self.obstacle(fix) or _is_overruled(fix, fixes[place + 1 :])):
                fix.write(patch)
        return patch

    def arm(self, fixes: Sequence[Proposal]) -> Arm:
        """Return the variant of the job that has these fixes applied.

        A fix that cannot be written into the source is applied at run time instead.
        """
        if not fixes:
            return self.original
        unwritten = [fix for fix in fixes if self.obstacle(fix)]
        patch = self.patch([fix for fix in fixes if fix not in unwritten])
        overrides = {name: v for fix in unwritten for name, v in (fix.overrides or {}).items()}
        arm = self.original.but("; ".join(fix.change for fix in fixes), outside=overrides)
        sources = {path: text.decode("latin-1") for path, text in patch.for_trials().items()}
        switches = (fix.switch for fix in unwritten if not fix.overrides)
        held = [SwitchedOn(switch) for switch in switches if switch is not None]
        arm.changes += tuple(map(Change, [Patched(sources, patch.flags), *held]))
        return arm

    def amounts(self, fixes: Sequence[Proposal], start_seconds: float = 0.0) -> tuple[int, int]:
        """Return how many timed steps and warm-up steps a trial of these fixes should run.

        The timed steps cover whole epochs where an epoch's start matters.
        """
        measured, cycle = self.measured, self.cycle_steps
        # A process that is slow to start is worth timing for longer.
        seconds = 0.2 if self.context.bench.quick else min(max(1.0, start_seconds), 3.0)
        steps = max(3, math.ceil(seconds / measured.whole))
        if any(fix.needs_whole_epochs for fix in fixes):
            cycle = cycle or measured.recording.epoch_steps or 0
        if cycle:
            steps = max(1, round(steps / cycle)) * cycle
        # Enough to use up what a loader prefetches during the slow first step.
        warmup = max(2, min(16, int(0.4 / measured.whole)))
        plan = Plan(warmup, (steps,), 1).within(self.job.span.most_steps)
        return plan.steps[0], plan.warmup

    def _empty_patch(self) -> Patch:
        """Return a patch for this job with no edits."""
        return Patch(self.target, self.measured.recording.origins, self.context.bench.run.folder)


def _is_overruled(fix: Proposal, later: Sequence[Proposal]) -> bool:
    """Say whether a later fix sets all of the same settings as this one."""
    return any(
        fix.overrides and fix.overrides.keys() <= (other.overrides or {}).keys() for other in later
    )
