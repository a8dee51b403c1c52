"""A notebook's run: its parameters, its device, and the results that it has so far."""

import os
import shutil
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from IPython.display import display

from slowbook import private
from slowbook.book import catalog, kernel, parameters, preflight
from slowbook.book.installs import Installs
from slowbook.errors import BadInput, described
from slowbook.explain import figures, finding, wording
from slowbook.explain.passes import Profile
from slowbook.explain.results import Result, Shown
from slowbook.measure.bench import Bench
from slowbook.measure.launcher import SHARED as _launcher
from slowbook.measure.progress import Progress, duration
from slowbook.measure.records import Experiment
from slowbook.publish import privacy
from slowbook.store import RUN_VARIABLE, Json, Run, blank_finding, write_atomically

LARGE_GPU = {"multiprocessors": 80, "memory_bytes": 20e9}
SHORTEST_PATIENCE_SECONDS = 60.0
OVER_BUDGET = 1.25

_active: list["Session"] = []


def start(
    notebook: str,
    namespace: dict[str, Any],
    *,
    rules: Json | None = None,
    budgets: Mapping[str, float] | None = None,
) -> "Session":
    """Check the parameters in `namespace`, find the device and open a new run.

    `rules` says what the notebook's own parameters may be, and `budgets` how many seconds it
    measures by default on a "cpu" and on "cuda". Write both as plain values: the command line
    reads them without running the notebook.
    """
    all_rules = parameters.COMMON_RULES | (rules or {})
    # papermill heads the cell that it injects with this comment, as the notebooks do their own.
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters")]
    parameters.check_names(notebook, all_rules, parameters.assignments("".join(cells[-1:])))
    if missing := [name for name in all_rules if name not in namespace]:
        raise BadInput(f"{notebook} needs {', '.join(missing)}. Set it in the parameters cell.")
    values = parameters.check(notebook, all_rules, {name: namespace[name] for name in all_rules})
    session = _open(notebook, all_rules, values, dict(budgets or {}))
    namespace.update(values)
    figures.set_theme()
    return session


def active(device: str | None = None) -> "Session":
    """Return the open run. Without `start`, one is opened that saves each result as it comes."""
    if not _active or (_active[0]._implicit and device not in (None, _active[0]._values["device"])):
        values = parameters.COMMON_DEFAULTS | {"device": device or "auto"}
        _open("comparison", {}, values, {}, implicit=True)
    session = _active[0]
    if device not in (None, session._values["device"], session.device):
        raise BadInput(f"This run is on {session.device}. Set device in the parameters cell.")
    return session


def _open(
    notebook: str, rules: Json, values: Json, budgets: Json, implicit: bool = False
) -> "Session":
    runs_dir, reports_dir = preflight.folders(values)
    found = preflight.check_machine(_launcher, rules, values)
    values = {name: value for name, value in values.items() if name not in parameters.FOLDERS}
    given = os.environ.pop(RUN_VARIABLE, None)
    run = Run(Path(given)) if given else Run.create(runs_dir, notebook, values)
    run.add_private_words()
    if _active and (earlier := _active[0]._run.workload_path("_").parent).is_dir():
        shutil.copytree(earlier, run.workload_path("_").parent, dirs_exist_ok=True)
    budget = preflight.budget_seconds(values, budgets, found["facts"]["device"]["type"])
    progress = Progress(budget, lambda: kernel.progress_line(run, watched=bool(given)))
    # Under `slowbook run` the command publishes, since it has the executed notebook too.
    publish_to = None if given or implicit else reports_dir.absolute()
    _active[:] = [Session(run, values, found, budget, progress, publish_to, implicit)]
    _active[0]._bench.has_device = bool(given)  # the command holds it for the whole run
    kernel.attach(run, _active[0]._cell_failed)
    return _active[0]


