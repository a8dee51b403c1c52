"""Summarize the sizes, dtypes and layouts in the job's recorded torch calls."""

import ast
import contextlib
import functools
import inspect
import statistics
from typing import Any

from slowbook.records.location import Location
from slowbook.worker import stacks
from slowbook.worker.batches import tensors
from slowbook.worker.recorder import Routine
from slowbook_diagnose.profile.inside import statements
from slowbook_diagnose.profile.inside.evidence import CallSummary
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe
from slowbook_diagnose.profile.inside.switches import NoAttentionWeights
from slowbook_diagnose.profile.inside.timeline import CONVOLUTIONS, PRODUCTS


class CallKinds(Probe):
    """Summarizes the recorded torch calls: input sizes, dtypes, layouts and attention weights."""

    def watch(self, live: LiveJob) -> None:
        """Reset the counts of torch calls, before the job runs."""
        self._elements, self._has_channels_first = 0, False
        self._types: set[str] = set()  # of the inputs of products and convolutions
        self._saved: dict[int, int] = {}  # bytes, by the step
        self._recorder, self._weighing = live.recorder, {}  # type: Any, dict[Location, None]

    def on_model_input(self, given: Any) -> None:
        """Count the elements of a model's input."""
        self._elements += sum(
            tensor.numel() for tensor in tensors(given) if hasattr(tensor, "numel")
        )

    def on_call(self, function: Any, arguments: Any, options: Any) -> None:
        """Note a torch call's activations, dtype and layout, and any dropped attention weights."""
        import torch

        name = getattr(function, "__name__", "")
        kept = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        kept = [tensor for tensor in kept if not isinstance(tensor, torch.nn.Parameter)]
        step = self._recorder.count
        self._saved[step] = self._saved.get(step, 0) + sum(
            tensor.numel() * tensor.element_size() for tensor in kept
        )
        if name == "multi_head_attention_forward":
            given = inspect.signature(function).bind(*arguments, **options).arguments
            line = stacks.caller()
            if line and given.get("need_weights", True) and _drops_its_second_result(line):
                self._weighing[line] = None
        if name in PRODUCTS and arguments:
            is_cast = torch._C._is_any_autocast_enabled()  # noqa: SLF001
            self._types.add("autocast" if is_cast else str(arguments[0].dtype).rpartition(".")[2])
        if name in CONVOLUTIONS and len(arguments) > 1 and arguments[0].dim() == 4:
            # A 1×1 or depthwise weight is in both layouts at once, and then the input decides.
            weight = arguments[1]
            deciding = arguments[0] if 1 in (weight.shape[1], weight.shape[2:].numel()) else weight
            is_last = deciding.is_contiguous(memory_format=torch.channels_last)
            self._has_channels_first |= not is_last

    def read(self, live: LiveJob) -> CallSummary:
        """Return a summary of the recorded torch calls: input sizes, dtypes, layouts and memory."""
        import torch

        autotunes = bool(torch.backends.cudnn.benchmark)
        settings = live.origins.settings.get("TrainingArguments")
        return CallSummary(
            self._elements,
            self._has_channels_first,
            autotunes,
            max(self._saved.values(), default=0),
            list(self._weighing),
            torch.cuda.mem_get_info()[0] if live.on_gpu else 0,
            settings and statements.argument(settings, "gradient_checkpointing"),
            sorted(self._types),
        )


def _drops_its_second_result(line: Location) -> bool:
    """Say whether a line ignores the second value that its call returns."""
    statement = statements.at(line.path, line.line)
    if not statement:
        return False
    for part in statement.parts:
        if isinstance(part, ast.Subscript) and isinstance(part.value, ast.Call):
            return getattr(part.slice, "value", None) == 0
    names: Any = getattr(getattr(statement.node, "targets", [None])[0], "elts", ())
    second = getattr(names[1], "id", "") if len(names) == 2 else ""
    return bool(second) and not any(second in other.reads for other in statement.scope.statements)


class AttentionWeightsProbe(Probe):
    def look(self, live: LiveJob) -> Routine:
        """Return the step time with `need_weights=False`, divided by the usual step time.

        Return None unless some line computes attention weights and drops them.
        """
        lines = (live.evidence.get("calls") or CallSummary()).weighing_lines
        if not lines:
            return None
        without = functools.partial(NoAttentionWeights(lines).on, live)
        times = yield from live.step_times({"with": contextlib.nullcontext, "without": without})
        return statistics.median_high(times["without"]) / statistics.median_high(times["with"])
