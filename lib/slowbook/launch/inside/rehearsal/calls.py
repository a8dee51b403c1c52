"""The calls that are written into the user's code. As they stand here, they change nothing.

Each takes the number of its site first. A process that is sent such code gets these.
"""

import builtins
import operator
from typing import Any

VARIABLE = "SLOWBOOK_REHEARSING"
OPERATORS = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}


def name_of(call: str) -> str:
    return "__slowbook_{}__".format(call)


class Calls:
    def install(self) -> None:
        # One name for each: Dynamo takes a function from the builtins, but no other object.
        for call in ("over", "turns", "compare", "remainder", "branch", "enter", "leave", "adding"):
            setattr(builtins, name_of(call), getattr(self, call))

    def over(self, site: int, iterable: Any) -> Any:
        """Return what a `for` loop is to iterate."""
        return iterable

    def turns(self, site: int) -> Any:
        """Return an item for each turn that a `while` loop may take."""
        return range(1 << 62)

    def compare(self, site: int, how: str, left: Any, right: Any) -> Any:
        return OPERATORS[how](left, right)

    def remainder(self, site: int, value: Any, modulus: Any) -> Any:
        """The left side of that comparison."""
        return value % modulus

    def branch(self, site: int, condition: Any) -> Any:
        return condition

    def enter(self, site: int) -> None:
        """Around a branch on a remainder, with `leave`."""

    def leave(self, site: int) -> None:
        pass

    def adding(self, site: int, amount: Any, owner: Any = None) -> Any:
        """The right side of `step += 1`, or of `owner.step += 1`."""
        return amount
