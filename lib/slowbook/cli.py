"""Arguments in, exit code out."""

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from slowbook.book import catalog, execute, parameters
from slowbook.errors import BadInput, SlowbookError
from slowbook.explain import wording
from slowbook.measure import cache
from slowbook.store import Json

FINISHED, FAILED, BAD_INPUT = 0, 1, 2
GATE_CODES = {"tripped": 3, "undecided": 4}


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return options.command(options)
    except BadInput as error:
        _say(f"{error}\nNothing was measured." if "device" in options else str(error))
        return BAD_INPUT
    except (SlowbookError, OSError) as error:
        _say(f"slowbook stopped: {error}")
    except KeyboardInterrupt:
        _say("Interrupted. Finished trials are kept in the run's folder.")
    return FAILED


def _list(options: argparse.Namespace) -> int:
    for notebook in catalog.available().values():
        own = (f"{n}={v}" for n, v in notebook.defaults.items() if n not in parameters.COMMON_RULES)
        print(f"{notebook.name:28}{notebook.summary}")
        if listed := " ".join(own):
            print(f"{'':28}{listed}")
    print(f"\nAll take {', '.join(parameters.COMMON_RULES)}. Set one with -p NAME VALUE.")
    return FINISHED


def _run(options: argparse.Namespace) -> int:
    notebooks = catalog.select(options.notebooks)
    given: Json = {}
    for path in options.files:
        given |= parameters.read_file(path)
    return _measure(options, notebooks, given | dict(options.parameters))


def _own_notebook(options: argparse.Namespace) -> int:
    """Run the notebook that has the command's name. Its options are that one's parameters."""
    (notebook,) = catalog.select([options.notebook])
    given = {
        name: value for name, value in vars(options).items() if name in notebook.rules and value
    }
    return _measure(options, [notebook], given)


def _measure(options: argparse.Namespace, notebooks: list[catalog.Notebook], given: Json) -> int:
    given |= {n: v for n, v in vars(options).items() if n in parameters.COMMON_RULES and v}
    jobs, code = execute.plan(notebooks, given), FINISHED
    for finding in execute.run_all(jobs, _say):
        if finding["status"] != "finished":
            _say(f"{finding['error']}\nThe run is kept in {finding['run']}")
            code = FAILED
        code = code or GATE_CODES.get(finding["details"].get("gate"), FINISHED)
        if options.json:
            print(json.dumps(finding), flush=True)
        _tell(options, "\n".join([*wording.summary(finding), f"Report: {finding['report']}\n"]))
    _tell(options, f"Index: {jobs[-1].reports_dir / 'index.html'}")
    return code


def _report(options: argparse.Namespace) -> int:
    from slowbook.publish import site

    pages, problems = site.rebuild(options.runs, options.runs_dir, options.reports_dir)
    for problem in problems:
        _say(f"Skipped: {problem}")
    print(*pages, f"Index: {options.reports_dir / 'index.html'}", sep="\n")
    return FINISHED if pages else BAD_INPUT


def _environments(options: argparse.Namespace) -> int:
    doomed = cache.names() if options.remove_all else options.remove
    cache.remove(doomed)
    for name in doomed:
        print(f"Removed {name}")
    for name in cache.names():
        state = "" if cache.is_whole(name) else "  unfinished: it is built again when needed"
        print(f"{name:36}{cache.disk_bytes(name) / 2**30:6.2f} GiB{state}")
    total = cache.disk_bytes(*cache.names()) / 2**30
    print(f"{len(cache.names())} in {cache.folder()}: {total:.2f} GiB, counting shared files once.")
    return FINISHED


