"""One of the user's files, parsed by libcst, with the edits that are to be made to it.

Edits replace spans of the original text, so all else stays as it was, byte for byte.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import libcst as cst
from libcst import matchers
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

from slowbook_diagnose.fixes.patching import Unwritable


class Source:
    """An editable file or cell. For a cell, pass its text and the code that ran before it."""

    def __init__(self, path: Path, cell: str | None = None, earlier: str = "") -> None:
        self.path, self.original = path, path.read_bytes() if cell is None else cell.encode()
        self._is_a_cell, self._earlier = cell is not None, earlier.splitlines()
        try:
            wrapper = MetadataWrapper(cst.parse_module(self.original))
        except (cst.ParserSyntaxError, SyntaxError, ValueError) as error:
            raise Unwritable(f"{path.name} could not be parsed") from error
        self.module, self._text = wrapper.module, self.original.decode(wrapper.module.encoding)
        self._places = wrapper.resolve(PositionProvider)
        self._parents = wrapper.resolve(ParentNodeProvider)
        ends = (newline.end() for newline in re.finditer(r"\r\n|\r|\n", self._text))
        self._line_starts = [0, *ends, len(self._text)]
        self._edits: list[tuple[int, int, str]] = []

    def edited(self) -> bytes:
        """Return the text with all edits applied, or raise Unwritable if they conflict."""
        parts, done = [], 0
        for start, end, new in sorted(dict.fromkeys(self._edits), key=lambda edit: edit[:2]):
            if start < done:
                raise Unwritable("two fixes would change the same words")
            parts += [self._text[done:start], new.replace("\n", self.module.default_newline)]
            done = end
        text = "".join([*parts, self._text[done:]])
        try:
            cst.parse_module(text)
        except cst.ParserSyntaxError as error:
            raise Unwritable("the change does not fit how that line is written") from error
        return text.encode(self.module.encoding)

    def calls(self, line: int | None, name: str) -> list[cst.Call]:
        """Return the calls whose function matches the regex `name`, the innermost first.

        Only calls on `line` are returned, unless `line` is None.
        """
        nodes = [
            node
            for node, place in self._places.items()
            if isinstance(node, cst.Call)
            if line is None or place.start.line <= line <= place.end.line
            if re.search(rf"(^|\.)({name})$", self.text(node.func))
        ]
        return sorted(nodes, key=lambda node: len(self.text(node)))

    def statement(self, line: int) -> cst.SimpleStatementLine:
        """Return the simple statement on a line."""
        for node, place in self._places.items():
            is_there = place.start.line <= line <= place.end.line
            if is_there and isinstance(node, cst.SimpleStatementLine):
                return node
        raise Unwritable(f"{self.path.name}:{line} is not a statement of its own")

    def around(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """Yield the syntax nodes that enclose `node`, the innermost first."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def text(self, node: cst.CSTNode) -> str:
        """Return a node's original text."""
        return self._text[slice(*self._span(node))]

    def line(self, node: cst.CSTNode) -> int:
        """Return a node's first line number."""
        return self._places[node].start.line

    def uses(self, name: str) -> int:
        """Count how often a name appears in the file."""
        return len(matchers.findall(self.module, matchers.Name(name)))

    def constant(self, name: str) -> cst.BaseExpression | None:
        """Return the expression assigned to a variable that is assigned once and used once.

        Return None for any other variable, and always in a notebook cell.
        """
        target = matchers.Name(name)
        assigning = matchers.Assign([matchers.AssignTarget(target)]) | matchers.AnnAssign(target)
        assignments = matchers.findall(self.module, assigning)
        keywords = matchers.findall(self.module, matchers.Arg(keyword=target))
        is_its_own = len(assignments) == 1 and self.uses(name) - len(keywords) == 2
        return (
            getattr(assignments[0], "value", None) if is_its_own and not self._is_a_cell else None
        )

    def quoted(self, text: str) -> str:
        """Put a text in the kind of quotes that the file mostly uses."""
        mark = "'" if self._text.count("'") > self._text.count('"') else '"'
        return f"{mark}{text}{mark}"

    def replace(self, node: cst.CSTNode, code: str) -> None:
        """Record an edit that replaces a syntax node's source text with `code`."""
        self._edits.append((*self._span(node), code))

    def assign_again(self, target: str, code: str) -> bool:
        """Replace with `code` the value of each assignment whose left side matches `target`.

        `target` is a regex. Return whether any assignment matched.
        """
        assignments = [
            node
            for node in self._places
            if isinstance(node, cst.Assign)
            and re.fullmatch(target, self.text(node.targets[0].target))
        ]
        for node in assignments:
            self.replace(node.value, code)
        return bool(assignments)

    def add_argument(self, call: cst.Call, name: str, code: str) -> None:
        """Add a keyword argument to a call, following the call's layout."""
        named = next((argument for argument in call.args if argument.keyword), None)
        equals = self.module.code_for_node(named.equal) if named else "="  # type: ignore[arg-type]
        new = f"{name}{equals}{code}"
        if not call.args:
            self._insert(self._span(call)[1] - 1, new)
            return
        last, (start, end) = call.args[-1], self._span(call.args[-1])
        place = self._places[last]
        if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
            self._insert(start, "(")
            self._insert(end, ")")
        opening = self._text[self._line_starts[place.start.line - 1] : start]
        if opening.strip():
            self._insert(end, f", {new}")
        elif isinstance(last.comma, cst.Comma) and self._places[call].end.line > place.end.line:
            self._insert(self._line_starts[place.end.line], f"{opening}{new},\n")
        else:
            self._insert(end, f",\n{opening}{new}")

    def add_to_unpacked(self, mapping: cst.CSTNode, name: str, code: str) -> None:
        """Turn **options into **{**options, "name": code}."""
        start, end = self._span(mapping)
        self._insert(start, "{**")
        self._edits = [edit for edit in self._edits if edit != (end, end, "}")]
        self._insert(end, f", {self.quoted(name)}: {code}")
        self._insert(end, "}")

    def add_before(self, statement: cst.CSTNode, code: str, is_indented: bool = False) -> None:
        """Insert code before a statement. With `is_indented`, only its first line is indented."""
        indent = self._indent(statement)
        code = indent + code if is_indented else textwrap.indent(code, indent)
        self._insert(self._lines(statement)[0], code.replace("\r\n", "\n") + "\n")

    def remove(self, statement: cst.CSTNode) -> None:
        """Delete a statement's lines."""
        self._edits.append((*self._lines(statement), ""))

    def add_after(self, statement: cst.CSTNode, code: str) -> None:
        """Insert code after a statement, with the same indentation."""
        end = self._lines(statement)[1]
        is_unfinished = not self._text[:end].endswith(("\n", "\r"))
        self._insert(
            end,
            ("\n" if is_unfinished else "") + textwrap.indent(code, self._indent(statement)) + "\n",
        )

    def add_after_imports(self, code: str) -> None:
        """Insert code after the block of imports that includes torch."""
        imports = self._imports()
        of_torch = [
            imported for imported in imports if re.search(r"\btorch\b", self.text(imported))
        ]
        if not imports and self._is_a_cell:
            if code.startswith("torch."):
                self.need_import("torch")
            return self.add_before(self.module.body[0], code)
        if not imports:
            raise Unwritable(f"{self.path.name} has no imports for the line to follow")
        last, body = (of_torch or imports)[0], list[cst.CSTNode](self.module.body)
        for later in body[body.index(last) + 1 :]:
            if later not in imports:
                break
            last = later
        if code.startswith("torch.") and not self._has_imported("torch"):
            self.add_after(last, "import torch")
        self.add_after(last, code)

    def need_import(self, name: str) -> None:
        """Add `import name`, unless the module is already imported."""
        if not self._has_imported(name):
            ordinary = [
                imported for imported in self._imports() if "__future__" not in self.text(imported)
            ]
            ordinary = ordinary or list[cst.CSTNode](self.module.body if self._is_a_cell else ())
            if not ordinary:
                raise Unwritable(f"{self.path.name} does not import {name}")
            self.add_before(ordinary[0], f"import {name}")

    def remove_import(self, name: str, uses: int) -> None:
        """Remove `import name`, if the module has no uses besides the `uses` being deleted."""
        for imported in () if self._is_a_cell else self._imports():  # another cell may use it
            if self.text(imported) == f"import {name}" and self.uses(name) == uses + 1:
                self.remove(imported)

    def remove_calls(self, calls: list[cst.Call]) -> None:
        """Remove the statements that consist only of `calls`, and any `if` that is left empty."""
        doomed: list[cst.CSTNode] = []
        for call in calls:
            expression, line, *_ = self.around(call)
            if not isinstance(expression, cst.Expr):
                raise Unwritable("the result of that call is used")
            if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
                doomed.append(line)
            else:
                self.replace(call, "pass")
        while doomed:
            block, owner, *_ = [*self.around(doomed[0]), None]
            body = list(getattr(block, "body", ()))
            in_body = [statement for statement in doomed if statement in body]
            doomed = [statement for statement in doomed if statement not in in_body]
            if len(in_body) == len(body) and self._is_plain_if(owner):
                doomed.append(owner)
                continue
            for statement in in_body:
                placeholder = (
                    f"{self._indent(statement)}pass\n"
                    if in_body == body and statement is in_body[0]
                    else ""
                )
                self._edits.append((*self._lines(statement), placeholder))

    def _is_plain_if(self, node: cst.CSTNode | None) -> bool:
        """Say whether a node is an `if` with no `else`, whose test has no side effects."""
        if not (isinstance(node, cst.If) and self.text(node).startswith("if")) or node.orelse:
            return False
        return "(" not in self.text(node.test).replace("is_available()", "")

    def _imports(self) -> list[cst.CSTNode]:
        """Return the file's top-level import statements."""
        importing = matchers.SimpleStatementLine([matchers.Import() | matchers.ImportFrom()])
        return [
            statement for statement in self.module.body if matchers.matches(statement, importing)
        ]

    def _has_imported(self, name: str) -> bool:
        """Say whether this file, or an earlier cell, imports the module under its own name."""
        binding = re.compile(rf"^import (.*, *)?{name}(\.[\w.]+)? *(,|$)")
        return any(map(binding.search, [*map(self.text, self._imports()), *self._earlier]))

    def _span(self, node: cst.CSTNode) -> tuple[int, int]:
        """Return the character offsets in the source at which a syntax node starts and ends."""
        start, end = self._places[node].start, self._places[node].end
        starts = self._line_starts
        return starts[start.line - 1] + start.column, starts[end.line - 1] + end.column

    def _lines(self, node: cst.CSTNode) -> tuple[int, int]:
        """Return the start and end character offsets of the whole lines that hold a syntax node."""
        place = self._places[node]
        return self._line_starts[place.start.line - 1], self._line_starts[place.end.line]

    def _indent(self, node: cst.CSTNode) -> str:
        """Return the whitespace before a statement."""
        return self._text[self._lines(node)[0] : self._span(node)[0]]

    def _insert(self, offset: int, code: str) -> None:
        """Insert code at an offset of the original text."""
        self._edits.append((offset, offset, code))
