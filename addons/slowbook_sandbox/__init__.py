"""Keeps a job from changing files or services. docs/safety.md says what it promises.

`inside/` runs in the job's process, on Python 3.6 or later. `supervisor/` watches it from
slowbook's process.
"""

from typing import Dict, List


def extensions() -> List[Dict[str, Dict[str, str]]]:
    """Return the sandbox's entries for the library's extension points."""
    return [
        {
            "services": {"sandbox": "slowbook_sandbox.inside.change:Sandboxed"},
            "observers": {"sandbox": "slowbook_sandbox.observer:SandboxObserver"},
            "run": {"guard": "slowbook_sandbox.protection:level_in_words"},
            "before_runs": {"sandbox": "slowbook_sandbox.protection:give_notice"},
            "run_opened": {"sandbox": "slowbook_sandbox.protection:warn_early"},
            "findings": {"sandbox": "slowbook_sandbox.protection:add_level"},
        }
    ]