def _init(options: argparse.Namespace) -> int:
    for path, written in catalog.copy_out(options.folder).items():
        print(f"Wrote {path}" if written else f"Kept {path}, which was already there")
    return FINISHED


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _tell(options: argparse.Namespace, text: str) -> None:
    print(text, file=sys.stderr if options.json else sys.stdout, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slowbook", description="Reproduce, explain and publish PyTorch slowdowns."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("list", help="list the notebooks").set_defaults(command=_list)

    run = commands.add_parser("run", help="run notebooks and write reports", allow_abbrev=False)
    run.set_defaults(command=_run)
    add = run.add_argument
    add("notebooks", nargs="*", metavar="NOTEBOOK", help="a name or a path; default: the workbook")
    repeated: Json = {"action": "append", "default": []}
    add("-p", dest="parameters", nargs=2, metavar=("NAME", "VALUE"), help="a parameter", **repeated)
    add("-f", dest="files", type=Path, metavar="FILE", help="YAML or JSON parameters", **repeated)
    add("--quick", action="store_true", help="a smoke run, without intervals")
    _add_measuring_options(run)

    compare = commands.add_parser("compare", help="time your own code", allow_abbrev=False)
    compare.set_defaults(command=_own_notebook, notebook="compare")
    add = compare.add_argument
    add("targets", nargs="+", metavar="TARGET", help="FILE.py:build; the first is the baseline")
    add("--set", dest="settings", metavar="NAME=VALUE", help="a setting of every arm", **repeated)
    add("--vary", metavar="NAME=V1,V2", help="an arm for each value of a setting")
    add("--env", metavar="NAME=V1,V2", help="an arm for each value of an environment variable")
    add("--torch", dest="versions", metavar="V1,V2", help="an arm for each release of torch")
    add("--python", dest="interpreters", metavar="PATH", help="an arm in this Python", **repeated)
    add("--precision", metavar="PERCENT", help="the smallest difference that matters; default: 1")
    add("--fail-if-slower", metavar="PERCENT", help="exit 3 if past this limit, 4 if undecided")
    add("--steps", metavar="N", help="timed steps in a trial; default: chosen by a pilot")
    add("--warmup", metavar="N", help="untimed steps before them; default: chosen by a pilot")
    _add_measuring_options(compare)

    bisect = commands.add_parser("bisect", help="find the first slow release", allow_abbrev=False)
    bisect.set_defaults(command=_own_notebook, notebook="bisect")
    add = bisect.add_argument
    add("target", metavar="TARGET", help="FILE.py:build")
    add("--good", required=True, metavar="VERSION", help="a release of torch that was fast")
    add("--bad", required=True, metavar="VERSION", help="a later one that is slow")
    add("--set", dest="settings", metavar="NAME=VALUE", help="a setting of the target", **repeated)
    add("--precision", metavar="PERCENT", help="the smallest slowdown to look for; default: 5")
    add("--steps", metavar="N", help="timed steps in a trial; default: chosen by a pilot")
    _add_measuring_options(bisect)

    cached = commands.add_parser("environments", help="list or remove cached environments")
    cached.set_defaults(command=_environments)
    cached.add_argument("--remove", nargs="+", default=[], metavar="NAME", help="remove these")
    cached.add_argument("--remove-all", action="store_true", help="remove them all")

    doctor = commands.add_parser("doctor", help="check this machine", allow_abbrev=False)
    doctor.set_defaults(command=_own_notebook, notebook="doctor")
    _add_measuring_options(doctor)

    report = commands.add_parser("report", help="render stored runs again", allow_abbrev=False)
    report.set_defaults(command=_report)
    add = report.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN", help="a run or a folder of runs; default: all")
    add("--runs", dest="runs_dir", type=Path, default=Path("runs"), metavar="DIR")
    add("--reports", dest="reports_dir", type=Path, default=Path("reports"), metavar="DIR")

    init = commands.add_parser("init", help="copy the notebooks out, to edit them")
    init.set_defaults(command=_init)
    init.add_argument("folder", nargs="?", type=Path, default=Path("notebooks"), metavar="DIR")
    return parser


def _add_measuring_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--device", metavar="auto|cpu|cuda|cuda:N", help="auto takes a GPU if there is one")
    add("--budget", metavar="SECONDS", help="measuring time for each notebook")
    add("--runs", dest="runs_dir", metavar="DIR", help="where runs are stored; default: runs")
    add("--reports", dest="reports_dir", metavar="DIR", help="where pages go; default: reports")
    add("--json", action="store_true", help="print one finding a line on standard output")
