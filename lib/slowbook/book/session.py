"""A notebook's run: its parameters, its device, and the results that it has so far."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from IPython.display import display

from slowbook import addons, parts, redaction
from slowbook.book import catalog, edits, identity, kernel, parameters, preflight
from slowbook.book.installs import InstallMethods
from slowbook.book.state import State
from slowbook.errors import BadInput, OutOfTime
from slowbook.explain import figures, finding, wording
from slowbook.explain.comparison import Comparison
from slowbook.explain.passes import Profile
from slowbook.explain.results import Conclusion, ReportLink, TextResult
from slowbook.measure.arm import Arm
from slowbook.measure.bench import Bench
from slowbook.measure.interpreters import SHARED
from slowbook.measure.progress import Progress, time_allowed
from slowbook.records.findings import CauseRow, Finding, Named
from slowbook.store import RUN_VARIABLE, Run, blank_finding, write_atomically

MAIN_COMPARISON = "the main comparison"
LARGE_GPU = {"multiprocessors": 80, "memory_bytes": 20e9}
SMALLEST_GPU = {"multiprocessors": 8, "memory_bytes": 4e9}  # a smaller GPU gets the CPU's sizes
SHORTEST_PATIENCE_SECONDS = 60.0
KEEPS_MEMORY = (
    "In every variant, unless its name says otherwise, glibc is set to keep freed memory. "
    "Otherwise page faults would take a large and uneven share of the time."
)

_active: list[tuple[State, "Session"]] = []


def start(
    notebook: str,
    namespace: dict[str, Any],
    *,
    rules: Named | None = None,
    budgets: Mapping[str, float] | None = None,
) -> "Session":
    """Validate a notebook's parameters, choose the device, and open a new run to store results.

    `namespace` holds the notebook's variables. `rules` says what values the notebook's own
    parameters may have, and `budgets` how many seconds it usually measures on "cpu" and on "cuda".
    Write both as literals: the command line reads them without running the notebook.
    """
    return _start(notebook, namespace, parameters.COMMON_RULES | (rules or {}), dict(budgets or {}))


def _start(
    notebook: str,
    namespace: dict[str, Any],
    rules: Named,
    budgets: Named,
    session: "Session | None" = None,
) -> "Session":
    """Open a run with the notebook's current parameters, reusing `session` if it is given."""
    values = _parameters(notebook, namespace, rules)

    def follow_parameters() -> None:
        """Open a new run if the notebook's parameters have changed."""
        if _parameters(notebook, namespace, rules) != values:
            old = _active[0][0]
            _start(notebook, namespace, rules, budgets, opened)
            new = _active[0][0]
            new.reported, new.bench.keeps_memory = old.reported, old.bench.keeps_memory

    opened = _open(notebook, rules, values, budgets, follow_parameters, session)
    namespace.update(values)
    figures.set_theme()
    return opened


