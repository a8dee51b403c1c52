"""Carry out each `slowbook` command."""

import argparse
import json
import sys
from collections.abc import Iterable, Sequence

from slowbook import addons, redaction
from slowbook.book import catalog, parameter_files, parameters
from slowbook.cli.options import parser
from slowbook.errors import BadInput, SlowbookError, describe_error, require_linux
from slowbook.explain import wording
from slowbook.records.findings import Finding, Named
from slowbook.store import new_name, project_folder

FINISHED, FAILED, BAD_INPUT, OTHER_TRAINING = 0, 1, 2, 5
REGRESSION_CHECK_CODES = {"tripped": 3, "undecided": 4}


def run_command(argv: Sequence[str] | None = None) -> int:
    """Parse the arguments, run the command, and return its exit code."""
    words = list(sys.argv[1:] if argv is None else argv)
    added = addons.get("commands", words[0]) if words else None
    commands = [command.add_to for command in addons.every("commands")]
    options = parser(commands).parse_args(added.normalize_arguments(words) if added else words)
    try:
        built_in = {"list": _list, "run": _run, "report": _report, "init": _init}
        built_in |= {"environments": _environments, "survey": _survey, "doctor": run_notebook}
        return added.run_command(options) if added else built_in[options.command](options)
    except BadInput as error:
        _say(f"{error}\nNothing was measured." if "device" in options else str(error))
        return BAD_INPUT
    except (SlowbookError, OSError) as error:
        _say(f"slowbook stopped: {describe_error(error)}")
    return FAILED


def _list(options: argparse.Namespace) -> int:
    """Run `slowbook list`: print each notebook's name, summary and default parameters."""
    for notebook in catalog.available().values():
        defaults = (
            f"{n}={v}" for n, v in notebook.defaults.items() if n not in parameters.COMMON_RULES
        )
        print(f"{notebook.name:28}{notebook.summary}")
        if listed := " ".join(defaults):
            print(f"{'':28}{listed}")
    print(f"\nAll take {', '.join(parameters.COMMON_RULES)}. Set one with -p NAME VALUE.")
    return FINISHED


def _run(options: argparse.Namespace) -> int:
    """Run `slowbook run`: execute the chosen notebooks, here or on Slurm, and print the results."""
    require_linux("`slowbook run`")
    from slowbook.book import execute, planned_runs, slurm

    notebooks, given = catalog.select(options.notebooks), parameter_files.GivenParameters()
    for path in options.files:
        parameter_files.read(path, given)
    direct = dict(options.parameters) | given_options(options, parameters.COMMON_RULES)
    for name, value in direct.items():
        given.set(name, value)
    for text in options.grid:
        name, equals, listed = text.partition("=")
        if not (equals and listed) or name in direct:
            raise BadInput(f"Cannot use --grid {text}. Write NAME=V1,V2, and set each name once.")
        direct[name] = listed
        given.set(name, listed.split(","), in_grid=True)
    local = options.executor == "local"
    asked = slurm.SlurmResources(options.partition, options.gpus, options.cpus, options.time_limit)
    if not local:
        asked.check()
    elif asked != slurm.SlurmResources():
        raise BadInput("--partition, --gpus, --cpus and --time-limit need --executor slurm.")
    planned = missing = planned_runs.plan(notebooks, given, local)
    if options.resume:
        from slowbook.publish import site

        missing, done = planned_runs.resumed(planned)
        _say(f"{len(done)} of {len(planned)} runs have finished already.")
        if done:
            site.rebuild([run.folder for run in done], planned[0].runs_dir, planned[0].reports_dir)
    findings = execute.run_all(missing, _say) if local else slurm.run_all(missing, asked, _say)
    code = print_findings(options, findings)
    for name in dict.fromkeys(job.grid["name"] for job in missing if job.grid):
        _tell(options, f"Grid: {planned[0].reports_dir / name}.html")
    _tell(options, f"Index: {planned[0].reports_dir / 'index.html'}")
    return code


def run_notebook(options: argparse.Namespace) -> int:
    """Run the notebook named after the command, such as `doctor`, and return the exit code.

    The command-line options become the notebook's parameters.
    """
    require_linux(f"Measuring a job with `slowbook {options.command}`")
    from slowbook.book import execute, planned_runs

    notebooks = catalog.select([options.command])
    # An old copy of the notebook would ignore an option that it does not know.
    for name in given_options(
        options, vars(options).keys() - {"command", "json", *notebooks[0].rules}
    ):
        raise BadInput(
            f"Your copy, {notebooks[0].path}, is from a release that had no parameter {name}. "
            "Rename it, and run `slowbook init` if you want a new one."
        )
    given = parameter_files.GivenParameters(given_options(options, notebooks[0].rules))
    return print_findings(options, execute.run_all(planned_runs.plan(notebooks, given), _say))


