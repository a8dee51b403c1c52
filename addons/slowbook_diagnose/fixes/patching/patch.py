"""A patch: edits to the user's files, and flags for their command. Nothing is saved."""

import difflib
import io
import itertools
import re
from pathlib import Path
from typing import Any

import libcst as cst
from libcst import matchers

from slowbook.records.location import CELL, Location
from slowbook_diagnose.cells.inside.copied import BEFORE_THE_FUNCTION
from slowbook_diagnose.fixes.patching import Unwritable, live
from slowbook_diagnose.fixes.patching.source import Source
from slowbook_diagnose.profile.inside.recording import Option, Origins
from slowbook_diagnose.scripts import cells
from slowbook_diagnose.scripts.inside.target import JobTarget


class Patch:
    """The source edits and command-line flags that apply one or more fixes."""

    def __init__(self, target: JobTarget, origins: Origins, run_folder: Path) -> None:
        self.origins, self.flags = origins, list[str]()
        self._target, self._folder = target, Path(target.folder).resolve()
        self._run_folder, self._sources = run_folder.resolve(), dict[Path, Source]()

    def source(self, at: Location | None = None) -> Source:
        """Return the editable source of a line's file, or of the script that is run."""
        path = (self._folder / (at.path if at else self._target.path)).resolve()
        if self._target.cells is not None and (not at or _is_of(at, self._target)):
            return self._cell(int(at.path.partition(CELL)[2] or 0) if at else self._first_cell())
        # A cell that is run as a script has that folder to itself.
        is_ours = path.is_relative_to(self._run_folder) and path.parent != self._folder
        if is_ours or not (path.suffix == ".py" and path.is_file()):
            raise Unwritable("that line is not in a Python file of yours")
        if not path.is_relative_to(self._folder):
            raise Unwritable(f"{path.name} is outside the working folder")
        if path not in self._sources:
            self._sources[path] = Source(path)
        return self._sources[path]

    def calls(self, at: Location | None, name: str) -> list["SourceCall"]:
        """Return the calls on the source line `at` whose function matches the regex `name`."""
        nodes = self.source(at).calls(at.line, name) if at else []
        return [SourceCall(self, self.source(at), node) for node in nodes]

    def call(self, at: Location | None, name: str) -> "SourceCall":
        """Return the innermost call on line `at` that matches `name`, or raise Unwritable."""
        for call in self.calls(at, name):
            return call
        raise Unwritable("that call is made by other code than yours, or under another name")

    def pass_flag(self, names: str, now: Any, value: Any) -> bool:
        """Set a value through the job's own command-line flag. Return whether that was possible.

        Exactly one of the job's options must match the regex `names` and fit the current value
        `now`.
        """
        named = [option for option in self.origins.options if re.fullmatch(names, option.name)]
        named = [argument for argument in named if argument.sets in (None, repr(value))]
        options = [
            argument for argument in named if argument.value == now or not (argument.value or now)
        ]
        # One that is not given may get its value later, from a default of the job's own.
        options = options or [argument for argument in named if argument.value is None]
        # A flag may have a twin, such as --no-shuffle, for the same setting.
        are_twins = len({option.name for option in options}) == 1 and options[0].flag[-1] != "="
        if (
            not (len(options) == 1 or are_twins)
            or self._target.function
            or self._target.cells is not None
        ):
            return False
        self.flags += _words(options[0], value)
        return True

    def set_for_trainer(self, kind: str, name: str, now: Any, value: Any) -> None:
        """Change a trainer's setting. `kind` is "TrainingArguments", or "Trainer" for Lightning."""
        made_at = self.origins.settings.get(kind)
        if kind == "TrainingArguments" and made_at and self.has_run(made_at):
            source, statement, owner = self.assignment([made_at])  # its Trainer holds this object
            source.add_after(statement, f"{owner}.{name} = {value!r}")
        elif not self.pass_flag(name, now, value):
            self.call(made_at, rf"\w*{kind}|\w+Config").set(name, now, value)

    def add_after_models(self, code: str) -> None:
        """Insert a line of code after the statement that creates each of the job's models.

        In `code`, {} is the model's variable name.
        """
        if not self.origins.models:
            raise Unwritable("no model was seen")
        for lines in self.origins.models:
            source, statement, name = self.assignment(lines)
            if "torch." in code:
                source.need_import("torch")
            source.add_after(statement, code.format(name))

    def unused_name(self, source: Source, wanted: str) -> str:
        """Return `wanted` as a new variable name, with a number added if it is already in use."""
        names = (wanted + (f"_{number}" if number > 1 else "") for number in itertools.count(1))
        in_the_kernel = self._target.copy.names if self._target.copy else []
        texts = "\n".join([*(self._target.cells or ()), *in_the_kernel])
        return next(n for n in names if not (source.uses(n) or re.search(rf"\b{n}\b", texts)))

    def sources(self) -> dict[str, bytes]:
        """Return the edited text of each changed file, by path."""
        edited = {path: source.edited() for path, source in self._sources.items()}
        return {str(p): text for p, text in edited.items() if text != self._sources[p].original}

    def diff(self, context: int = 3) -> bytes:
        """Return the patch as a diff that `git apply` takes in the job's folder."""
        lines: list[bytes] = []
        for path, edited in (item for item in self.sources().items() if CELL not in item[0]):
            name = bytes(Path(path).relative_to(self._folder)) + b"\t" * (" " in path)
            before = io.BytesIO(self._sources[Path(path)].original).readlines()
            after = io.BytesIO(edited).readlines()
            lines += difflib.diff_bytes(
                difflib.unified_diff, before, after, b"a/" + name, b"b/" + name, n=context
            )
        unfinished = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + unfinished for line in lines)

    def cells(self) -> dict[int, tuple[str, str]]:
        """Return each cell that is changed, by its number: as the user wrote it, and as edited."""
        edited = {int(p.partition(CELL)[2]): t for p, t in self.sources().items() if CELL in p}
        original_cells = cells.read(self._target.path).cells if edited else []
        python = self._target.cells or []
        return {
            n: (
                original_cells[n - 1].source,
                cells.with_its_magics(original_cells[n - 1].source, python[n - 1], text.decode()),
            )
            for n, text in sorted(edited.items())
        }

    def has_run(self, at: Location | None) -> bool:
        """Say whether `at` is a top-level line in a cell that the live notebook has already run."""
        if not (self._target.copy and at and at.function == "<module>" and CELL in at.path):
            return False
        return int(at.path.partition(CELL)[2]) != self._diagnosed_cell

    def for_trials(self) -> dict[str, bytes]:
        """Return the patched source that trials should run, by the path of each file or cell.

        For a running notebook, edits to earlier cells become statements that run just before the
        measured cell or function, as in `code`.
        """
        texts, target = self.sources(), self._target
        if not target.copy:
            return texts
        earlier = self._earlier_statements().encode()
        if target.function:
            return texts | {f"{target.path}{BEFORE_THE_FUNCTION}": earlier}
        cell = self._cell(self._diagnosed_cell)
        files = {path: text for path, text in texts.items() if CELL not in path}
        return files | {str(cell.path): earlier + cell.edited()}

    def code(self) -> str:
        """Return the whole fix as one cell for a running notebook, if it changes any cell."""
        if not (self._target.copy and (changed := self.cells())):
            return ""
        number, cell_source = self._diagnosed_cell, ""
        if number:
            as_it_was = cells.read(self._target.path).cells[number - 1].source
            cell_source = changed[number][1] if number in changed else as_it_was
        return (self._earlier_statements() + "\n" + cell_source.strip("\n")).strip("\n")

    @property
    def _diagnosed_cell(self) -> int:
        """The number of the notebook cell being diagnosed, or 0 if a function is diagnosed."""
        return 0 if self._target.function else len(self._target.cells or ())

    def _earlier_statements(self) -> str:
        """Return code that applies the edits to earlier notebook cells without rerunning them."""
        numbered = {
            int(str(p).partition(CELL)[2] or 0): source for p, source in self._sources.items()
        }
        return "".join(
            f"{statement}\n"
            for number, cell in sorted(numbered.items())
            if number not in (0, self._diagnosed_cell)
            for statement in live.statements_to_run(cell.original.decode(), cell.edited().decode())
        )

    def _first_cell(self) -> int:
        """Return the number of the notebook cell in which to insert set-up code for a fix."""
        texts = self._target.cells or []
        if self._target.copy and self._target.function:
            raise Unwritable("it belongs in a cell that you run before that function")
        importing = (
            n for n, text in enumerate(texts, 1) if re.search(r"import.* torch|from torch", text)
        )
        return len(texts) if self._target.copy else next(importing, 1)

    def _cell(self, number: int) -> Source:
        """Return the editable source of a notebook's cell."""
        path, texts = Path(f"{self._target.path}{CELL}{number}").resolve(), self._target.cells or []
        earlier, copy = "\n".join(texts[: number - 1]), self._target.copy
        if not (0 < number <= len(texts) and texts[number - 1].strip()):
            raise Unwritable("that line is not in a cell of this notebook")
        if path not in self._sources:
            if copy:
                earlier = "import torch" if "torch" in copy.names else ""
            self._sources[path] = Source(path, texts[number - 1], earlier)
        return self._sources[path]

    def assignment(self, lines: list[Location]) -> tuple[Source, cst.CSTNode, str]:
        """Find the first of `lines` that assigns to a variable or attribute, or raise Unwritable.

        Return the editable source, the statement and the name that is assigned.
        """
        named = matchers.Name() | matchers.Attribute()
        assigning = matchers.Assign([matchers.AssignTarget(named)]) | matchers.AnnAssign(named)
        for at in lines:
            source = self.source(at)
            statement = source.statement(at.line)
            first: Any = statement.body[0]
            if matchers.matches(first, assigning):
                target = first.targets[0].target if hasattr(first, "targets") else first.target
                return source, statement, source.text(target)
        raise Unwritable("the model is not given a name where it is made")