def _parameters(notebook: str, namespace: dict[str, Any], rules: Named) -> Named:
    """Read the parameters from a notebook's variables, and check them."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith(kernel.PARAMETERS)]
    parameters.check_names(notebook, rules, parameters.assignments("".join(cells[-1:])))
    if missing := [name for name in rules if name not in namespace]:
        raise BadInput(f"{notebook} needs {', '.join(missing)}. Set it in the parameters cell.")
    values = parameters.check(notebook, rules, {name: namespace[name] for name in rules})
    parameters.check_together(notebook, values)
    return values


def active(device: str | None = None) -> tuple[State, "Session"]:
    """Return the state and the session of the notebook's current run.

    If `start` was not called, open a run that saves itself after each result.
    """
    state = _active[0][0] if _active else None
    if not state or (state.implicit and device not in (None, state.values["device"])):
        values = parameters.COMMON_DEFAULTS | {"device": device or "auto"}
        _open("comparison", {}, values, {})
    elif state.follow_parameters:
        state.follow_parameters()
        state.follow_parameters = None
    state, session = _active[0]
    if device not in (None, state.values["device"], session.device):
        raise BadInput(f"This run is on {session.device}. Set device in the parameters cell.")
    return state, session


def _open(
    notebook: str,
    rules: Named,
    values: Named,
    budgets: Named,
    follow_parameters: Callable[[], None] | None = None,
    session: "Session | None" = None,
) -> "Session":
    """Set up a run's folder, device and time budget, and make it the notebook's current run.

    Return the run's session, which is `session` if the notebook already has one.
    """
    implicit = follow_parameters is None
    runs_dir, reports_dir = preflight.folders(values)
    device, facts = preflight.check_machine(SHARED, rules, values)
    values = {name: value for name, value in values.items() if name not in parameters.FOLDERS}
    redaction.learn(values)
    given = os.environ.pop(RUN_VARIABLE, None)
    run = Run(Path(given)) if given else Run.create(runs_dir, notebook, values)
    run.add_private_words()
    for note_opening in addons.every("run_opened"):
        note_opening(run, rules, values)
    if _active and (earlier := _active[0][0].run.workload_path("_").parent).is_dir():
        shutil.copytree(earlier, run.workload_path("_").parent, dirs_exist_ok=True)
    budget = preflight.budget_seconds(values, budgets, facts.device.type)
    ceiling = preflight.ceiling_seconds(values, budget)
    progress = Progress(budget, ceiling, lambda: kernel.progress_line(run, watched=bool(given)))
    bench = Bench(
        run,
        SHARED,
        device,
        progress,
        seed=values["seed"],
        quick=values["quick"],
        patience_seconds=max(SHORTEST_PATIENCE_SECONDS, budget),
        allow_network=bool(values.get("allow_network")),
    )
    bench.has_device = bool(given)  # the command holds the device's lock for the whole run
    # Under `slowbook run` the command publishes, since it has the executed notebook too.
    publish_to = None if given or implicit else reports_dir.absolute()
    state = State(run, values, facts, progress, bench, publish_to, implicit)
    state.record_environment()
    bench.before_measuring = state.reopen
    session = session or Session()
    session.attach(state)
    _active[:] = [(state, session)]
    state.on_parameters = lambda: setattr(state, "follow_parameters", follow_parameters)
    _attach(state)
    return session


@contextmanager
def separate_run(notebook: str, rules: Named, given: Named, budgets: Named) -> Iterator[State]:
    """Open a separate run for the length of a block, and then return to the notebook's own."""
    rules, earlier = parameters.COMMON_RULES | rules, list(_active)
    values = parameters.check(notebook, rules, parameters.COMMON_DEFAULTS | given)
    _active.clear()
    try:
        _open(notebook, rules, values, budgets, follow_parameters=lambda: None)
        yield _active[0][0]
    except BaseException as error:
        for state, _ in _active:
            state.cell_failed(error)
        raise
    finally:
        _active[:] = earlier
        _attach(earlier[0][0] if earlier else None)


def load_extension(shell: Any) -> None:
    """Register slowbook's IPython magics.

    No run is opened until something is measured, or a `%%workload` cell is run.
    """
    for register in addons.every("magics"):
        register(shell)
    SHARED.start_own()
    if not _active:
        _attach(None)


def _attach(state: State | None) -> None:
    """Send the Jupyter kernel's cell events to the given run, or ignore them if `state` is None."""
    if state is None:
        kernel.attach(_write_workload, lambda: None, lambda error: None, ())
        return
    remarks = state.notes, state.not_run, state.answers, state.predictions, state.progress.spent
    kernel.attach(_write_workload, state.on_parameters, state.cell_failed, remarks)


def _write_workload(name: str, source: str) -> None:
    """Save a `%%workload` cell in the open run, unless its text is unchanged."""
    state, _ = active()
    path = state.run.workload_path(name)
    if not (
        name.isidentifier() and path.is_file() and path.read_text() == kernel.as_file(name, source)
    ):
        state.reopen()
        kernel.write_workload(state.run, name, source)


