"""Run the GPU tests and the notebooks on a machine with no network. See docs/gpu.md.

prepare: fetch, on a machine that has a network, the wheels that the other one lacks.
run: test and measure with them there, and leave one archive.
"""

import argparse
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The other machine has torch, pandas, SciPy, seaborn and Pillow already.
NEEDED = [
    "papermill",
    "nbconvert",
    "ipykernel",
    "jinja2",
    "nh3",
    "psutil",
    "pyyaml",
    "pytest",
    "hypothesis",
]
WHEEL_LIMIT_BYTES = 60 << 20
NOTEBOOKS = [
    "queue_starvation",
    "missing_prefetch",
    "variable_size_convolution",
    "version_slowdown",
]
PACKING_SECONDS = 30


def prepare(options: argparse.Namespace) -> int:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    platforms = [f"--platform={tag}_{options.machine}" for tag in tags]
    target = [f"--python-version={options.python}", "--only-binary=:all:", *platforms]
    with tempfile.TemporaryDirectory() as scratch:
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", scratch]
        if subprocess.run([*download, *target, *NEEDED]).returncode:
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
    deadline = time.monotonic() + options.seconds - PACKING_SECONDS
    wheels = sorted(options.wheels.glob("*.whl"))
    if not wheels:
        sys.exit(
            f"There are no wheels in {options.wheels}. Run `prepare` first, and copy them here."
        )
    if options.archive.exists() or not os.access(options.archive.parent, os.W_OK):
        sys.exit(f"{options.archive} exists or cannot be written. Name another with --archive.")
    with tempfile.TemporaryDirectory(prefix="slowbook-") as scratch:
        site, results = Path(scratch, "site"), Path(scratch, "results")
        results.mkdir()
        env = _unpack(wheels, site)
        codes: dict[str, int] = {}

        def stage(name: str, seconds: float, *arguments: str) -> None:
            codes[name] = _run_stage(results / f"{name}.log", seconds, env, arguments)

        where = [
            f"--device={options.device}",
            f"--runs={results}/runs",
            f"--reports={results}/reports",
        ]
        try:
            stage("doctor", 90, "slowbook", "doctor", *where)
            if codes["doctor"] != 2:  # no such device: nothing else could run either
                stage("tests", 90, "pytest", "-p", "no:cacheprovider", "tests/test_gpu.py")
                names = options.notebooks or NOTEBOOKS
                for done, name in enumerate(names):
                    left = deadline - time.monotonic()
                    # The rest of its share is for starting, drawing and single passes.
                    budget = f"--budget={max(1, 0.7 * left / (len(names) - done)):.0f}"
                    stage(Path(name).stem, left, "slowbook", "run", name, budget, *where)
        finally:
            with tarfile.open(options.archive, "w:gz") as archive:
                for path in sorted(results.iterdir()):
                    archive.add(path, path.name)
    for name, code in codes.items():
        print(f"{name}: {'ok' if code == 0 else f'failed with code {code}'}")
    print(f"Runs, reports and logs are in {options.archive}")
    return int(any(codes.values()))


def _unpack(wheels: list[Path], site: Path) -> dict[str, str]:
    """Return the environment in which they are found. Nothing is installed, and no pip needed."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as content:
            content.extractall(site)
    paths = [str(ROOT / "lib"), str(site), os.environ.get("PYTHONPATH")]
    return dict(
        os.environ,
        PYTHONPATH=os.pathsep.join(filter(None, paths)),
        JUPYTER_PATH=os.pathsep.join(map(str, site.glob("*.data/data/share/jupyter"))),
        SLOWBOOK_OFFLINE="1",
        PYTHONUNBUFFERED="1",
    )


def _run_stage(log: Path, seconds: float, env: dict[str, str], arguments: tuple[str, ...]) -> int:
    with open(log, "w") as output:
        command = [sys.executable, "-m", *arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=output)
        try:
            process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # slowbook keeps the trials that have finished
            try:
                process.wait(PACKING_SECONDS / 2)
            except subprocess.TimeoutExpired:
                process.kill()
    print(log.read_text()[-3000:], flush=True)
    return process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    preparing, running = commands.add_parser("prepare"), commands.add_parser("run")
    for command, function in ((preparing, prepare), (running, run)):
        command.set_defaults(command=function)
        command.add_argument("--wheels", type=Path, default=ROOT / "wheels")
    preparing.add_argument("--python", default="3.12", help="the other machine's Python")
    preparing.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"])
    running.add_argument("notebooks", nargs="*", help="default: the four of the workbook")
    running.add_argument("--device", default="cuda")
    running.add_argument("--seconds", type=float, default=570, help="the time limit for it all")
    running.add_argument("--archive", type=Path, default=Path("slowbook-results.tar.gz"))
    options = parser.parse_args()
    return options.command(options)


if __name__ == "__main__":
    sys.exit(main())
