"""Run the survey, the GPU tests and the notebooks on a machine with no network. See docs/gpu.md.

prepare: fetch, on a machine that has a network, the wheels that the other one lacks.
run: test and measure with them there, and leave one archive. Run it again to go on from that.
"""

import argparse
import io
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
ALREADY_THERE = ("torch", "pandas", "scipy", "seaborn", "pillow")  # on the other machine
WHEEL_LIMIT_BYTES = 60 << 20
NOTEBOOKS = [
    "queue_starvation",
    "missing_prefetch",
    "variable_size_convolution",
    "version_slowdown",
    "operator_rewrites",
]
# Each is diagnosed in a stage of its own. Its recording comes back with its run.
GPU_SCRIPTS, SCRIPT_SECONDS = "gpu_scripts", 45
USUAL_STAGES = [*NOTEBOOKS[:4], GPU_SCRIPTS, *NOTEBOOKS[4:]]
PACKING_SECONDS = 20
MARGIN_SECONDS = 45  # for starting, drawing and packing, which a budget does not cover
TESTS_SECONDS = 120
STATE, STATE_FORMAT = "offline.json", "slowbook-offline-1"
OK, FAILED, SHORT_OF_TIME = "ok", "failed", "short of time"
REFUSED, UNFINISHED = 2, 3  # exit codes

Json = dict[str, Any]


class Refused(Exception):
    """Its text gives the cause and the fix."""


class Stage(NamedTuple):
    name: str
    arguments: list[str]  # for `python -m`

    @property
    def is_notebook(self) -> bool:
        return self.arguments[:2] == ["slowbook", "run"]

    @property
    def is_diagnosis(self) -> bool:
        return self.arguments[:2] == ["slowbook", "diagnose"]


def prepare(options: argparse.Namespace) -> int:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    platforms = [f"--platform={tag}_{options.machine}" for tag in tags]
    target = [f"--python-version={options.python}", "--only-binary=:all:", *platforms]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [name for name in project["dependencies"] if not name.startswith(ALREADY_THERE)]
    with tempfile.TemporaryDirectory() as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", scratch]
        if subprocess.run([*download, *target, *needed, "pytest", "hypothesis"]).returncode:
            sys.exit("Could not fetch the wheels. Run this where pip has a package source.")
        options.wheels.mkdir(parents=True, exist_ok=True)
        fetched = list(Path(scratch).glob("*.whl"))
        for wheel in fetched:
            # Two versions of one package would be unpacked over each other.
            for older in options.wheels.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
                older.unlink()
            (options.wheels / wheel.name).write_bytes(wheel.read_bytes())
        size = sum(wheel.stat().st_size for wheel in fetched)
    print(f"{len(fetched)} wheels, {size / 2**20:.1f} MiB, in {options.wheels}")
    if size > WHEEL_LIMIT_BYTES:
        sys.exit(f"That is more than the {WHEEL_LIMIT_BYTES >> 20} MiB that they are meant to fit.")
    return 0


def run(options: argparse.Namespace) -> int:
    end = time.monotonic() + options.seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    wheels = sorted(options.wheels.glob("*.whl"))
    if not wheels:
        raise Refused(
            f"There are no wheels in {options.wheels}. Run `prepare` first, and copy them here."
        )
    if not os.access(options.archive.resolve().parent, os.W_OK):
        raise Refused(f"{options.archive} cannot be written. Name another with --archive.")
    stages = _stages(options)
    with tempfile.TemporaryDirectory(prefix="slowbook-") as scratch:
        results = Path(scratch, "results")
        outcomes = _restore(options.archive, results, options.device)
        env = _unpack(wheels, Path(scratch, "site"))
        first = True
        for stage in stages:
            left = end - time.monotonic()
            if _is_done(stage, outcomes, options.seconds):
                continue
            if not first and _waits_for_a_whole_call(stage, outcomes):
                continue
            if not first and left < (options.seconds / 4 if stage.is_notebook else TESTS_SECONDS):
                break
            try:
                result, text = _attempt(stage, left, options.device, results, env)
                outcomes[stage.name] = {
                    "result": result,
                    "text": text,
                    "arguments": stage.arguments,
                    "whole_call_seconds": options.seconds if first else 0,
                }
            finally:  # a stage that was stopped still has its log and finished trials
                _pack(options.archive, results, options.device, outcomes)
            first = False
    return _summarize(stages, outcomes, options)


def _stages(options: argparse.Namespace) -> list[Stage]:
    pythons = []
    for name in options.interpreters:
        if not (path := shutil.which(os.path.expanduser(name))):
            raise Refused(f"{name} is not a program. Give --interpreter the path of a python.")
        pythons.append(os.path.abspath(path))
    stages = {
        "survey": ["slowbook", "survey"],
        "tests": ["pytest", "-p", "no:cacheprovider", "tests/workbook/test_gpu.py"],
    }
    for name in options.notebooks or USUAL_STAGES:
        if name == GPU_SCRIPTS:
            for script in sorted((ROOT / "benchmarks/cases" / GPU_SCRIPTS).glob("*.py")):
                stages[script.name] = ["slowbook", "diagnose", str(script.relative_to(ROOT))]
            continue
        named = pythons and Path(name).stem == "version_slowdown"
        parameters = ["-p", "interpreters", ",".join(pythons)] if named else []
        stages.setdefault(name, ["slowbook", "run", name, *parameters])
    return [Stage(name, arguments) for name, arguments in stages.items()]


