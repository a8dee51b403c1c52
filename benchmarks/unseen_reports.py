"""`slowbook diagnose` on twelve scripts after public reports, which its rules were not fitted to.

Its ledger is their first result. Once a rule is mended for one of them, new ones are needed.
"""

import re
import shutil

import harness

SCRIPTS = harness.HERE / "unseen"
# The cause, and a text of each line at which it may be placed. Both are model-labelled.
ANSWERS = {
    "voxels.py": ("repeated_work", "positions(volume)", "angles", "table", "def forward"),
    "translate.py": ("repeated_work", "model.decoder("),
    "masks.py": ("small_operators", "scores[row", "for row"),
    "cloze.py": ("unused_work", "decoder(states)"),
    "slices.py": ("input", "ends = "),
    "perceptual.py": ("repeated_work", "network = ", "load_state_dict", "nn.Conv2d(a, b"),
    "averaged.py": ("bookkeeping", "kept.lerp_"),
    "census.py": ("validation", "guesses = ", "accuracy()"),
    "mentions.py": ("input", "hot = "),
    "arrays.py": ("input", "np.load"),
    "curves.py": ("growth", ".append(", "ranked = "),
    "annotations.py": ("startup", "boxes_of(", "tree"),
}


def measure(script: str) -> harness.Row:
    shutil.copy(SCRIPTS / script, script)
    finding, seconds = harness.examined(script)
    causes = [{name: c[name] for name in ("kind", "where", "share")} for c in finding["causes"]]
    kind, *texts = ANSWERS[script]
    number = re.search(r":(\d+)", causes[0]["where"] or "") if causes else None
    line = (SCRIPTS / script).read_text().splitlines()[int(number[1]) - 1] if number else ""
    return {
        "seconds": seconds,
        "causes": causes,
        "has_the_cause": bool(causes) and causes[0]["kind"] == kind,
        "has_the_line": any(text in line for text in texts),
    }


if __name__ == "__main__":
    rows = harness.record("unseen_reports", [{"script": name} for name in ANSWERS], measure)
    print(rows.drop(columns=["code", "causes"]))
    print(f"First cause right: {rows.has_the_cause.sum()} of {len(rows)}")
    print(f"With its line: {(rows.has_the_cause & rows.has_the_line).sum()}")
    print(f"The line, under any cause: {rows.has_the_line.sum()}")
