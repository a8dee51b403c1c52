"""Turn the options of `slowbook compare` into the variants to measure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING

from slowbook.errors import BadInput
from slowbook.measure.arm import Arm
from slowbook.records.findings import Named
from slowbook_diagnose.git import commits

if TYPE_CHECKING:  # the command line checks its options without importing pandas
    from slowbook.book.session import Session

EXAMPLE, EXAMPLE_SETTING = "example", "repeats=50,51"  # the notebook's own workload


@dataclass(frozen=True)
class Variants:
    """What `slowbook compare` is asked to compare. The fields are its notebook's parameters."""

    targets: Sequence[str] = ()
    settings: Sequence[str] = ()
    vary: str | None = None
    env: str | None = None
    git: Sequence[str] = ()
    versions: Sequence[str] = ()
    interpreters: Sequence[str] = ()

    @property
    def are_scripts(self) -> bool:
        """Whether every job to compare is a script, and not a `build` function."""
        return bool(self.targets) and not any(re.search(r"\.py:\w+$", t) for t in self.targets)

    @property
    def differ_in_code(self) -> bool:
        """Whether the variants are different files or commits."""
        return len(self.targets) > 1 or bool(self.git)

    def check(self) -> None:
        """Raise BadInput unless exactly one option, such as --git, gives two or more variants."""
        ways: dict[str, Sequence[object]] = {
            "several targets": self.targets if self.targets[1:] else [],
            "--vary": _alternatives(self.vary),
            "--env": _alternatives(self.env),
            "--git": self.git,
            "--torch": self.versions,
            "several --python": self.interpreters if self.interpreters[1:] else [],
        }
        chosen = [way for way, values in ways.items() if values]
        if self.targets and self.interpreters and not chosen:
            raise BadInput(
                "One --python gives only one variant. Add a second, another target or --git."
            )
        if len(chosen) > 1 or (self.targets and not chosen):
            given = " and ".join(chosen) or "None of them"
            raise BadInput(
                f"Variants come from just one of: {', '.join(ways)}. {given} were given."
            )
        if chosen and len(ways[chosen[0]]) < 2:
            raise BadInput(f"{chosen[0]} gives only one variant. Give two or more values.")
        if self.git:
            repository = commits.repository_for(self.targets)
            for name in self.git:
                if name != commits.WORKING_TREE:
                    repository.commit(name)

    def arms(self, run: "Session") -> list[Arm]:
        """Return an `Arm` for each variant. The run installs releases, and checks out commits."""
        from slowbook_diagnose.git.arms import at_commit

        arms: list[Arm] = []
        for arm in self._unnumbered_arms(run):
            is_taken = any(earlier.label == arm.label for earlier in arms)
            arms.append(arm.but(f"{arm.label} (no. {len(arms) + 1})") if is_taken else arm)
        if self.git:
            return [at_commit(run, arm, name) for arm, name in zip(arms, self.git, strict=True)]
        return arms

    def _unnumbered_arms(self, run: "Session") -> list[Arm]:
        """Build the variants from the options, before duplicate labels are given numbers."""
        shared = dict(text.split("=", 1) for text in self.settings)
        python = self.interpreters[0] if len(self.interpreters) == 1 else None
        if self.targets[1:]:
            return [Arm(target, target, python=python, settings=shared) for target in self.targets]
        job = Arm(self.targets[0] if self.targets else EXAMPLE, python=python, settings=shared)
        if self.env:
            return [job.but(f"{n}={v}", env={n: v}) for n, v in _alternatives(self.env)]
        if self.git:
            return [job.but(_commit_label(name)) for name in self.git]
        if self.versions or self.interpreters[1:]:
            several = [] if python else self.interpreters
            pythons = run.interpreters(self.versions, several, required=True, beside=python)
            return [job.but(label, python=path) for label, path in pythons.items()]
        return [
            Arm(job.workload, f"{name}={value}", python=python, settings=shared | {name: value})
            for name, value in _alternatives(self.vary or EXAMPLE_SETTING)
        ]


def check_parameters(values: Named) -> None:
    """Raise BadInput unless the `compare` notebook's parameters give a valid set of variants."""
    names = [field.name for field in fields(Variants)]
    if all(name in values for name in names):  # a user's own notebook may be called compare too
        Variants(*(values[name] for name in names)).check()


def _alternatives(text: str | None) -> list[tuple[str, str]]:
    """Parse a text such as "size=1,2" into pairs: [("size", "1"), ("size", "2")]."""
    if not text:
        return []
    name, equals, listed = text.partition("=")
    if not (equals and name.strip().isidentifier()):
        raise BadInput(f"Cannot read {text!r}. Write it as NAME=V1,V2.")
    return [(name.strip(), value.strip()) for value in listed.split(",")]


def _commit_label(name: str) -> str:
    """Return a commit's label: its name, or a shortened hash."""
    if name == commits.WORKING_TREE:
        return "the working tree"
    return name[:10] if re.fullmatch("[0-9a-f]{32,}", name) else name
