"""What the calls in the user's code do in a rehearsal."""

import ast
import contextlib
import ctypes
import functools
import sys
from typing import Any, Dict, Iterator, List, Optional, Set, Tuple

from ....records.rehearsal import BRANCH, Branch
from ....worker import hooks, patching, stacks
from ....worker.process import identity
from .calls import OPERATORS, Calls
from .comparisons import Comparisons
from .ledger import Ledger
from .loops import Loops
from .rewriting import Rewriter, names_in

MOST_SCHEDULED = 50000  # steps by which a schedule is moved at once; each takes some microseconds


class Director(Calls):
    def __init__(self, ledger: Ledger, asked: Any) -> None:
        self._ledger, self._rewriter, self.comparisons = ledger, Rewriter(), Comparisons()
        self.loops = Loops(ledger, self.comparisons, asked)
        self._muted = self.comparisons.muted
        self._taken: Dict[int, Set[bool]] = {}  # by the site of an `if`, once the job trains
        self._open: Optional[Tuple[int, contextlib.ExitStack]] = None  # a rare branch
        self._counters: Dict[int, Any] = {}  # how often each rare branch is truly taken
        self._is_scheduling = False
        self._is_compiling: Any = bool

    def begin(self) -> None:
        self.install()
        self._rewriter.install()
        patching.wrap(hooks.SCHEDULE_STEPPED, self._scheduling)
        patching.after_import("torch", self._find_compiler)

    def _find_compiler(self) -> None:
        self._is_compiling = getattr(sys.modules["torch"].compiler, "is_compiling", bool)

    def over(self, site: int, iterable: Any) -> Any:
        return iterable if self._is_compiling() else self.loops.over(site, iterable)

    def turns(self, site: int) -> Any:
        endless = range(1 << 62)
        return endless if self._is_compiling() else self.loops.over(site, endless, is_while=True)

    def remainder(self, site: int, value: Any, modulus: Any) -> Any:
        if not self._is_compiling() and site not in self._muted and identity.is_the_loop():
            self.comparisons.note_remainder(site, value, modulus)
        return value % modulus

    def compare(self, site: int, how: str, left: Any, right: Any) -> Any:
        outcome = OPERATORS[how](left, right)
        if not self._is_compiling() and site not in self._muted and identity.is_the_loop():
            comparison = self.comparisons.note(site, how, left, right, outcome)
            if comparison.modulus:
                self._ledger.tally["compared", site] += 1
        return outcome

    def branch(self, site: int, condition: Any) -> Any:
        if self._is_compiling() or not self._ledger.steps_run:
            return condition
        is_taken = bool(condition)
        self._taken.setdefault(site, set()).add(is_taken)
        return is_taken

    def enter(self, site: int) -> None:
        if self._is_compiling() or self._open or not self._ledger.steps_run:
            return
        place, known = self._rewriter.sites[site], self.comparisons.by_site
        rare = [n for n in place.comparisons if n in known and known[n].is_rare_now]
        if rare and rare[0] not in self._muted and identity.is_the_loop():
            count = self._counters.setdefault(site, functools.partial(self._true_count, rare[0]))
            self._open = site, contextlib.ExitStack()
            self._open[1].enter_context(self._ledger.spent_on(BRANCH, place.where, False, count))

    def leave(self, site: int) -> None:
        if not self._is_compiling() and self._open and self._open[0] == site:
            self._open[1].close()
            self._open = None

    def adding(self, site: int, amount: Any, owner: Any = None) -> Any:
        if not self._is_compiling() and type(amount) is int and identity.is_the_loop():
            key, name = ("counter", site, id(owner)), self._rewriter.sites[site].name
            if key not in self._ledger.movers and len(self._ledger.movers) < 500:
                frame = sys._getframe(1)
                self._ledger.movers[key] = functools.partial(
                    _add, name, owner, frame.f_code, frame.f_globals
                )
            if key in self._ledger.movers:
                self._ledger.tally[key] += amount
        return amount

    def unreached(self) -> Iterator[Branch]:
        for site, taken in sorted(self._taken.items()):
            place, known = self._rewriter.sites[site], self.comparisons.by_site
            code = place.sides[False in taken] if len(taken) == 1 else []
            varying = [known[n] for n in place.comparisons if n in known and known[n].varies]
            if self._ledger.has_seen_every_turn:  # then a counter that never flipped never does
                varying = [c for c in varying if not c.is_a_counter or len(c.outcomes) > 1]
            if varying and code and not isinstance(code[-1], ast.Raise):
                names = [sorted(names_in(code, only_assigned)) for only_assigned in (False, True)]
                yield Branch(place.where, self._rewriter.digest(code), *names)

    def _true_count(self, site: int) -> float:
        comparison = self.comparisons.by_site[site]
        return (
            self._ledger.tally["compared", site] * comparison.rare_share
            if comparison.modulus
            else 0
        )

    def _scheduling(self, step: Any, schedule: Any, *arguments: Any, **options: Any) -> Any:
        def catch_up(steps: int) -> None:
            with patching.replaced(self, "_is_scheduling", True):
                for _ in range(min(steps, MOST_SCHEDULED)):
                    schedule.step()

        if self._ledger.steps_run and not (self._is_scheduling or arguments or options):
            self._ledger.tally["schedule", id(schedule)] += 1
            self._ledger.movers["schedule", id(schedule)] = catch_up
        with patching.replaced(self, "_is_scheduling", True):  # it may step others
            return step(schedule, *arguments, **options)


def _add(name: str, owner: Any, code: Any, variables: Dict[str, Any], amount: int) -> None:
    """Move one of the job's counters on."""
    frames: List[Any] = []
    if owner is not None:
        if type(getattr(owner, name, None)) is int:
            setattr(owner, name, getattr(owner, name) + amount)
        return
    if name in code.co_varnames + code.co_cellvars + code.co_freevars:
        frames = [each for each in stacks.frames(sys._getframe()) if each.f_code is code][:1]
        variables = frames[0].f_locals if frames else {}
    if type(variables.get(name)) is int:
        variables[name] += amount
        if frames and sys.version_info < (3, 13):  # where `f_locals` is only a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frames[0]), 0)