class Session(Installs, Shown):
    """What `start` returns. Its public attributes describe the machine and the budget."""

    def __init__(
        self,
        run: Run,
        values: Json,
        found: Json,
        budget: float,
        progress: Progress,
        reports_dir: Path | None,
        implicit: bool,
    ) -> None:
        self.device: str = found["device"]
        self.on_gpu = self.device != "cpu"
        self.cores = max(1, int(found["facts"]["usable_cores"]))
        self.budget = budget
        self._run, self._values, self._facts = run, values, found["facts"]
        self._reports_dir, self._implicit = reports_dir, implicit
        self._results: dict[str, Result] = {}
        self._notes: dict[str, str] = {}
        self._not_run: dict[str, str] = {}
        self._sizes: Json = {}
        self._reported: Json | None = None
        self._opening_figure: tuple[bytes, str] | None = None
        self._concluded = False
        self._progress = progress
        self._bench = Bench(
            run,
            _launcher,
            self.device,
            self._progress,
            seed=values["seed"],
            quick=values["quick"],
            patience_seconds=max(SHORTEST_PATIENCE_SECONDS, budget),
        )
        self._record_environment()

    def predict(
        self, threshold: float, *, claim: str, ratio: float | None, device: str, url: str
    ) -> Shown:
        """State what was reported, and the time ratio that would count as reproducing it."""
        self._reported = {
            "time_ratio": ratio,
            "device": device,
            "url": url,
            "claim": claim,
            "threshold": threshold,
        }
        self._run.amend_finding(reported=self._reported)
        return Shown(
            f"The original report: {claim}, on {device}. Reproduced if the whole interval lies "
            f"above {threshold:g}×; not reproduced if it all lies below."
        )

    def sizes(
        self, *, cpu: Json, gpu: Json, large_gpu: Json, quick: Json, report: Json | None = None
    ) -> SimpleNamespace:
        """Choose and print sizes. Each dict holds only what differs from the one before it.

        `quick` applies to a smoke run, and `report` when the parameter `size` is "report".
        A parameter with the name of a size overrides it, unless it is None.
        """
        card, report = self._facts["device"], report or {}
        large = all(card.get(name, 0) >= least for name, least in LARGE_GPU.items())
        layers = [(self.on_gpu, gpu), (large, large_gpu), (self._values["quick"], quick)]
        chosen = dict(cpu)
        for applies, changes in [*layers, (self._values.get("size") == "report", report)]:
            chosen |= changes if applies else {}
        self._sizes = chosen = chosen | {
            name: self._values[name] for name in chosen if self._values.get(name) is not None
        }
        display(Shown("Sizes: " + ", ".join(f"{n} = {size}" for n, size in chosen.items()) + "."))
        cuts = [f"{n} {chosen[n]}, not {size}" for n, size in report.items() if chosen[n] != size]
        if cuts:
            text = f"Reduced to fit the time: {'; '.join(cuts)}. For full size, set size=report."
            self.note("reduced_size", text)
        return SimpleNamespace(**chosen)

    def borrow(self, notebook: str) -> Path:
        """Write another notebook's workloads into this run, and return their folder."""
        folder = self._run.workload_path(notebook).with_suffix("")
        for name, source in catalog.workloads(catalog.select([notebook])[0]).items():
            write_atomically(folder / f"{name}.py", source)
        return folder

    def note(self, code: str, text: str) -> None:
        """Add a caveat to the finding, in place of any earlier one with this code."""
        self._notes[code] = text
        display(Shown(f"Caveat: {text}"))

    def not_run(self, what: str, why: str) -> None:
        self._not_run[what] = why
        display(Shown(f"Not run: {what}. {why}"))

    def conclude(
        self,
        *,
        advice: str = "",
        causes: Sequence[Json] = (),
        operators: Profile | None = None,
        predicted: Mapping[str, float | None] | None = None,
        details: Json | None = None,
        headline: str | None = None,
        outcome: str | None = None,
    ) -> Shown:
        """Save the finding, from the latest result of each experiment.

        `predicted` gives the expected time ratio of a fix, by the label of its arm.
        `details["listing"]`, texts by name, is shown with the headline. `outcome` is for a
        notebook that predicts nothing itself.
        """
        results = list(self._results.values())
        comparisons = [row for result in results for row in result._rows()]
        reported = self._reported
        saved = blank_finding(self._run.read("finding.json")["notebook"], self._values) | {
            "status": "finished",
            "error": None,
            "outcome": finding.outcome(comparisons, reported["threshold"]) if reported else outcome,
            "reported": reported,
            "device": self._device(),
            "comparisons": comparisons,
            "causes": sorted(causes, key=lambda cause: -cause["share"]),
            "fixes": finding.fixes(results, predicted or {}, self._values["precision"] / 100),
            "advice": advice,
            "operators": operators._gained() if operators else [],
            "not_run": [{"what": what, "why": why} for what, why in self._not_run.items()],
            "resources": finding.resources(self._results),
            "details": ({"sizes": self._sizes} if self._sizes else {}) | (details or {}),
            "caveats": self._caveats(),
        }
        fell_back = self._values["device"] == "auto" and not self.on_gpu
        why = self._not_run.get("the report's comparison", "").rstrip(".")
        saved["headline"] = finding.headline(saved, fell_back, why[:1].lower() + why[1:], headline)
        figure, saved["figure_alt"] = self._opening_figure or (
            figures.ratios(saved, self._scrub),
            None,
        )
        self._run.figure_path.unlink(missing_ok=True)
        if figure:
            write_atomically(self._run.figure_path, figure)
        self._run.write("finding.json", saved)
        self._run.release_reserve()
        self._run.export_comparisons()
        self._concluded = True
        lines = wording.summary(saved)
        if self._reports_dir:
            from slowbook.publish import site

            lines.append(f"Report: {os.path.relpath(site.publish(self._run, self._reports_dir))}")
        return Shown(*lines)

    def _scrub(self, text: str) -> str:
        """For figures, whose words cannot be changed when the run is published."""
        return privacy.scrubber(private.words(self._run.folder))(private.redactor()(text))

    def _caveats(self) -> list[Json]:
        notes = dict(self._notes)
        if self._values["quick"]:
            notes["quick"] = "A smoke run: one pair each, and no intervals. Run it without quick."
        experiments = {id(r._experiment): r._experiment for r in self._results.values()}.values()
        stale = [each.name for each in experiments if self._bench.edited_since(each)]
        if stale:
            notes["edited_workload"] = (
                f"A workload was edited after it was measured in: {', '.join(stale)}. "
                "Run those cells again."
            )
        spent = sum(experiment.seconds for experiment in experiments)
        if spent > OVER_BUDGET * self.budget and not (self._values["quick"] or self._implicit):
            notes["over_budget"] = (
                f"One trial of each arm does not fit in {duration(self.budget)}, so measuring "
                f"took {duration(spent)}. Raise the budget."
            )
        listed = [{"code": code, "text": text} for code, text in notes.items()]
        return listed + finding.gathered_caveats(self._results)

    def _cell_failed(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            status, text = "interrupted", "A cell was interrupted."
        else:
            status, text = "failed", described(error)
        if not self._concluded:  # a slip while exploring must not undo a saved finding
            self._run.mark_stopped(status, text)

    def _observe_device(self, experiment: Experiment) -> None:
        """A script chooses its own device, so what is reported is the one that was used."""
        used = experiment.trials[0].facts["device"]
        if used["name"] != self._facts["device"]["name"]:
            self._facts = self._facts | {"device": used}
            self._record_environment()

    def _record_environment(self) -> None:
        recorded = self._facts | {"slowbook": _own_version()}
        self.environment = wording.facts(recorded)
        self._run.write("environment.json", recorded)
        self._run.amend_finding(device=self._device())

    def _device(self) -> Json:
        return {name: self._facts["device"][name] for name in ("type", "name")}

    def _lines(self) -> list[str]:
        return [
            f"Measuring on {wording.device(self._device())}, with {self.cores} usable core(s) and "
            f"torch {self._facts['build'].get('torch', 'missing')}, for up to "
            f"{duration(self.budget)}. Run: {self._run.name}."
        ]


def _own_version() -> str:
    try:
        return metadata.version("slowbook")
    except metadata.PackageNotFoundError:
        return "unknown"