def _is_done(stage: Stage, outcomes: Json, call_seconds: float) -> bool:
    outcome = outcomes.get(stage.name)
    if not outcome or outcome["arguments"] != stage.arguments:
        return False
    # Only more time than it has had could change its answer.
    return outcome["result"] != SHORT_OF_TIME or outcome["whole_call_seconds"] >= call_seconds


def _waits_for_a_whole_call(stage: Stage, outcomes: Json) -> bool:
    return outcomes.get(stage.name, {}).get("result") == SHORT_OF_TIME


def _attempt(
    stage: Stage, left_seconds: float, device: str, results: Path, env: dict[str, str]
) -> tuple[str, str]:
    """Run a stage in what is left of the call. Return its result, and that in words."""
    arguments, budget = list(stage.arguments), max(1, left_seconds - MARGIN_SECONDS)
    if stage.is_diagnosis:
        budget = min(budget, SCRIPT_SECONDS)
        env = env | {"SLOWBOOK_GUARD": _sandbox_level(env)}  # our scripts are safe at any level
    if stage.name == "survey":  # `slowbook report` finds the file among the runs
        arguments += [f"--output={results}/runs/survey.json", f"--keep={results}/survey"]
    elif stage.name != "tests":
        arguments += [f"--runs={results}/runs", f"--reports={results}/reports"]
    if stage.name != "tests":
        arguments += [f"--device={device}", f"--budget={budget:.0f}"]
    earlier = set(results.glob("runs/*/finding.json"))
    log = results / f"{Path(stage.name).stem}.log"
    print(f"Starting {stage.name}, with {left_seconds:.0f} s left.", flush=True)
    code = _run_stage(log, left_seconds - PACKING_SECONDS, env, arguments)
    if code is None:
        return SHORT_OF_TIME, "stopped when the time ran out"
    if stage.name != "tests" and code == REFUSED:  # such as an absent device
        raise Refused(f"{stage.name} could not start, for the reason above. Fix that and repeat.")
    if code:
        return FAILED, f"failed with code {code}; see {log.name}"
    if stage.name == "survey":
        return _judge_survey(json.loads((results / "runs/survey.json").read_text()))
    if not (stage.is_notebook or stage.is_diagnosis):
        return OK, "ok"
    written = set(results.glob("runs/*/finding.json")) - earlier
    if not written:
        return FAILED, f"failed, leaving no finding; see {log.name}"
    finding = json.loads(max(written).read_text())
    if stage.is_diagnosis:
        kinds = ", ".join(cause["kind"] for cause in finding["causes"])
        return OK, f"ok; its causes: {kinds or 'none'}"
    return _judge_notebook(finding)


def _sandbox_level(env: dict[str, str]) -> str:
    asking = "from slowbook_sandbox import protection; print(protection.level())"
    done = subprocess.run([sys.executable, "-c", asking], env=env, capture_output=True, text=True)
    return done.stdout.strip()


def _judge_survey(survey: Json) -> tuple[str, str]:
    failed = [each["check"] for each in survey["doctor"]["checks"] if each["result"] == "FAILED"]
    return (FAILED, f"failed doctor's checks: {', '.join(failed)}") if failed else (OK, "ok")


def _judge_notebook(finding: Json) -> tuple[str, str]:
    rows = [row for row in finding["comparisons"] if row["role"] == "reported"]
    if not rows and any(each["what"].startswith("torch ") for each in finding["not_run"]):
        return OK, "ok, but with one torch it ran only a related case; give --interpreter twice"
    if any(row["low"] is None for row in rows) or (not rows and finding.get("reported")):
        return SHORT_OF_TIME, "its reported comparison got no interval"
    return OK, "ok"


def _summarize(stages: list[Stage], outcomes: Json, options: argparse.Namespace) -> int:
    done = [stage.name for stage in stages if _is_done(stage, outcomes, options.seconds)]
    print("Done:")
    for name in done:
        more = ", in a whole call; raise --seconds" * (outcomes[name]["result"] == SHORT_OF_TIME)
        print(f"  {name}: {outcomes[name]['text']}{more}")
    remaining = [stage for stage in stages if stage.name not in done]
    print("Remaining:" if remaining else "Nothing remains.")
    for stage in remaining:
        again = _waits_for_a_whole_call(stage, outcomes)
        why = f": {outcomes[stage.name]['text']}, so it gets a whole call" if again else ""
        print(f"  {stage.name}{why}")
    size = options.archive.stat().st_size / 2**20
    print(f"Runs, reports and logs are in {options.archive} ({size:.1f} MiB).")
    print("Each run's raw trials are in an archive beside it, which the reports do not need.")
    if remaining:
        print("To go on, keep that file in place and run the same command again.")
        return UNFINISHED
    return int(any(outcomes[name]["result"] != OK for name in done))


