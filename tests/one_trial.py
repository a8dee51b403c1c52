"""Run `build` files as trials, with no torch and no notebook, and print what became of each."""

import json
import os
import sys

from slowbook.errors import SlowbookError
from slowbook.measure.arm import Arm
from slowbook.measure.interpreters import SHARED
from slowbook.worker.commands import Finish
from slowbook.worker.process.job import JobSpec, Target
from slowbook_sandbox.inside.change import Sandboxed

said = {}
for name in sys.argv[1:]:
    target = Target(os.path.abspath(f"{name}.py"), "build", folder=os.getcwd())
    start = JobSpec(
        target, "cpu", {}, 0, {}, [Sandboxed(False)], 60, allow_network="ALLOW" in os.environ
    )
    process = SHARED.launch(Arm(name), start, is_forked=False)
    try:
        process.replies()
        process.ask(Finish())
        said[name] = "\n".join([f"ran: {process.output.strip()}", *map(str, process.attempts)])
    except SlowbookError as error:
        said[name] = f"{type(error).__name__}: {error}"
    finally:
        process.end()
print(json.dumps(said))