def given_options(options: argparse.Namespace, names: Iterable[str]) -> Named:
    """Return the command-line options in `names` that the user set, with their values."""
    return {name: value for name, value in vars(options).items() if name in names and value}


def print_findings(options: argparse.Namespace, findings: Iterable[Finding]) -> int:
    """Print a summary of each run's results, and return one exit code for all the runs."""
    code = FINISHED
    for finding in findings:
        if finding["status"] != "finished":
            _say(f"{finding['error']}\nThe run is kept in {finding['run']}")
        if finding["status"] != "finished" or not finding["report"]:
            code = FAILED
        if finding["parameters"].get("require_same_training"):
            code = code or (FINISHED if finding["details"].get("same_training") else OTHER_TRAINING)
        code = code or REGRESSION_CHECK_CODES.get(str(finding["details"].get("gate")), FINISHED)
        if options.json:
            print(json.dumps(finding), flush=True)
        shown = finding.copy()
        shown["advice"] = redaction.restored(finding.get("advice", ""), _typed_arguments(options))
        _tell(options, "\n".join([*wording.summary(shown), f"Report: {finding['report']}\n"]))
        if finding["details"].get("gate") == "tripped" and "markdown" in finding["details"]:
            _tell(options, finding["details"]["markdown"])
    return code


def _typed_arguments(options: argparse.Namespace) -> list[str]:
    """Return the job to measure, its settings and the parameter values, as the user typed them."""
    given = vars(options)
    texts = [given.get("target"), *(given.get("settings") or ())]
    return [text for text in texts + [v for _, v in given.get("parameters", ())] if text]


def _survey(options: argparse.Namespace) -> int:
    """Run `slowbook survey`: measure four known slowdowns on this machine, and write one file."""
    require_linux("`slowbook survey`")
    from slowbook.surveys import printing, record, running

    given = parameters.COMMON_DEFAULTS | given_options(options, parameters.COMMON_RULES)
    values = parameters.check("survey", parameters.COMMON_RULES, given)
    output = options.output or project_folder() / "runs" / f"{new_name('survey')}.json"
    published, _ = record.read_all(record.files_in(record.PUBLISHED))
    try:
        survey = running.run_survey(values, output, options.keep, _say)
    except KeyboardInterrupt:
        _say("The survey was interrupted.")
        return FAILED
    print(printing.summary(survey, published, output))
    errors = [survey.doctor.error, *(result.error for result in survey.notebooks.values())]
    return FAILED if any(errors) else FINISHED


def _report(options: argparse.Namespace) -> int:
    """Run `slowbook report`: render stored runs and surveys as HTML pages, with an index."""
    from slowbook.publish import site

    pages, problems = site.rebuild(options.runs, options.runs_dir, options.reports_dir)
    for problem in problems:
        _say(f"Skipped: {problem}")
    print(*pages, f"Index: {options.reports_dir / 'index.html'}", sep="\n")
    return FINISHED if pages else BAD_INPUT


def _environments(options: argparse.Namespace) -> int:
    """Run `slowbook environments`: list the cached Python environments, or remove some."""
    require_linux("`slowbook environments`")
    from slowbook.environments import cache

    doomed = cache.names() if options.remove_all else options.remove
    cache.remove(doomed)
    for name in doomed:
        print(f"Removed {name}")
    for name in cache.names():
        state = "" if cache.is_complete(name) else "  unfinished: it is built again when needed"
        print(f"{name:36}{cache.disk_bytes(name) / 2**30:6.2f} GiB{state}")
    total = cache.disk_bytes(*cache.names()) / 2**30
    print(f"{len(cache.names())} in {cache.folder()}: {total:.2f} GiB, counting shared files once.")
    return FINISHED


def _init(options: argparse.Namespace) -> int:
    """Run `slowbook init`: copy the bundled notebooks to a folder where the user can edit them."""
    for path, written in catalog.copy_out(options.folder).items():
        print(f"Wrote {path}" if written else f"Kept {path}, which was already there")
    return FINISHED


def _say(text: str) -> None:
    """Print a message on standard error."""
    print(text, file=sys.stderr, flush=True)


def _tell(options: argparse.Namespace, text: str) -> None:
    """Print a result on standard output, or on standard error if `--json` was given."""
    print(text, file=sys.stderr if options.json else sys.stdout, flush=True)
