"""List the releases of PyTorch that can be installed, and build an environment for one."""

import hashlib
import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from slowbook.environments import builds, cache
from slowbook.errors import BadInput, Unavailable

_RELEASE = r"[0-9]+\.[0-9]+(\.[0-9]+)?"


def is_a_version(text: object) -> bool:
    """Say whether a value is text such as "2.3" or "2.3.1"."""
    return isinstance(text, str) and bool(re.fullmatch(_RELEASE, text))


def check_version(version: object) -> None:
    """Raise BadInput unless the value looks like a release of torch."""
    if not is_a_version(version):
        raise BadInput(f"{version!r} is not a PyTorch release. Write one as text, such as 2.3.1.")


def interpreter(
    version: str, gpu: builds.Gpu | None, say: Callable[[str], None], wheels: bool = False
) -> str:
    """Return the path of a Python that has torch `version`, building its environment if needed.

    With `wheels`, torch comes from pip, even where conda is installed.
    """
    check_version(version)

    def recipes(prefix: Path) -> list[cache.Recipe]:
        """Return alternative lists of commands that install torch and then check that it runs."""
        check = builds.check_command(str(prefix / "bin/python"), gpu)
        return [[*commands, check] for commands in _torch_recipes(prefix, version, gpu, wheels)]

    name = f"torch-{version}-{_kind(gpu)}" + ("-wheels" if wheels else "")
    try:
        return cache.python(name, recipes, say)
    except Unavailable as error:
        raise Unavailable(
            f"Could not install torch {version} for {gpu or 'the CPU'}. Choose another release, "
            f"or name an interpreter that has it. {error}"
        ) from error


def with_packages(
    name: str, conda: Sequence[str], pip: Sequence[str], say: Callable[[str], None]
) -> str:
    """Return the Python of a cached environment with the given conda and pip packages.

    The environment is built if it is not cached.
    """

    def recipes(prefix: Path) -> list[cache.Recipe]:
        """Return the commands that install the packages. Raise Unavailable if conda is missing."""
        if not (installer := builds.find_conda()):
            raise Unavailable("It needs micromamba, mamba or conda. Install one of them.")
        install = [str(prefix / "bin/python"), "-m", "pip", "install", "--quiet", *pip]
        return [[builds.conda_create(installer, str(prefix), [*conda, "pip"]), install]]

    digest = hashlib.sha256(repr([*conda, *pip]).encode()).hexdigest()[:6]
    return cache.python(f"{re.sub(r'[^a-z0-9.]+', '-', name.lower())}-{digest}", recipes, say)


def served(gpu: builds.Gpu | None) -> list[str]:
    """Return the torch releases that conda-forge or pip offers for this device, oldest first.

    With SLOWBOOK_OFFLINE set, return only the cached releases.
    """
    if os.environ.get("SLOWBOOK_OFFLINE"):
        return cached(gpu)
    if conda := builds.find_conda():
        options = ["--json", "--override-channels", "--channel", "conda-forge"]
        try:
            packages = _packages(json.loads(cache.run([conda, "search", *options, "pytorch"])))
        except ValueError as error:
            raise Unavailable(f"{conda} search did not answer in JSON.") from error
        versions = [version for version, build in packages if ("cuda" if gpu else "cpu") in build]
    else:
        # pip lists only what suits its own Python, so ask for each that an environment could use.
        index = os.environ.get("SLOWBOOK_TORCH_INDEX")
        ask = [sys.executable, "-m", "pip", "index", "versions", "torch", "--only-binary=:all:"]
        ask += ["--index-url", index] if index else []
        printed = " ".join(cache.run([*ask, "--python-version", v]) for v in _base_pythons())
        versions = re.findall(r"\b\d+\.\d+\.\d+(?=[,+\s])", printed)
    return sorted({v for v in versions if re.fullmatch(_RELEASE, v)}, key=builds.parse_version)


