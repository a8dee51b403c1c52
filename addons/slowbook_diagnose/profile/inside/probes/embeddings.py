"""Count the rows of each embedding that a step's gradient uses."""

import sys
from typing import Any

from slowbook.worker import stacks
from slowbook_diagnose.profile.inside import creation
from slowbook_diagnose.profile.inside.evidence import EmbeddingUse
from slowbook_diagnose.profile.inside.live_job import LiveJob, weights_of
from slowbook_diagnose.profile.inside.probes.probe import Probe

MOST_ROWS_USED = 0.1  # an embedding is noted only if a step uses at most this share of its rows


class EmbeddingsProbe(Probe):
    def watch(self, live: LiveJob) -> None:
        """Reset the list of embeddings, before the job runs."""
        self._owners: dict[int, Any] = {}

    def on_call(self, function: Any, arguments: Any, options: Any) -> None:
        """Note the embedding module that is being called."""
        if "embedding" in getattr(function, "__name__", ""):
            for frame in stacks.frames(sys._getframe()):
                if frame.f_code.co_filename.endswith("sparse.py") and "self" in frame.f_locals:
                    self._owners[id(frame.f_locals["self"])] = frame.f_locals["self"]

    def read(self, live: LiveJob) -> list[EmbeddingUse]:
        """Return the embeddings that have a dense gradient, though few of their rows were used."""
        embeddings = []
        weights = [weight for optimizer in live.optimizers for weight in weights_of(optimizer)]
        for module in self._owners.values():
            weight, gradient = module.weight, module.weight.grad
            if gradient is None or gradient.is_sparse:
                continue
            # Count from the gradient, since an embedding that is also the output layer uses every
            # row.
            used = int(gradient.any(dim=1).sum())
            if used <= MOST_ROWS_USED * len(weight):
                share = weight.numel() / max(
                    sum(weight.numel() for weight in weights), weight.numel()
                )
                embeddings.append(EmbeddingUse(creation.line_of(module), len(weight), used, share))
        return embeddings