class Session(InstallMethods):
    """A notebook's handle on its run, as `start` returns it.

    Its public attributes describe the machine and the time budget.
    """

    def attach(self, state: State) -> None:
        """Point this session at a newly opened run."""
        self._state, self.device = state, state.bench.device
        self.on_gpu = self.device != "cpu"
        self.cores = max(1, int(state.facts.usable_cores))
        self.budget, self.ceiling = state.progress.budget, state.progress.ceiling

    def predict(
        self,
        threshold: float,
        *,
        claim: str,
        ratio: float | None = None,
        device: str | None = None,
        url: str | None = None,
        on_gpu: bool = False,
    ) -> TextResult:
        """Record a claim about a slowdown, and the time ratio, `threshold`, that would confirm it.

        If someone else reported the slowdown, give their `ratio`, `device` and `url`, and say
        whether that was `on_gpu`. With no ratio, device or URL, the report calls the claim your
        prediction.
        """
        reported = self._state.reported = {
            "time_ratio": ratio,
            "device": device,
            "url": url,
            "claim": claim,
            "threshold": threshold,
            "on_gpu": on_gpu,
        }
        if not self._state.concluded:
            self._state.run.amend_finding(reported=reported)
        self._state.progress.more_follows = True
        whose = "The original issue" if wording.is_from_an_issue(reported) else "The prediction"
        word = wording.outcome("reproduced", reported)
        return TextResult(
            f"{whose}: {claim}{f', on {device}' if device else ''}. It is {word} if our whole "
            f"interval lies above {threshold:g}× the time, and not {word} if it all lies below."
        )

    def sizes(
        self,
        *,
        cpu: Named,
        gpu: Named,
        large_gpu: Named,
        quick: Named,
        report: Named | None = None,
        fitted: Named | None = None,
    ) -> SimpleNamespace:
        """Choose the workload's sizes for this machine, and print them.

        Each dict holds only what differs from the one before it.

        `quick` applies to a smoke run, and `report` when the parameter `size` is "report".
        A parameter with the name of a size overrides it, unless it is None. `fitted` holds sizes
        that follow the machine, such as a count of threads, so they may differ between two runs
        that count as the same workload.
        """
        fitted = fitted or {}
        self._state.fitted |= {name for name in fitted if self._state.values.get(name) is None}
        card, report = self._state.facts.device, report or {}
        usual, large = (
            all((getattr(card, name) or 0) >= least for name, least in kind.items())
            for kind in (SMALLEST_GPU, LARGE_GPU)
        )
        layers = [(usual, gpu), (large, large_gpu), (self._state.values["quick"], quick)]
        chosen = cpu | fitted
        for applies, changes in [*layers, (self._state.values.get("size") == "report", report)]:
            chosen |= changes if applies else {}
        self._state.sizes = chosen = chosen | {
            name: self._state.values[name]
            for name in chosen
            if self._state.values.get(name) is not None
        }
        display(
            TextResult("Sizes: " + ", ".join(f"{n} = {size}" for n, size in chosen.items()) + ".")
        )
        cuts = [
            f"{n} is {chosen[n]}, not {size}" for n, size in report.items() if chosen[n] != size
        ]
        if cuts:
            text = f"Smaller than in the original issue: {'; '.join(cuts)}."
            self.note("reduced_size", f"{text} For full size, set size=report.")
        return SimpleNamespace(**chosen)

    def borrow(self, notebook: str) -> Path:
        """Copy another notebook's `%%workload` cells into this run, and return their folder."""
        folder = self._state.run.workload_path(notebook).with_suffix("")
        cells = catalog.workloads(catalog.select([notebook])[0])
        for name, source in (parts.sources() | cells).items():
            write_atomically(folder / f"{name}.py", source)
        return folder

    def source(self, workload: str) -> str:
        """Return a `%%workload` cell's code, so that advice can quote exactly what was timed."""
        return self._state.run.workload_path(workload).read_text().partition("\n")[2]

    def note(self, code: str, text: str) -> None:
        """Add a caveat to the run's report, under the identifier `code`, and display it.

        The caveat is removed if its cell is run again and does not add it.
        """
        self._state.notes[code] = text
        display(TextResult(f"Caveat: {text}"))

    def not_run(self, what: str, why: str) -> None:
        """Record that an experiment could not run, and why."""
        self._state.not_run[what] = why
        display(TextResult(f"Not run: {what}. {why}"))

    def time_for(self, question: str, *arms: Arm, points: int = 1, share: float = 0.1) -> float:
        """Return the seconds that a sweep may take: `share` of the time budget, or what is left.

        If one trial of each variant at each of `points` settings would not fit, record `question`
        as not run and return 0.
        """
        left, needed = (
            self._state.progress.seconds_left(),
            points * self._state.bench.least_seconds(arms),
        )
        if needed >= left and not self._state.values["quick"]:
            self.not_run(f"“{question}”", "The budget left no time for it.")
            return 0.0
        return max(min(share * self.budget, left), 0.1)

    @contextmanager
    def explore(self, question: str) -> Iterator[None]:
        """Run a `with` block until an experiment does not fit in the budget.

        The rest of the block is then skipped, and `question` is recorded as not run.
        """
        self._state.exploring = True
        try:
            yield
        except OutOfTime:
            self.not_run(f"“{question}”", "The budget left no time for it.")
        finally:
            self._state.exploring = False

    def keep_freed_memory(self) -> None:
        """Have glibc keep freed memory in every variant, so that page faults do not skew timings.

        A variant with `outside={"keep_freed_memory": False}` gets glibc's usual behaviour.
        """
        self._state.bench.keeps_memory = True
        display(TextResult(KEEPS_MEMORY))

    def expect(self, prediction: str, holds: bool | None, seen: str) -> None:
        """Record and display whether a prediction held, with `seen` as the evidence.

        `holds=None` means that the prediction was not decided.
        """
        holds = None if holds is None or self._state.values["quick"] else bool(holds)
        verdict = {True: "held", False: "failed", None: "was not decided"}[holds]
        self._state.predictions[prediction] = {
            "prediction": prediction,
            "holds": holds,
            "seen": seen,
        }
        self.answer(prediction, f"We predicted that {prediction}. That {verdict}. {seen}")

    def mechanism(self, claim: str, holds: bool | None, seen: str, related: bool = False) -> None:
        """Record whether the cause given in the original GitHub issue was confirmed in this run.

        With `related`, the cause was tested on a related case, and not on the issue's own.
        """
        holds = None if holds is None else bool(holds)
        outcome = {True: "reproduced", False: "not reproduced", None: "inconclusive"}[holds]
        self._state.mechanism = {"claim": claim, "outcome": outcome, "seen": seen}
        self._state.mechanism["related"] = related
        display(Conclusion(wording.mechanism(self._state.mechanism)))

    def answer(self, question: str, text: str, why: bool = False) -> None:
        """Record and display `text` as an experiment's answer to `question`.

        With `why`, the answer also appears at the top of the report.
        """
        self._state.answers[question] = text, why
        display(Conclusion(text))

    def decide(self, question: str, result: Comparison, *, above: str, below: str) -> bool | None:
        """Answer a question with the text `above` or `below`, by a comparison's ratio and limit.

        The answer appears under "Why" in the report. Return True if the time ratio lies above the
        limit, False if below, and None if the comparison did not decide.
        """
        if result.gate is None:
            raise BadInput('Give that comparison role="why" or a limit, to be decided against.')
        meaning = {"tripped": above, "passed": below}.get(result.gate, f"Not settled: {question}")
        slowest = max(result.rows(), key=lambda row: row["time_ratio"])
        self._state.answers[question] = f"{meaning} {wording.sentence(slowest)}", True
        display(result, Conclusion(meaning))
        return result.is_above

    def conclude(
        self,
        *,
        advice: finding.Advice | Mapping[str, finding.Advice] = "",
        causes: Sequence[CauseRow] = (),
        operators: Profile | None = None,
        details: Named | None = None,
        headline: str | None = None,
        outcome: str | None = None,
        markdown: str = "",
        section: finding.Section = finding.NO_SECTION,
    ) -> TextResult:
        """Finish the run: save finding.json from each experiment's latest result, and summarize it.

        `advice` is words, or a pair of words and code to paste. It may be given for each fix, by
        the label of its variant; the best fix's is then used.
        `details["listing"]`, texts by name, is shown with the headline. `outcome` is for a
        notebook that predicts nothing itself. With `details["gate"]`, a summary in Markdown is
        saved too, which `markdown` adds to. A `section` comes from an add-on's result.

        A report that has been published stays as it is. Concluding again makes a new one.
        """
        if self._state.concluded or not self._state.results:
            active()  # the parameters may have changed since anything was measured
        self._state.reopen()
        if section.figure:
            png = figures.to_png(section.figure, self._state.scrub)
            self._state.opening_figure = png, section.figure_alt
        state, results = self._state, list(self._state.results.values())
        comparisons = [row for result in results for row in result.rows()]
        fixes = finding.fixes(results, state.values["precision"] / 100)
        notebook = state.run.finding()["notebook"]
        edited, digest = edits.describe_edits(notebook, state.run, state.experiments)
        if state.reported:
            outcome = finding.outcome(comparisons, state.reported["threshold"])
        reasons = [text for text, is_why in state.answers.values() if is_why]
        if state.reported and outcome == "not reproduced":
            reasons.insert(0, finding.ruled_out(comparisons))
        words, code = (
            finding.advice(advice, fixes)
            if isinstance(advice, Mapping)
            else finding.words_and_code(advice)
        )
        own_details = {
            "sizes": state.sizes,
            "mechanism": state.mechanism,
            "main_workload_digest": identity.main_workload_digest(results, state.fitted),
            "predictions": list(state.predictions.values()),
            "allocator": KEEPS_MEMORY if state.bench.keeps_memory else None,
        }
        saved: Finding = {
            **blank_finding(notebook, state.values),
            "status": "finished",
            "error": None,
            "outcome": outcome,
            "reported": state.reported,
            "device": state.device,
            "comparisons": comparisons,
            "causes": sorted(causes, key=lambda cause: -cause["share"]),
            "gpu": None,
            "time": [],
            "lines": [],
            "fixes": fixes,
            "why": "\n".join(reasons),
            "advice": words,
            "advice_code": code,
            "answers": [{"question": q, "answer": text} for q, (text, _) in state.answers.items()],
            "edits": edited,
            "workloads_digest": digest,
            "operators": operators.gained() if operators else [],
            "not_run": [{"what": what, "why": why} for what, why in state.not_run.items()],
            "resources": finding.resources(state.experiments),
            "details": {name: value for name, value in own_details.items() if value}
            | (details or {}),
            "guard": None,
            "caveats": state.caveats(),
        }
        saved.update(cast(Finding, section.fields))
        fell_back = state.values["device"] == "auto" and not self.on_gpu
        fell_back &= saved["device"] == state.device  # a trace is from another machine
        why = next(iter(reversed(state.not_run.values())), "") if outcome == "not run" else ""
        why = state.not_run.get(MAIN_COMPARISON, why).rstrip(".")
        saved["headline"] = finding.headline(saved, fell_back, why[:1].lower() + why[1:], headline)
        for add_section in addons.every("findings"):
            add_section(saved, state, markdown)
        figure, saved["figure_alt"] = state.opening_figure or (
            figures.ratios(saved, state.scrub),
            None,
        )
        state.run.figure_path.unlink(missing_ok=True)
        if figure:
            write_atomically(state.run.figure_path, figure)
        for name, content in section.files.items():
            state.run.write(name, content)
        state.run.write("finding.json", saved)
        state.run.release_reserve()
        state.run.export_comparisons()
        state.concluded = True
        lines = wording.headline_first(saved)
        if state.reports_dir:
            from slowbook.publish import site

            return ReportLink(os.path.relpath(site.publish(state.run, state.reports_dir)), *lines)
        return TextResult(*lines)

    @property
    def environment(self) -> dict[str, str]:
        """The machine's hardware and software versions, by name."""
        return wording.facts(self._state.environment())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Return a method or a property that an add-on gives to runs."""
            if added := addons.get("run", name):
                return added.__get__(self)
            raise AttributeError(f"A run has no attribute {name!r}.")

    def __repr__(self) -> str:
        return (
            f"Measuring on {wording.device(self._state.device)}, with "
            f"{wording.count(self.cores, 'usable core')}, "
            f"{time_allowed(self.budget, self.ceiling)}. Run: {self._state.run.name}."
        )

    def _repr_html_(self) -> str:
        """Show the run's description in Jupyter."""
        return TextResult(repr(self)).html()
