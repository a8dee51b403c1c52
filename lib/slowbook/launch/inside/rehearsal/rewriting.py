"""Write calls into the user's code as Python compiles it: at loops, comparisons and counters."""

import ast
import hashlib
import re
from typing import Any, Dict, Iterator, List, NamedTuple, Sequence, Set

from ....records.location import Location
from ....worker import patching, stacks
from .calls import OPERATORS, name_of

# These compile Python's bytecode themselves, and would refuse our calls.
_COMPILERS = {"numba", "triton", "taichi", "jax", "warp"}
# A sum under a condition, such as a count of bad epochs, need not grow steadily. These do.
_PROGRESS = re.compile(r"step|iter|update|batch|seen|sample|token|frame", re.IGNORECASE)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CONSTANTS = ("Constant", "Num", "Str", "NameConstant")


class Site(NamedTuple):
    where: Location
    name: str = ""  # of a counter
    comparisons: Sequence[int] = ()  # the sites on which an `if` depends
    sides: Sequence[Any] = ()  # its statements for when that is false, and for when it is true


class Rewriter:
    def __init__(self) -> None:
        self.sites: List[Site] = []
        self._definitions: Dict[str, List[ast.AST]] = {}  # functions and constants, by name

    def install(self) -> None:
        patching.wrap("builtins:compile", self._compiling)
        patching.wrap("importlib.machinery:SourceFileLoader.get_code", self._loading)

    def digest(self, statements: Sequence[ast.AST]) -> str:
        """It changes with these statements, and with any function or constant that they name."""
        nodes, named = list(statements), {""}
        for node in nodes:  # grows as names are found
            for name in sorted(names_in([node]) - named):
                named.add(name)
                nodes += self._definitions.get(name, ())
        return hashlib.sha256("".join(map(ast.dump, nodes)).encode()).hexdigest()[:12]

    def _loading(self, get_code: Any, loader: Any, name: str) -> Any:
        if not stacks.is_users_file(loader.path):
            return get_code(loader, name)
        return loader.source_to_code(loader.get_data(loader.path), loader.path)  # not the cached

    def _compiling(
        self, compile_it: Any, source: Any, filename: Any, mode: str, *rest: Any, **options: Any
    ) -> Any:
        flags = rest[0] if rest else options.get("flags", 0)
        is_users = isinstance(filename, str) and filename and stacks.is_users_file(filename)
        if is_users and mode == "exec" and not flags & ast.PyCF_ONLY_AST:
            tree = source
            if not isinstance(tree, ast.AST):
                tree = compile_it(source, filename, mode, ast.PyCF_ONLY_AST)
            if not _COMPILERS & set(_imported(tree)):
                self._note_definitions(tree)
                tree = ast.fix_missing_locations(_Writing(filename, self.sites).visit(_copy(tree)))
                try:
                    return compile_it(tree, filename, mode, *rest, **options)
                except SyntaxError:  # too deeply nested now, or the user's own, which follows
                    pass
        return compile_it(source, filename, mode, *rest, **options)

    def _note_definitions(self, tree: Any) -> None:
        for node in ast.walk(tree):
            if isinstance(node, _FUNCTIONS):
                self._definitions.setdefault(node.name, []).append(node)
        for node in tree.body:
            if isinstance(node, ast.Assign) and not names_in([node.value]):
                for name in names_in(node.targets):
                    self._definitions.setdefault(name, []).append(node)


def names_in(nodes: Sequence[ast.AST], only_assigned: bool = False) -> Set[str]:
    parts: List[Any] = [part for node in nodes for part in ast.walk(node)]
    if only_assigned:
        parts = [part for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]
        parts = [part.value if isinstance(part, ast.Subscript) else part for part in parts]
    return {getattr(part, "id", "") or getattr(part, "attr", "") for part in parts} - {""}


