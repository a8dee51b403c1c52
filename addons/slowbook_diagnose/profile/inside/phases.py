"""Work out from a call stack which phase the job is in, and which line the time belongs to."""

import ast
import functools
import os
import re
from collections.abc import Iterable
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import stacks
from slowbook_diagnose.profile.inside import statements
from slowbook_diagnose.profile.inside.rollouts import Rollouts
from slowbook_diagnose.profile.inside.sampler import Stack
from slowbook_diagnose.profile.inside.statements import Statement
from slowbook_diagnose.profile.inside.timeline import BUILDING, IN_BACKWARD, ROLLOUT, Place

# A frame's role, by its file and function. The first that matches counts.
_ROLES = {
    "recording": r"slowbook/.*:(_end_step|end_step|window|_noting)",
    "fetch": r"slowbook/worker/recorder.py:fetch",
    "checkpoint": r".*:(_timed_save|_?save_checkpoint|save_pretrained|save_state)",
    "backward": r"torch/(_tensor|autograd/__init__).py:(backward|grad)",
    "communication": (
        r"torch/distributed/(distributed_c10d|c10d_logger).py:.*|slowbook/.*:(_exchange|_awaiting_work)"
        r"|torch/nn/parallel/distributed.py:_distributed_broadcast_coalesced"
    ),
    "optimizer": r"torch/(optim/.*|.*/clip_grad.py:.*|.*/grad_scaler.py:(?!scale).*|.*:zero_grad)",
    "closure": r".*:.*closure",
    "module": r"torch/nn/modules/module.py:_call_impl|torch/_dynamo/.*:compile_wrapper",
    "building": r"torch/nn/(init.py:.*|modules/.*:(__init__|_?reset_parameters))",
    "layer": r"torch/nn/modules/(?!module|loss|container).*|torch/_inductor/.*",
    "torch call": r"torch/(nn/.*|(functional|_tensor|overrides|_jit_internal).py:.*)",
}
_PATTERNS = {role: re.compile(f"(?:^|/)(?:{pattern})$") for role, pattern in _ROLES.items()}
_WRITERS = re.compile(r"save|savez\w*|dump|create_dataset")
_WEIGHTS = re.compile(r"state_dict|(named_)?parameters")
_PLUMBING = ("module.py", "_ops.py", "_contextlib.py", "contextlib.py", "overrides.py")
_NAMED_PARTS = re.compile(r"forward|__call__|__getitems?__|on_\w+|\w*collate\w*")


@functools.cache
def role(code: Any) -> str:
    """Return what a function is for, such as "user", "fetch" or "backward"."""
    if stacks.is_users(code):
        return "user"
    name = stacks.OUR_FOLDER.sub("slowbook/", f"{code.co_filename}:{code.co_name}")
    return next((role for role, pattern in _PATTERNS.items() if pattern.search(name)), "")


def innermost(stack: Stack) -> tuple[Location | None, str]:
    """Return the user's innermost line in a stack, and the library function that it is running."""
    depth = next((n for n, (code, _) in enumerate(stack) if role(code) == "user"), len(stack))
    library = [code for code, _ in stack[:depth] if not code.co_filename.startswith(stacks.OURS)]
    library = [code for code in library if not _is_plumbing(code)]
    library = [code for code in library if not re.search("<|Closure", code.co_qualname)]
    named = [code for code in library if _NAMED_PARTS.fullmatch(code.co_name)]
    # Failing those, the innermost function of the package that the user called.
    named += [code for code in library if _package(code) == _package(library[-1])]
    within = library_name(named[0]) if named else ""
    return stacks.location(*stack[depth]) if depth < len(stack) else None, within


def _is_plumbing(code: Any) -> bool:
    """Say whether a function is a wrapper that only passes a call on, such as `_call_impl`.

    A module's `load_state_dict` does more, so it does not count.
    """
    if code.co_filename.endswith("torch/nn/modules/module.py"):
        return code.co_name.startswith("_") or code.co_name == "inner"
    return os.path.basename(code.co_filename) in _PLUMBING


def library_name(code: Any) -> str:
    """Return a library function's name with its package, as in `Linear.forward (torch)`."""
    return f"{getattr(code, 'co_qualname', code.co_name)} ({_package(code)})"