def nearest_two(older: str, newer: str, gpu: builds.Gpu | None) -> list[str]:
    """Return two torch releases that can run on this device, in place of `older` and `newer`.

    Where possible, the first is at or before `older`, and the second at or after `newer`. The two
    always have different minor versions.
    """
    number = builds.parse_version
    usable = [version for version in served(gpu) if not _why_it_cannot_run(version, gpu)]
    before = [version for version in usable if number(version) <= number(older)]
    first = before[-1] if before else next(iter(usable), older)
    later = [version for version in usable if number(version)[:2] > number(first)[:2]]
    if not later:
        raise Unavailable("Fewer than two releases of torch can run here.")
    return [
        first,
        next((release for release in later if number(release) >= number(newer)), later[-1]),
    ]


def _why_it_cannot_run(version: str, gpu: builds.Gpu | None, wheels: bool = False) -> str | None:
    """Return why a release of torch cannot run on the GPU, or None if it can."""
    has_conda = builds.find_conda() is not None and not wheels
    if gpu and builds.parse_version(version) < (oldest := gpu.oldest_torch(wheel=not has_conda)):
        return f"It has no kernels for that card. Choose {builds.dotted(oldest)} or later."
    return None if has_conda else builds.why_wheel_cannot_run(version, gpu)


def cached(gpu: builds.Gpu | None) -> list[str]:
    """Return the torch releases that have a cached environment for this device, oldest first."""
    pattern = rf"torch-(\d+\.\d+\.\d+)-{re.escape(_kind(gpu))}"
    matches = (re.fullmatch(pattern, name) for name in cache.names() if cache.is_complete(name))
    return sorted((match[1] for match in matches if match), key=builds.parse_version)


def _packages(answer: Any) -> Iterator[tuple[str, str]]:
    """Yield each version and build in the JSON from `conda search` or `mamba search`."""
    if isinstance(answer, dict) and {"version", "build"} <= set(answer):
        yield answer["version"], answer["build"]
    elif isinstance(answer, dict | list):
        for item in answer.values() if isinstance(answer, dict) else answer:
            yield from _packages(item)


def _kind(gpu: builds.Gpu | None) -> str:
    """Return the part of an environment's name that says which device it is for."""
    if gpu is None:
        return "cpu"
    oldest, newest = gpu.cuda_range()
    return f"cuda{builds.dotted(oldest)}-to-{newest[0]}"


def _base_pythons() -> dict[str, str]:
    """Return the installed Pythons from which an environment can be made, by version.

    Older ones come first, since old releases of torch have no wheels for new Pythons.
    """
    pythons = {version: shutil.which(f"python{version}") for version in ("3.11", "3.10")}
    pythons["{}.{}".format(*sys.version_info)] = sys.executable
    return {version: path for version, path in pythons.items() if path}


def _torch_recipes(
    prefix: Path, version: str, gpu: builds.Gpu | None, wheels: bool = False
) -> list[cache.Recipe]:
    """Return alternative lists of commands that install a release of torch, best first.

    The first list keeps Python, NumPy and the BLAS the same for all variants.
    """
    release = builds.parse_version(version)
    if problem := _why_it_cannot_run(version, gpu, wheels):
        raise Unavailable(problem)
    numpy = "numpy<2" if release < (2, 11) else "numpy"
    if (conda := builds.find_conda()) and not wheels:
        torch = builds.conda_torch(f"{version}.*", gpu)
        blas = ["libblas * *mkl"] if platform.machine() == "x86_64" else []
        return [
            [builds.conda_create(conda, str(prefix), [*torch, *others])]
            for others in (["python 3.10.*", numpy, *blas], [numpy], ["numpy"])
        ]
    python = str(prefix / "bin/python")
    # NumPy 1 has no wheels from Python 3.13 on. Every torch for such a Python can use NumPy 2.
    by_python = [f"{numpy}; python_version < '3.13'", "numpy; python_version >= '3.13'"]
    installs = [
        builds.pip_torch(python, version if len(release) == 3 else f"{version}.*"),
        [python, "-m", "pip", "install", "--quiet", "--only-binary=:all:", *by_python],
    ]
    recipes, problems = [], []
    for base in _base_pythons().values():
        try:
            recipes.append([*builds.venv_commands(os.path.realpath(base), str(prefix)), *installs])
        except builds.CannotInstall as error:
            problems.append(str(error))
    if not recipes:
        raise Unavailable(problems[0])
    return recipes
