"""The source of a running notebook's cells, by the execution number [n] shown beside each."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType
from typing import Any

from IPython import get_ipython

from slowbook_diagnose.cells.inside.copied import Line, nested_code
from slowbook_diagnose.scripts.cells import as_python


class History:
    """The executed cells and the variables of the running Jupyter kernel.

    `used` collects the numbers of the cells in which a definition or a line was looked up.
    """

    def __init__(self) -> None:
        self._shell = get_ipython()
        self.cells: list[str] = self._shell.history_manager.input_hist_raw if self._shell else [""]
        self.variables: dict[str, Any] = self._shell.user_ns if self._shell else {}
        self.used: set[int] = set()

    def is_the_users(self, name: str) -> bool:
        """Say whether a notebook variable exists and is the user's, not one of IPython's own."""
        hidden = self._shell.user_ns_hidden
        return name in self.variables and hidden.get(name, self) is not self.variables[name]

    def place_of(self, code: CodeType) -> tuple[int, str, int] | None:
        """Find the notebook cell that defined a code object, or return None.

        Return the cell's number, the qualified name and the index among functions of that name: the
        arguments for `code_of`. Each front end names a cell's file in its own way, so the cell is
        found by its text.
        """
        text = "".join(linecache.getlines(code.co_filename))
        if not (number := self._numbers.get(text.strip())):
            return None
        # IPython drops a cell's leading blank lines, so match line numbers in IPython's text.
        with suppress(SyntaxError, ValueError):
            whole = compile(text, "", "exec")
            namesakes = [
                inner for inner in nested_code(whole) if inner.co_qualname == code.co_qualname
            ]
            marks = [
                (namesake.co_firstlineno, namesake.co_names, namesake.co_varnames)
                for namesake in namesakes
            ]
            place = marks.index((code.co_firstlineno, code.co_names, code.co_varnames))
            self.used.add(number)
            return number, code.co_qualname, place
        return None

    def assignment(self, name: str) -> tuple[Line, set[str]]:
        """Return the latest notebook line that assigns `name`, and the names that the line reads.

        An assignment that also reads `name`, such as `x = x.cuda()`, does not count.
        """
        for number, statement in self._statements:
            is_assigning = isinstance(statement, ast.Assign | ast.AnnAssign)
            stored, read = names_in(statement, ast.Store), names_in(statement, ast.Load)
            if is_assigning and name in stored and name not in read:
                self.used.add(number)
                return (number, statement.lineno), read
        return None, set()

    def call(self, function: str) -> Line:
        """Return the cell and line number of the latest top-level call to the named function."""
        for number, statement in self._statements:
            called = getattr(getattr(statement, "value", None), "func", None)
            if getattr(called, "attr", getattr(called, "id", None)) == function:
                self.used.add(number)
                return number, statement.lineno
        return None

    @cached_property
    def _numbers(self) -> dict[str, int]:
        """Each cell's latest execution number, keyed by its source as IPython translated it."""
        cells = self._shell.history_manager.input_hist_parsed if self._shell else []
        return {text.strip(): number for number, text in enumerate(cells) if text.strip()}

    @cached_property
    def _statements(self) -> list[tuple[int, ast.stmt]]:
        """Every cell's top-level statements, the latest first."""
        return list(self._each_statement())[::-1]

    def _each_statement(self) -> Iterator[tuple[int, ast.stmt]]:
        """Yield each top-level statement with its cell's number."""
        for number, cell in enumerate(self.cells):
            with suppress(SyntaxError, ValueError):
                yield from ((number, statement) for statement in ast.parse(as_python(cell)).body)


def names_in(node: ast.AST, use: type) -> set[str]:
    """Return the names that a syntax tree loads or stores, as `use` says."""
    names = (child for child in ast.walk(node) if isinstance(child, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, use)}
