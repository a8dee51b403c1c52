"""Read how often a trainer logs and evaluates, and find the lines that say so."""

import sys
from typing import Any

from slowbook.worker import stacks
from slowbook_diagnose.profile.inside import statements
from slowbook_diagnose.profile.inside.evidence import Rate
from slowbook_diagnose.profile.inside.live_job import LiveJob
from slowbook_diagnose.profile.inside.probes.probe import Probe

# Lightning's settings, and the Hugging Face Trainer's, with the phase that each causes.
SETTINGS = {
    "log_every_n_steps": "other",
    "check_val_every_n_epoch": "validation",
    "logging_steps": "other",
    "eval_steps": "validation",
}


class Rates(Probe):
    def read(self, live: LiveJob) -> list[Rate]:
        """Return the running trainer's settings for how often it logs and evaluates."""
        made_at = next(filter(None, live.origins.settings.values()), None)
        values = {name: getattr(_trainer_setting(name), name, None) for name in SETTINGS}
        return [
            Rate(SETTINGS[name], name, int(value), made_at and statements.argument(made_at, name))
            for name, value in values.items()
            if value and value >= 1
        ]


def _trainer_setting(name: str) -> Any:
    """Return the running Trainer, or its state, whichever has the attribute `name`."""
    for frame in stacks.frames(sys._getframe()):
        owner = frame.f_locals.get("self")
        if any(kind.__name__ == "Trainer" for kind in type(owner).__mro__):
            strategy = getattr(getattr(owner, "args", None), "eval_strategy", None)
            if name == "eval_steps" and strategy != "steps":
                return None
            holders = (getattr(owner, "state", None), owner)
            return next((holder for holder in holders if hasattr(holder, name)), None)
    return None