class Phases:
    """Assigns call stacks to phases, by comparing them with stacks that are known to train."""

    def __init__(
        self,
        forward: Iterable[Stack],  # that compute the loss
        spine: Iterable[Stack],  # that lead to a backward pass or an update
        repeats: Iterable[Stack],  # that run the model on a training batch again
        acting: Iterable[Stack],  # that run the model with no gradient, and on no loader's batch
        effects: dict[str, set[Stack]],  # that update the weights or make the input, by phase
        has_loader: bool,
        trains: bool,
    ) -> None:
        forward, spine = set(forward), set(spine)
        self._has_loader, self._trains = has_loader, trains
        self._forward_points = {point for stack in forward for point in _from_its_caller(stack)[:1]}
        self._forward = {statement for stack in forward for statement in _statements(stack)}
        self._spine = {statement for stack in spine for statement in _statements(stack)}
        self._repeats = {statement for stack in set(repeats) for statement in _statements(stack)}
        updating: set[object] = {code for stack in spine for code, _ in stack}
        self._rollouts = Rollouts(acting, self._forward | self._spine, updating)
        self._training_code = updating | {code for stack in forward for code, _ in stack}
        self._branches = {
            self._branch(s): phase
            for phase, phase_effects in effects.items()
            for s in phase_effects
        }
        self._branches.pop(None, None)
        self._feeding: dict[Any, set[Statement]] = {}
        self._places: dict[tuple[Stack, bool], Place] = {}

    def place(self, stack: Stack, validating: bool = False) -> Place:
        """Return the phase and line of a stack, from a cache if possible."""
        if (stack, validating) not in self._places:
            self._places[stack, validating] = self._place(stack, validating)
        return self._places[stack, validating]

    def _place(self, stack: Stack, validating: bool) -> Place:
        """Work out the phase and line of a stack."""
        roles = [role(code) for code, _ in stack]
        is_fetch = "fetch" in roles
        # A wait for a batch is within the user's loop, whose line says little.
        location, within = innermost(stack[: roles.index("fetch")] if is_fetch else stack)
        loop_line = innermost(stack[roles.index("fetch") :])[0] if is_fetch else location
        location = location or loop_line
        calls = [n for n, frame_role in enumerate(roles) if frame_role == "module"]
        outer_frames = stack[calls[-1] + 1 :] if calls else stack  # of the outermost module's call
        aside = next(
            (s for s in _statements(outer_frames) if s not in self._forward | self._spine), None
        )

        if "communication" in roles:
            phase = "communication"
        elif "recording" in roles:
            phase = "unexplained"
        elif "checkpoint" in roles or any(map(_writes_weights, _statements(stack))):
            phase = "checkpoint"
        elif validating:
            phase = "validation"
        elif is_fetch:
            phase = "data"
        elif "backward" in roles:
            phase = "backward"
            within = within if "user" in roles[: roles.index("backward")] else IN_BACKWARD
        elif "optimizer" in roles and not self._is_in_closure(stack, roles):
            phase = "optimizer"
        elif "building" in roles and not calls:
            phase, within = "other", BUILDING
        elif any(code in self._rollouts.functions for code, _ in stack):
            phase = ROLLOUT
        elif aside:
            phase = self._phase_of_other_statement(aside, stack, bool(calls))
        elif calls or self._computes_the_loss(stack, within):
            phase = "forward"
        else:
            phase = self._branches.get(self._branch(stack)) or "other"
            phase = phase if location or within else "unexplained"
        return Place(
            phase,
            location,
            within,
            aside.location if aside and not is_fetch else loop_line,
            is_fetch,
        )

    def _branch(self, stack: Stack) -> Any:
        """Return the outermost library call in a stack that is outside the loss and gradient code.

        Return None if the first frame outside that code is the user's. All that happens within one
        such call has one phase, as in fastai's own optimizer.
        """
        for depth in reversed(range(len(stack))):
            code = stack[depth][0]
            if code not in self._training_code:
                return None if role(code) == "user" else (code, stack[depth + 1 :])
        return None

    def _computes_the_loss(self, stack: Stack, within: str) -> bool:
        """Say whether a stack is computing something that the loss depends on."""
        if self._forward_points.intersection(_from_its_caller(stack)[:1]):
            return True
        # A line such as trainer.train() leads to the loss, but does much else in its library.
        last = next(reversed(_statements(stack)), None)
        return last in self._forward and not (within and last in self._spine)

    def _is_in_closure(self, stack: Stack, roles: list[str]) -> bool:
        """Say whether a stack within an optimizer's step is running the job's closure."""
        depth = roles.index("optimizer")
        inner, computing = _statements(stack[:depth]), {forward.scope for forward in self._forward}
        return "closure" in roles[:depth] or any(other.scope in computing for other in inner)

    def _phase_of_other_statement(self, statement: Statement, stack: Stack, in_module: bool) -> str:
        """Return the phase of a statement that neither computes the loss nor steps the optimizer.

        An in-place edit of gradients is "optimizer". A statement that the training depends on is
        "data", "forward" or "rollout". The rest are usually "validation" or "other".
        """
        scope = statement.scope
        forward_lines = [
            other.location.line for other in scope.statements if other in self._forward
        ]
        reads_gradients = any(getattr(part, "attr", "") == "grad" for part in statement.parts)
        if reads_gradients and _in_place(statement):
            return "optimizer"
        if statement in self._feeding_in(statement, stack):
            if self._rollouts.statements.intersection(_statements(stack)):
                return ROLLOUT
            follows = forward_lines and statement.location.line > forward_lines[0]
            return "forward" if in_module or (follows and self._has_loader) else "data"
        if not self._trains:
            return "forward" if in_module else "other"
        runs_the_model = any(role(code) == "layer" for code, _ in stack)
        return "validation" if runs_the_model and statement not in self._repeats else "other"

    def _feeding_in(self, statement: Statement, stack: Stack) -> set[Statement]:
        """Return the statements that the training depends on, in `statement`'s function."""
        scope = statement.scope
        if scope not in self._feeding:
            seeds = [other for other in scope.statements if other in self._forward | self._spine]
            # A helper's result is used by the statement that called it, but not a callback's.
            is_helper = not seeds and _is_called_by_the_user(scope.name, stack)
            computes = self._trains and seeds and not self._spine.intersection(seeds)
            if is_helper or computes:
                seeds += [other for other in scope.statements if isinstance(other.node, ast.Return)]
            self._feeding[scope] = statements.feeding(seeds)
        return self._feeding[scope]


