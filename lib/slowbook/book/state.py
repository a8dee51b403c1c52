"""The results and notes of an open run, shared by the measuring functions and `run`."""

import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from slowbook import private, redaction
from slowbook.book import identity, repeats
from slowbook.errors import describe_error
from slowbook.explain import finding, wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.results import Result
from slowbook.measure.bench import Bench
from slowbook.measure.progress import Progress, duration
from slowbook.measure.trials import Experiment
from slowbook.publish import privacy
from slowbook.records.findings import Caveat, DeviceName, Named, Reported
from slowbook.records.machine import Build, Facts
from slowbook.store import Run, write_atomically

OVER_BUDGET = 1.25
# The fields of a `Build` that depend on the installation, and that no workload can set.
INSTALLED = ("python", "torch", "numpy", "cuda", "cudnn", "onednn", "blas", "mkl", "simd")
_CONCLUSIONS = shutil.ignore_patterns(
    "run.json",
    "finding.json",
    "figure.png",
    "fix.patch",
    "fixed.ipynb",
    "explorer.json",
    "summary.md",
)


@dataclass
class State:
    run: Run
    values: Named  # the parameters
    facts: Facts
    progress: Progress
    bench: Bench
    reports_dir: Path | None  # None where something else publishes the run
    implicit: bool  # opened with no call to `start`
    results: dict[str, Result] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    # The answer to each question, and whether it goes under "Why" in the report.
    answers: dict[str, tuple[str, bool]] = field(default_factory=dict)
    builds: dict[str, Build] = field(default_factory=dict)  # by each variant's interpreter
    sizes: Named = field(default_factory=dict)
    fitted: set[str] = field(default_factory=set)  # the settings that were sized to this machine
    reported: Reported | None = None
    opening_figure: tuple[bytes, str] | None = None
    mechanism: Named | None = None  # the verdict on the cause that the original issue gives
    predictions: dict[str, Named] = field(default_factory=dict)  # by the prediction's text
    exploring: bool = False  # within `run.explore`
    concluded: bool = False
    # Set when the parameters cell is run again. It opens a new run if they have changed.
    follow_parameters: Callable[[], None] | None = None
    on_parameters: Callable[[], None] = lambda: None  # sets `follow_parameters`

    @property
    def device(self) -> DeviceName:
        """The type and name of the device that the run measures on."""
        return wording.device_name(self.facts.device)

    @property
    def experiments(self) -> list[Experiment]:
        """The distinct experiments behind the current results."""
        return list(
            {id(result.experiment): result.experiment for result in self.results.values()}.values()
        )

    def keep(self, result: Result) -> None:
        """Store an experiment's result, replacing any earlier result of the same name."""
        self._note_what_was_used(result.experiment)
        name = result.experiment.name
        # Results from `per` and `as_fix` used the trials that have now been replaced.
        for key, earlier in list(self.results.items()):
            if key != name and earlier.experiment.name == name:
                del self.results[key]
                if isinstance(earlier, Comparison) and _is_alike(earlier, result):
                    self.results[key] = earlier.of(result.experiment)
        self.results[name] = result
        if result.rows() and not self.concluded:  # so that a run that is stopped keeps them
            self.run.amend_finding(comparisons=[r for e in self.results.values() for r in e.rows()])

    def reopen(self) -> None:
        """If the run's report has been published, switch to a copy of the run for further work.

        The published report then stays as it is.
        """
        if not (self.concluded and self.reports_dir):
            return
        old = self.run
        new = Run.create(old.folder.parent, old.finding()["notebook"], self.values)
        shutil.copytree(old.folder, new.folder, ignore=_CONCLUSIONS, dirs_exist_ok=True)
        new.add_private_words(old.opening()["private"])
        new.amend_finding(reported=self.reported, device=self.device)
        for experiment in self.experiments:
            experiment.sources = {
                path.replace(str(old.folder), str(new.folder)): text
                for path, text in experiment.sources.items()
            }
        self.run = self.bench.run = new
        self.concluded = False

    def tell(self, lines: list[str]) -> None:
        """Have the `slowbook` command print `lines` at once, if it is running this notebook."""
        if self.bench.has_device:
            write_atomically(self.run.news_path, redaction.redactor()("\n".join(lines)))

    def scrub(self, text: str) -> str:
        """Remove secrets and private names from a figure's text, which cannot be changed later."""
        return privacy.scrubber(private.words(self.run.folder))(redaction.redactor()(text))

    def caveats(self) -> list[Caveat]:
        """Return all warnings about the reliability of the run's results, most important first."""
        notes = dict(self.notes)
        if self.values["quick"]:
            notes["quick"] = (
                "A quick run times one pair, which decides nothing. Run it without quick."
            )
        if stale := [
            experiment.name
            for experiment in self.experiments
            if self.bench.edited_since(experiment)
        ]:
            notes["edited_workload"] = (
                f"A workload was edited after it was measured in: {', '.join(stale)}. "
                "Run those cells again."
            )
        spent = sum(
            experiment.seconds - experiment.set_up_seconds for experiment in self.experiments
        )
        ceiling = self.progress.ceiling
        if spent > OVER_BUDGET * ceiling and not (self.values["quick"] or self.implicit):
            notes["over_budget"] = (
                f"One trial of each variant does not fit in {duration(ceiling)}, so measuring "
                f"took {duration(spent)}. Raise the budget."
            )
        listed = [Caveat(code=code, text=text) for code, text in notes.items()]
        listed += repeats.disagreements(self.experiments)
        # When there is a main comparison, the caveats of other plain comparisons come last.
        aside = {
            name: result
            for name, result in self.results.items()
            if self.reported and finding.with_role(result.rows(), "user")
        }
        main = {name: result for name, result in self.results.items() if name not in aside}
        first, rest = (finding.gathered_caveats(e, len(self.results) > 1) for e in (main, aside))
        return finding.most_important_first(listed + first) + finding.most_important_first(rest)

    def cell_failed(self, error: BaseException) -> None:
        """Mark the run as failed or interrupted after a cell's error, unless it has concluded."""
        if isinstance(error, KeyboardInterrupt):
            status, text = "interrupted", "A cell was interrupted."
        else:
            status, text = "failed", describe_error(error)
        if not self.concluded:  # an error in a later cell must not undo a saved finding
            self.run.mark_stopped(status, text)

    def environment(self) -> Named:
        """Return the run's hardware and software versions, as stored in environment.json."""
        return environment_of(self.facts, self.builds.values())

    def record_environment(self) -> None:
        """Save the machine's description and the device in the run's folder."""
        self.run.write("environment.json", self.environment())
        self.run.amend_finding(device=self.device)

    def _note_what_was_used(self, experiment: Experiment) -> None:
        """Record the device and the builds of torch that an experiment really used."""
        trials = experiment.trials
        used = next((trial for trial in trials if trial.on_gpu), trials[0]).facts.device
        if used.name != self.facts.device.name:
            self.facts = self.facts._replace(device=used)
        for arm in experiment.arms:
            build = next(trial.facts.build for trial in trials if trial.arm == arm.label)
            self.builds.setdefault(arm.python, build)
        self.record_environment()


def environment_of(facts: Facts, arms_builds: Iterable[Build] = ()) -> Named:
    """Return the contents of environment.json: the hardware and each variant's library versions."""
    builds = [{name: getattr(build, name) for name in INSTALLED} for build in arms_builds]
    return facts._asdict() | {
        "device": facts.device._asdict(),
        "build": facts.build._asdict() | (builds[0] if builds else {}),
        "builds": builds,
        "slowbook": _own_version(),
        "own_torch": facts.build.torch,  # the notebook's torch; variants may use others
        "machine_id": identity.machine_id(),
    }


def _is_alike(first: Result, second: Result) -> bool:
    """Say whether two results come from the same kind of experiment on the same variants."""
    labels = [[arm.label for arm in experiment.experiment.arms] for experiment in (first, second)]
    return first.experiment.kind == second.experiment.kind and labels[0] == labels[1]


def _own_version() -> str:
    """Return slowbook's installed version."""
    try:
        return metadata.version("slowbook")
    except metadata.PackageNotFoundError:
        return "unknown"
