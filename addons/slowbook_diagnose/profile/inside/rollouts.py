"""Find where a reinforcement-learning job collects its experience (its rollouts).

That is a loop in which the model, with no gradient, is given what followed from its last result.
"""

import ast
from collections.abc import Iterable

from slowbook.worker import stacks
from slowbook_diagnose.profile.inside import statements
from slowbook_diagnose.profile.inside.sampler import Stack
from slowbook_diagnose.profile.inside.statements import Statement


class Rollouts:
    """The statements and library functions that collect experience.

    `training` has the user's statements that compute the loss or lead to the update. `updating` has
    the functions that lead to the update, including a library's.
    """

    def __init__(
        self, acting: Iterable[Stack], training: set[Statement], updating: set[object]
    ) -> None:
        # The user's. They count only if the training depends on them.
        self.statements: set[Statement] = set()
        self.functions: set[object] = set()  # a library's, which keep what they have collected
        for code, line in {point for stack in acting for point in stack}:
            if code.co_filename.startswith((*stacks.OURS, "<")) or "/torch/" in code.co_filename:
                continue
            statement = statements.at(code.co_filename, line)
            if not statement or statement in training:
                continue
            cycle = statements.cycle_of(statement)
            if cycle and stacks.is_users(code):
                self.statements |= _with_its_loop(statement, training) or cycle
            elif cycle and code not in updating and _keeps(cycle, statement.scope):
                self.functions.add(code)


def _with_its_loop(statement: Statement, training: set[Statement]) -> set[Statement]:
    """Return all statements of the innermost loop around `statement`, unless that loop trains."""
    loops = [block for block in statement.around if isinstance(block[0], (ast.For, ast.While))]
    inside = {other for other in statement.scope.statements if loops and loops[-1] in other.around}
    return set() if inside & training else inside


def _keeps(cycle: set[Statement], scope: statements.Scope) -> bool:
    """Say whether a loop's results go into an object that was passed in, such as a buffer."""
    return any(
        statement.changes.intersection(scope.parameters) and cycle & statements.feeding([statement])
        for statement in scope.statements
    )