def _statements(stack: Stack) -> list[Statement]:
    """Return the user's statements that are running in a call stack, outermost first."""
    users_frames = [
        (code.co_filename, line) for code, line in reversed(stack) if role(code) == "user"
    ]
    return [
        statement for statement in (statements.at(*point) for point in users_frames) if statement
    ]


def _from_its_caller(stack: Stack) -> Stack:
    """Return a stack without its innermost torch and slowbook frames, so from their caller on."""
    depth = 0
    while depth < len(stack) and (
        role(stack[depth][0]) == "torch call" or stack[depth][0].co_filename.startswith(stacks.OURS)
    ):
        depth += 1
    return stack[depth:]


def _in_place(statement: Statement) -> bool:
    """Say whether a statement writes into a tensor, as `weight -= rate * weight.grad` does."""
    if isinstance(statement.node, ast.AugAssign):
        return isinstance(statement.node.op, ast.Sub)
    return any(getattr(call.func, "attr", "").endswith("_") for call in statement.calls)


@functools.cache
def _writes_weights(statement: Statement) -> bool:
    """Say whether a statement saves the model's state without torch, as with NumPy."""

    def calls(statement: Statement, names: Any) -> bool:
        """Say whether a statement calls a method whose name matches."""
        return any(names.fullmatch(getattr(call.func, "attr", "")) for call in statement.calls)

    return calls(statement, _WRITERS) and any(
        calls(other, _WEIGHTS) for other in statements.feeding([statement])
    )


def _is_called_by_the_user(function: str, stack: Stack) -> bool:
    """Say whether the user's code, and not a library's, called the named function in a stack."""
    callers = [
        outer for (inner, _), (outer, _) in zip(stack, stack[1:]) if inner.co_name == function
    ]
    return any(role(code) == "user" or "contextlib" in code.co_filename for code in callers)


def from_its_package(path: str) -> str:
    """Return a library file's path relative to site-packages, or to the standard library."""
    return path.partition("-packages" + os.sep)[2] or os.path.relpath(path, stacks.STANDARD)


def _package(code: Any) -> str:
    """Return the name of the package that a function belongs to."""
    path = code.co_filename
    if re.search(r"torch/(autograd/)?profiler", path):
        return "torch profiler"
    return from_its_package(path).lstrip("./").partition(os.sep)[0].partition(".")[0]