class _Writing(ast.NodeTransformer):
    def __init__(self, path: str, sites: List[Site]) -> None:
        self._path, self._sites, self._function = path, sites, "<module>"
        self._is_conditional = False  # within the innermost loop
        self._compared: List[int] = []  # every comparison's site so far
        self._remainders: Set[int] = set()
        self._flags: Dict[str, List[int]] = {}  # the comparisons whose result each name holds

    def visit_FunctionDef(self, node: Any) -> Any:
        outer, self._function = self._function, node.name
        node.body = self._block(node.body, is_conditional=False)
        self._function = outer
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_For(self, node: Any) -> Any:
        node.body, node.orelse = self._block(node.body, False), self._block(node.orelse, True)
        # While a generator waits at `yield`, the steps that are taken are not its own.
        if not _suspends(node.body):
            node.iter = _call("over", self._site(node), node.iter)
        return node

    def visit_ListComp(self, node: Any) -> Any:
        self.generic_visit(node)
        if not (node.generators[0].is_async or _suspends([node])):
            node.generators[0].iter = _call("over", self._site(node), node.generators[0].iter)
        return node

    def visit_While(self, node: Any) -> Any:
        node.test = self.visit(node.test)
        node.body, node.orelse = self._block(node.body, False), self._block(node.orelse, True)
        if node.orelse or _suspends(node.body):
            return node
        loop = _statement("for __slowbook_turn__ in ():\n    if not None: break")
        loop.iter, loop.body[0].test.operand = _call("turns", self._site(node)), node.test
        loop.body += node.body
        return ast.copy_location(loop, node)

    def visit_Compare(self, node: Any) -> Any:
        self.generic_visit(node)
        how, left = type(node.ops[0]).__name__, node.left
        if node.ops[1:] or how not in OPERATORS:
            return node
        site = self._site(node)
        self._compared.append(site)
        if _is_a_remainder(left):
            self._remainders.add(site)
            left = _call("remainder", site, left.left, left.right)
        return ast.copy_location(_call("compare", site, how, left, node.comparators[0]), node)

    def visit_Assign(self, node: Any) -> Any:
        before = len(self._compared)
        self.generic_visit(node)
        if isinstance(node.targets[0], ast.Name) and self._compared[before:]:
            self._flags[node.targets[0].id] = self._compared[before:]
        return self._with_a_count(node, node.targets[0])

    def visit_NamedExpr(self, node: Any) -> Any:
        return self._with_a_count(self.generic_visit(node), node.target)

    def visit_AugAssign(self, node: Any) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add):
            node.value = self._added(node, node.target, node.value)
        return node

    def _with_a_count(self, node: Any, target: Any) -> Any:
        """For `step = step + 1`."""
        value = node.value
        is_a_sum = isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add)
        if is_a_sum and ast.dump(value.left) == ast.dump(target).replace("Store()", "Load()"):
            value.right = self._added(node, target, value.right)
        return node

    def _added(self, node: Any, target: Any, amount: Any) -> Any:
        name, owner = getattr(target, "id", ""), []
        if isinstance(target, ast.Attribute) and isinstance(target.value, ast.Name):
            name, owner = target.attr, [_statement(target.value.id).value]
        is_steady = type(amount).__name__ in _CONSTANTS and not self._is_conditional
        if name and (is_steady or _PROGRESS.search(name)):
            return _call("adding", self._site(node, name=name), amount, *owner)
        return amount

    def visit_If(self, node: Any) -> Any:
        whole, before = _copy(node), len(self._compared)
        sites = [
            site for name in sorted(names_in([node.test])) for site in self._flags.get(name, ())
        ]
        node.test = self.visit(_with_comparisons(node.test))
        sites += self._compared[before:]
        node.body, node.orelse = self._block(node.body, True), self._block(node.orelse, True)
        if sites:
            sides = [[whole.test, *side] if side else [] for side in (whole.orelse, whole.body)]
            site = self._site(node, comparisons=sites, sides=sides)
            node.test = _call("branch", site, node.test)
            if self._remainders.intersection(sites):
                node.body, node.orelse = _timed(site, node.body), _timed(site, node.orelse)
        return node

    def _block(self, statements: List[Any], is_conditional: bool) -> List[Any]:
        outer, self._is_conditional = self._is_conditional, is_conditional
        visited = [self.visit(each) for each in _with_guards_as_branches(statements)]
        self._is_conditional = outer
        return visited

    def _site(self, node: Any, **facts: Any) -> int:
        self._sites.append(Site(Location(self._path, node.lineno, self._function), **facts))
        return len(self._sites) - 1


def _with_guards_as_branches(statements: List[Any]) -> List[Any]:
    """What follows `if step % 100: continue` is as rare as any branch, so make it the `else`."""
    for place, each in enumerate(statements):
        leaves = isinstance(each, ast.If) and isinstance(each.body[-1], (ast.Continue, ast.Return))
        if leaves and not each.orelse and any(map(_is_a_remainder, ast.walk(each.test))):
            each.orelse = statements[place + 1 :]
            return statements[: place + 1]
    return statements


def _with_comparisons(test: Any) -> Any:
    """In a condition, `step % 100` means `step % 100 != 0`."""
    if isinstance(test, ast.BoolOp):
        test.values = list(map(_with_comparisons, test.values))
    elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test.operand = _with_comparisons(test.operand)
    elif _is_a_remainder(test):
        return ast.copy_location(ast.Compare(test, [ast.NotEq()], [ast.Constant(0)]), test)
    return test


def _timed(site: int, statements: List[Any]) -> List[Any]:
    if not statements or _suspends(statements):
        return statements
    attempt = _statement("try: pass\nfinally: pass")
    attempt.body = [ast.Expr(_call("enter", site)), *statements]
    attempt.finalbody = [ast.Expr(_call("leave", site))]
    return [attempt]


def _is_a_remainder(node: Any) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def _suspends(statements: List[Any]) -> bool:
    parts = (part for each in statements for part in ast.walk(each))
    return any(isinstance(part, (ast.Yield, ast.YieldFrom, ast.Await)) for part in parts)


def _imported(tree: Any) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for each in node.names:
                yield (getattr(node, "module", None) or each.name).partition(".")[0]


def _call(call: str, *arguments: Any) -> Any:
    given: List[Any] = [
        each if isinstance(each, ast.AST) else ast.Constant(each) for each in arguments
    ]
    return ast.Call(ast.Name(name_of(call), ast.Load()), given, [])


def _statement(code: str) -> Any:
    """Return it with no place of its own, so that it takes that of the code around it."""
    statement = ast.parse(code).body[0]
    for part in ast.walk(statement):
        for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"):
            vars(part).pop(name, None)
    return statement


def _copy(node: Any) -> Any:
    """Several times quicker than `copy.deepcopy`."""
    if isinstance(node, list):
        return list(map(_copy, node))
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _copy(value) for name, value in ast.iter_fields(node)}
    return ast.copy_location(type(node)(**fields), node)