def _restore(archive: Path, results: Path, device: str) -> Json:
    """Unpack the work of earlier calls, and return the outcome of each stage that they ran."""
    results.mkdir()
    if not archive.exists():
        return {}
    try:
        with tarfile.open(archive, "r:gz") as content:
            state = json.load(content.extractfile(STATE) or io.BytesIO())
            if state["format"] != STATE_FORMAT:
                raise ValueError(state["format"])
            outcomes, measured_on = dict(state["stages"]), state["device"]
            for member in content:
                _extract(content, member, results)
    except (OSError, EOFError, LookupError, TypeError, ValueError, tarfile.TarError, zlib.error):
        raise Refused(
            f"{archive} is not an archive that this command can go on with. It is untouched. "
            "Name another with --archive."
        ) from None
    if outcomes and measured_on != device:
        raise Refused(
            f"{archive} holds results for --device {measured_on}. It is untouched. "
            "Name another with --archive."
        )
    return outcomes


def _extract(content: tarfile.TarFile, member: tarfile.TarInfo, results: Path) -> None:
    path = (results / member.name).resolve()
    if not (path.is_relative_to(results.resolve()) and (member.isfile() or member.isdir())):
        raise ValueError(member.name)
    (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
    if source := content.extractfile(member):
        path.write_bytes(source.read())
        os.utime(path, (member.mtime, member.mtime))


def _pack(archive: Path, results: Path, device: str, outcomes: Json) -> None:
    state = {"format": STATE_FORMAT, "device": device, "stages": outcomes}
    (results / STATE).write_text(json.dumps(state, indent=2))
    # The pages do not need the raw trials, which are most of the bytes. Each run's are packed once.
    for folder in results.glob("*/*"):
        if trials := sorted(folder.glob("experiments/*/trial-*.json")):
            name = f"{archive.name.removesuffix('.tar.gz')}-trials-{folder.name}.tar.gz"
            _write_archive(archive.with_name(name), results, trials)
            for trial in trials:
                trial.unlink()
    _write_archive(archive, results, sorted(results.rglob("*")))


def _write_archive(archive: Path, results: Path, paths: list[Path]) -> None:
    archive = archive.resolve()
    aside = archive.with_name(f"{archive.name}.{os.getpid()}.part")
    try:
        with tarfile.open(aside, "w:gz", compresslevel=6, dereference=True) as content:
            for path in paths:
                if path.is_file() or path.is_dir():
                    content.add(path, str(path.relative_to(results)), recursive=False)
        aside.replace(archive)
    finally:
        aside.unlink(missing_ok=True)


def _unpack(wheels: list[Path], site: Path) -> dict[str, str]:
    """Return the environment in which they are found. Nothing is installed, and no pip needed."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as content:
            content.extractall(site)
    paths = [str(ROOT / "lib"), str(ROOT / "addons"), str(site), os.environ.get("PYTHONPATH")]
    return dict(
        os.environ,
        PYTHONPATH=os.pathsep.join(filter(None, paths)),
        JUPYTER_PATH=os.pathsep.join(map(str, site.glob("*.data/data/share/jupyter"))),
        SLOWBOOK_OFFLINE="1",
        PYTHONUNBUFFERED="1",
    )


def _run_stage(log: Path, seconds: float, env: dict[str, str], arguments: list[str]) -> int | None:
    """Return the exit code, or None if the time ran out."""
    code = None
    with open(log, "ab") as output:
        begins = output.tell()
        command = [sys.executable, "-m", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output)
        try:
            with suppress(subprocess.TimeoutExpired):
                code = process.wait(max(seconds, 0))
        finally:
            process.terminate()  # slowbook keeps the trials that have finished
            with suppress(subprocess.TimeoutExpired):
                process.wait(PACKING_SECONDS / 2)
            process.kill()
            process.wait()
    print(log.read_bytes()[begins:].decode(errors="replace")[-3000:], flush=True)
    return code


def _seconds(text: str) -> float:
    if not PACKING_SECONDS < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"give more than the {PACKING_SECONDS} kept for packing")
    return float(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    preparing, running = commands.add_parser("prepare"), commands.add_parser("run")
    for command, function in ((preparing, prepare), (running, run)):
        command.set_defaults(command=function)
        command.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    preparing.add_argument("--python", default="3.12", help="the other machine's Python")
    preparing.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    running.add_argument("notebooks", nargs="*", help=f"default: {' '.join(USUAL_STAGES)}")
    running.add_argument("--device", default="cuda")
    running.add_argument("--seconds", type=_seconds, default=570, help="the time limit of a call")
    running.add_argument(
        "--interpreter",
        dest="interpreters",
        action="append",
        default=[],
        metavar="PATH",
        help="a Python for version_slowdown; repeat it, the baseline first",
    )
    running.add_argument("--archive", type=Path, default=Path("slowbook-results.tar.gz"))
    options = parser.parse_args(argv)
    try:
        return options.command(options)
    except Refused as error:
        print(error, file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        print("Interrupted. To go on, run the same command again.", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
