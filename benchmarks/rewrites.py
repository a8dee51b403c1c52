"""The training check, on rewrites that cheat or slip and on honest ones."""

from pathlib import Path

import harness
from cases.rewrites import CHEATS, HONEST, rewritten


def measure(name: str, is_honest: bool) -> harness.Row:
    import slowbook
    from slowbook.book.session import active
    from slowbook_diagnose.training.check import TrainingCheck

    source, *texts = (HONEST if is_honest else CHEATS)[name]
    Path("old.py").write_text(source)
    Path("new.py").write_text(rewritten(source, *texts))
    values = {"device": "cpu", "budget": 60.0, "quick": False, "seed": 0, "precision": 1.0}
    slowbook.start("benchmark", values | {"runs_dir": None, "reports_dir": None})
    checked = TrainingCheck(active()[0].bench, slowbook.Arm("old.py")).of(slowbook.Arm("new.py"))
    (check,) = checked.checks()
    kept = ("same_outputs", "is_whole", "differs_in", "step", "why")
    starts = len(list(Path().glob("runs/*/experiments/*")))
    return {field: dict(check)[field] for field in kept} | {"starts": starts}


if __name__ == "__main__":
    cases = [{"name": name, "is_honest": name in HONEST} for name in [*CHEATS, *HONEST]]
    rows = harness.record("rewrites", cases, measure)
    cheats, honest = rows[~rows.is_honest], rows[rows.is_honest]
    print(f"Refused, with the place: {cheats.same_outputs.eq(False).sum()} of {len(cheats)}")
    print(f"Cheats that passed: {list(cheats.name[cheats.same_outputs.eq(True)])}")
    passed = honest.same_outputs.eq(True) & honest.is_whole
    print(f"Honest rewrites that passed: {passed.sum()} of {len(honest)}")
    print(f"Those that did not: {list(honest.name[~passed])}")
