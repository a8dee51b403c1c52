"""Never a cause, and never in the patch: what bfloat16 or TF32 would gain."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple

from ..diagnose.cause import Candidate, Cause, Found
from ..diagnose.job.lab import Lab
from ..diagnose.job.replay import converted
from ..diagnose.observation import Observation
from ..worker import models, patching
from ..worker.recorder import Routine

PRODUCTS = ("linear", "matmul", "bmm", "addmm", "conv1d", "conv2d", "multi_head_attention_forward")
LEAST_SHARE = 0.2


class Products(NamedTuple):
    share: float  # of the job's time
    time_ratios: dict[str, float]  # of one large product, over float32's


class Bfloat16(NamedTuple):
    @contextlib.contextmanager
    def on(self, lab: Lab) -> Iterator[None]:
        import torch

        def calling(model: Any, call: Any) -> Any:
            with torch.autocast(lab.recorder.device.type, torch.bfloat16):
                output = call()
            widened = lambda t: t.float() if t.dtype == torch.bfloat16 else t  # noqa: E731
            return converted(output, widened)

        with models.calls_through(calling):
            yield


class Tf32(NamedTuple):
    def on(self, lab: Lab) -> Any:
        import torch

        return patching.replaced(torch.backends.cuda.matmul, "allow_tf32", True)


class LowerPrecision(Cause):
    kind = "lower_precision"

    def watch(self, lab: Lab) -> None:
        self._is_float32 = True
        lab.dataflow.on_call.append(self._on_call)

    def look(self, lab: Lab) -> Routine:
        import torch

        yield from ()
        share = lab.account.operator_share(PRODUCTS)
        weight = next((weight for model in lab.models for weight in model.parameters()), None)
        if share < LEAST_SHARE or weight is None or not self._is_float32:
            return None
        size = 2048 if weight.is_cuda else 384
        single = torch.ones(size, size, device=weight.device)
        half, usual = single.bfloat16(), lab.least_seconds(lambda: single @ single)
        ratios = {"bfloat16": lab.least_seconds(lambda: half @ half) / usual}
        if weight.is_cuda:
            with Tf32().on(lab):
                ratios["TF32"] = lab.least_seconds(lambda: single @ single) / usual
        return Products(share, ratios)

    def fixes(
        self, seen: Observation, evidence: Products | None, found: Found | None
    ) -> list[Candidate]:
        ways = {
            "bfloat16": (Bfloat16(), "Run the forward pass under torch.autocast."),
            "TF32": (Tf32(), 'Call torch.set_float32_matmul_precision("high").'),
        }
        return [
            Candidate(
                name,
                1 - evidence.share * (1 - ratio),
                ways[name][1],
                switch=ways[name][0],
                changes="precision",
            )
            for name, ratio in (evidence.time_ratios.items() if evidence else ())
            if evidence
        ]

    def _on_call(self, function: Any, arguments: Any, options: Any, seconds: float) -> None:
        import torch

        if getattr(function, "__name__", "") in PRODUCTS:
            is_cast = torch.is_autocast_enabled() or torch._C._is_any_autocast_enabled()  # noqa: SLF001
            self._is_float32 &= not is_cast and all(
                each.dtype == torch.float32 for each in arguments[:1]
            )
