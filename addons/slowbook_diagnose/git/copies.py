"""Refuse to compare commits whose difference the job does not run, as after `pip install .`."""

import difflib
import filecmp
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from slowbook.errors import Unmeasured
from slowbook.worker import stacks
from slowbook_diagnose.git import commits
from slowbook_diagnose.git.inside.checkout import Checkout

_COMPILED_SOURCES = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".pxd", ".rs")
_DOCUMENTS = (".md", ".rst", ".pyi", ".ipynb")


def require_own_code(
    labels: tuple[str, str], checkout: Checkout, other: Checkout, modules: Mapping[str, str]
) -> None:
    """Raise if a trial imported an installed copy of a file that differs between two commits.

    `modules` has the file of each module that a trial in the checkout `checkout` imported.
    """
    changed = changed_files(*sorted([checkout, other], key=str))
    if unmeasured := _unmeasured(changed, checkout, other, modules):
        raise Unmeasured(
            f"“{labels[0]}” and “{labels[1]}” differ in {unmeasured[0]}, but both would run one "
            f"copy, {unmeasured[1]}, so their times would say nothing about that change. Install "
            "the project with `pip install -e`, so that each commit runs its own Python files. "
            "Compiled code is never rebuilt: build each commit in an environment of its own, "
            "and compare those with two --python."
        )


@lru_cache(maxsize=8)
def changed_files(first: Checkout, second: Checkout) -> list[str]:
    """Return the tracked files that differ between two checkouts."""
    names = sorted({*commits.tracked(first), *commits.tracked(second)})
    return [name for name in names if _differ(Path(first.folder, name), Path(second.folder, name))]


def _differ(first: Path, second: Path) -> bool:
    """Say whether two files differ, or only one of them exists."""
    if first.is_file() and second.is_file():
        return not filecmp.cmp(first, second, shallow=False)
    return first.is_file() or second.is_file()


def _unmeasured(
    changed: list[str], variant: Checkout, other: Checkout, modules: Mapping[str, str]
) -> tuple[str, str] | None:
    """Find a file changed between commits for which the job used an installed or prebuilt copy.

    Return the changed file and that copy, or None.
    """
    compiled = next((name for name in changed if name.endswith(_COMPILED_SOURCES)), None)
    packages: dict[str, dict[str, str]] = {}  # their files, by the path from the package's root
    for name, path in modules.items():
        real = os.path.realpath(path)
        if compiled and real.endswith(".so") and _is_built_in(variant.repository, real):
            return compiled, path
        if not (real.startswith((variant.folder + os.sep, *stacks.OURS)) or _is_standard(real)):
            depth = name.count(".") + (2 if Path(path).stem == "__init__" else 1)
            within = os.sep.join(Path(path).parts[-depth:])
            packages.setdefault(within.partition(os.sep)[0], {})[within] = path
    for name in changed:
        parts = Path(name).parts
        for depth in (depth for depth, part in enumerate(parts) if part in packages):
            files, within = packages[parts[depth]], os.sep.join(parts[depth:])
            roots = [Path(checkout.folder, *parts[:depth]) for checkout in (variant, other)]
            is_used = within in files or not name.endswith((".py", *_DOCUMENTS))
            if is_used and _is_a_copy(files, roots):
                return name, files.get(within) or os.path.dirname(min(files.values(), key=len))
    for files in packages.values() if compiled else ():
        extension = next((path for path in files.values() if path.endswith(".so")), None)
        roots = [Path(variant.folder, folder) for folder in ("", "src", "python")]
        if compiled and extension and _is_a_copy(files, roots):
            return compiled, extension
    return None


def _is_standard(path: str) -> bool:
    """Say whether a file is in the standard library."""
    return "/lib/python3" in path and "-packages/" not in path


def _is_built_in(repository: str, path: str) -> bool:
    """Say whether a file was built inside the working tree."""
    return path.startswith(repository + os.sep) and "/lib/python3" not in path


def _is_a_copy(files: Mapping[str, str], roots: list[Path]) -> bool:
    """Say whether an imported package is a copy of the project's, and not just named like it."""
    sources = [within for within in files if within.endswith(".py")]
    twins = [(w, root / w) for w in sources for root in roots if (root / w).is_file()]
    if not twins or 2 * len(dict(twins)) < len(sources):
        return False
    if len(sources) > 1:
        return True
    copy = Path(files[sources[0]]).read_bytes().split()
    matchers = (
        difflib.SequenceMatcher(None, copy, checkout.read_bytes().split()) for _, checkout in twins
    )
    return any(matcher.quick_ratio() >= 0.5 for matcher in matchers)