class SourceCall:
    """One call in the user's source."""

    def __init__(self, patch: Patch, source: Source, node: cst.Call) -> None:
        self._patch, self.source, self.node = patch, source, node

    @property
    def unpacks(self) -> bool:
        """Whether the call has `*args` or `**kwargs`."""
        return any(argument.star for argument in self.node.args)

    @property
    def gives_several_results(self) -> bool:
        """Whether the call's result is immediately indexed or unpacked."""
        owner = next(self.source.around(self.node))
        if isinstance(owner, cst.Assign):
            return isinstance(owner.targets[0].target, cst.Tuple)
        return isinstance(owner, cst.Subscript) and len(self.node.args) >= 3

    def named(self, name: str, position: int, replace: bool = True) -> str:
        """Return a variable that holds an argument, adding an assignment if it is an expression."""
        given = self._argument(name, position)
        if given is None:
            raise Unwritable(f"that call's {name} comes from elsewhere")
        code = self.source.text(given.value)
        if all(part.isidentifier() for part in code.split(".")):
            return code
        kinds = cst.SimpleStatementLine | cst.For | cst.While | cst.Lambda | cst.BaseComp | cst.If
        statement = next(node for node in self.source.around(self.node) if isinstance(node, kinds))
        if not isinstance(statement, cst.SimpleStatementLine | cst.For):
            raise Unwritable(f"that call's {name} cannot be given a name there")
        variable = self._patch.unused_name(self.source, name)
        self.source.add_before(statement, f"{variable} = {code}", is_indented=True)
        if replace:
            self.source.replace(given.value, variable)
        return variable

    def code(self, name: str, position: int | None = None) -> str | None:
        """Return the source text of one of the call's arguments, or None if it is not passed."""
        given = self._argument(name, position)
        return self.source.text(given.value) if given else None

    def set(self, name: str, now: Any, value: Any, position: int | None = None) -> None:
        """Change a call argument's value at its origin: a literal, a constant or a job's flag."""
        given = self._argument(name, position)
        code = self.source.quoted(value) if isinstance(value, str) else repr(value)
        written = self.source.text(given.value) if given else ""
        is_a_name = re.fullmatch(r"[A-Za-z_][\w.\[\]'\"]*", written)
        if not (given and is_a_name) or self._is_literal(given.value):
            self.write(name, code, position)
            return
        constant = self.source.constant(written) if written.isidentifier() else None
        if constant and self._is_literal(constant):
            self.source.replace(constant, code)
        elif not self._patch.pass_flag(re.findall(r"\w+", written)[-1] + f"|{name}", now, value):
            raise Unwritable(f"{name} comes from {written}, which is what to set")

    def write(self, name: str, code: str, position: int | None = None) -> None:
        """Set a call's argument to the source text `code`, adding the argument if it is missing."""
        unpacked = [argument for argument in self.node.args if argument.star == "**"]
        if given := self._argument(name, position):
            self.source.replace(given.value, code)
        elif unpacked:  # it may hold that name too, if only on another machine
            self.source.add_to_unpacked(unpacked[-1].value, name, code)
        else:
            self.source.add_argument(self.node, name, code)

    def _argument(self, name: str, position: int | None) -> cst.Arg | None:
        """Return the argument with this keyword or position, if it is given."""
        for place, argument in enumerate(self.node.args):
            if (
                argument.keyword.value == name
                if argument.keyword
                else place == position and not argument.star
            ):
                return argument
        return None

    def _is_literal(self, node: cst.CSTNode) -> bool:
        """Say whether a node is a literal number, string, bool or None."""
        is_a_word = self.source.text(node) in ("True", "False", "None")
        return is_a_word or isinstance(node, cst.BaseNumber | cst.SimpleString)


def _is_of(line: Location, notebook: JobTarget) -> bool:
    """Say whether a line belongs to this notebook."""
    return Path(line.path.partition(CELL)[0]).resolve() == Path(notebook.path).resolve()


def _words(option: Option, value: Any) -> list[str]:
    """Return the command-line words that set an option to a value."""
    if option.flag.endswith("="):  # Hydra's
        return [f"{option.flag}{value}"]
    return [option.flag] if option.sets else [option.flag, str(value)]
