"""Compare the numbers that two runs printed, whatever the words around them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

# Digits within a word, a path, a date or a time of day are no number.
_NUMBER = re.compile(
    r"(?<![\w.])(?<!\d[:-])[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?(?![\d.]\d|\d|[:-]\d)"
)
_STYLE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


class PrintedLine(NamedTuple):
    step: int
    text: str
    numbers: list[str]


Table = dict[
    tuple[str, int], list[PrintedLine]
]  # the lines that have the same words and as many numbers


def group_lines(printed: Sequence[Sequence], before_step: float) -> Table:
    """Group the lines that a job printed before `before_step` by their wording.

    Lines in a group have the same words and the same count of numbers. Lines with no number are
    left out.
    """
    groups: Table = defaultdict(list)
    for step, text in printed:
        text = _STYLE.sub("", text).strip()
        if step < before_step and (numbers := _NUMBER.findall(text)):
            words = " ".join(re.findall(r"[^\W\d_]+", _NUMBER.sub(" ", text)))
            groups[words, len(numbers)].append(PrintedLine(step, text, numbers))
    return groups


def differences(
    original: Table,
    changed: Table,
    repeated: Callable[[], Table],
    perturbed: Table,
    margin: float,
    allowed_share: float,
    is_exact: bool,
) -> Iterator[tuple[int, str]]:
    """Yield the step and a description of each difference in the numbers that two runs printed.

    Extra lines in the changed run do not count. A number that differs in a repeat of the original,
    such as a time, is left out. Any other may differ by `margin` times what rounding does to it, by
    `allowed_share` of its size, and by one in its last digit. If the weights agree exactly, a whole
    number must agree exactly too.
    """
    new = [key for key in changed if key not in original]
    for key, lines in original.items():
        reworded = [n for n in new if (n[1], len(changed[n])) == (key[1], len(lines))]
        if key not in changed and reworded:
            new.remove(reworded[0])
        others = changed.get(key if key in changed or not reworded else reworded[0], [])
        if [line.numbers for line in lines] == [line.numbers for line in others]:
            continue
        again = repeated().get(key, [])
        if len(again) != len(lines):
            continue
        values, noisy = _values(lines), perturbed.get(key, lines)
        is_steady = (values == _values(again)).all(axis=0)
        if not is_steady.any() or len(noisy) != len(lines):
            continue
        if len(others) != len(lines):
            times = f"{len(others):,} times, not {len(lines):,}"
            yield lines[0].step, f"it prints lines like “{lines[0].text}” {times}"
            continue
        digits = np.array([[_last_digit(n, is_exact) for n in line.numbers] for line in lines])
        noise = np.maximum.accumulate(abs(values - _values(noisy)))
        allowed = margin * noise + allowed_share * abs(values) + 1.001 * digits
        beyond = (abs(values - _values(others)) > allowed) & is_steady
        for row in np.flatnonzero(beyond.any(axis=1))[:1]:
            yield lines[row].step, f"it prints “{others[row].text}”, not “{lines[row].text}”"


def _values(lines: list[PrintedLine]) -> np.ndarray:
    """Return the numbers in a job's printed lines as an array, with a row for each line."""
    return np.array([line.numbers for line in lines], dtype=float)


def _last_digit(number: str, is_exact: bool) -> float:
    """Return the value of one unit in a printed number's last digit."""
    exponent = int(Decimal(number).as_tuple().exponent)
    return 0.0 if is_exact and exponent == 0 else float(f"1e{exponent}")
