"""Make each rank that the job's own launcher starts connect to slowbook before it runs."""

import multiprocessing.spawn
import os
import re
import socket
import sys
from collections.abc import Callable
from typing import Any

from slowbook.records import codec
from slowbook.worker import packages, patching
from slowbook.worker.process import scratch
from slowbook.worker.process.failures import BadSetting
from slowbook_diagnose.scripts.inside import hooks
from slowbook_diagnose.scripts.inside.ranks.messages import RankLaunch
from slowbook_diagnose.scripts.inside.target import JobTarget
from slowbook_sandbox.inside import Sandbox

VARIABLE = "SLOWBOOK_LAUNCH"
WORKER = os.path.join(packages.FOLDERS[packages.LIBRARY], "worker", "__main__.py")
SERVE_RANK = "slowbook_diagnose.scripts.inside.ranks.serving:serve"
SEVERAL_NODES = (
    "The job asks for several nodes, and slowbook measures one. Run one node of it: give "
    "torchrun --standalone and no --nnodes, Accelerate --num_machines 1, Lightning num_nodes=1, "
    "or init_process_group a world_size that is the number of processes started here."
)
OTHER_LAUNCHER = (
    "The job's ranks are started by {}, which slowbook cannot follow. Launch it with torchrun "
    "--standalone --nproc-per-node N, or start them with torch.multiprocessing.spawn."
)


class Starter:
    """Intercepts the starting of ranks, so that each one runs through slowbook's worker."""

    def __init__(
        self, target: JobTarget, sandbox: Sandbox, fail: Callable[[Exception], None]
    ) -> None:
        self._target, self._sandbox, self._fail = target, sandbox, fail
        self.launch: RankLaunch | None = None  # once a rank has been started
        self.started, self.is_watching = 0, True
        patching.wrap("subprocess:Popen.__init__", self._opening)
        patching.wrap(hooks.TORCHRUN, self._running_torchrun)
        patching.wrap(hooks.PROCESSES_STARTED, self._spawning)

    def _running_torchrun(self, run: Any, options: Any) -> None:
        """Run torchrun on one node, with a rendezvous of its own."""
        if int(str(options.nnodes).partition(":")[0]) > 1:
            self._fail(BadSetting(SEVERAL_NODES))
        # A private rendezvous keeps torchrun from joining another variant or a running job.
        vars(options).update(standalone=True, local_addr="127.0.0.1", nnodes="1", node_rank=0)
        vars(options).update(max_restarts=0, redirects="0", tee="0")
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # there are no GPUs to share out
            options.virtual_local_rank = False
        run(options)

    def _opening(self, construct: Any, made: Any, *arguments: Any, **options: Any) -> None:
        """Start a subprocess. If it is a rank, start it through slowbook's worker."""
        command = arguments[0] if arguments else options.get("args")
        env = options.get("env") or os.environ
        if not (self.is_watching and isinstance(command, (list, tuple))):
            return construct(made, *arguments, **options)
        words, target = [os.fsdecode(word) for word in command], self._target
        is_a_rank = env.get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK"))
        if not (is_a_rank or (target.launcher and (target.module or target.path) in words)):
            return construct(made, *arguments, **options)
        if not (words[0] == sys.executable or re.match(r"python", os.path.basename(words[0]))):
            self._fail(BadSetting(OTHER_LAUNCHER.format(os.path.basename(words[0]))))
        size = env.get("LOCAL_WORLD_SIZE") or env.get("WORLD_SIZE") if is_a_rank else 1
        self._prepare(int(size or 1))
        # The rank stays in the trial's Unix process group, to be paused and ended with the rest.
        options.update(env=dict(env, **{VARIABLE: os.environ[VARIABLE]}), start_new_session=False)
        options.pop("args", None)
        # torchrun may tell every rank that it is the first local one. Here there is one node.
        rank = (
            int(env["RANK" if "TORCHELASTIC_RUN_ID" in env else "LOCAL_RANK"]) if is_a_rank else 0
        )
        construct(made, self._through_us(words, rank), *arguments[1:], **options)

    def _spawning(self, start: Any, *arguments: Any, **options: Any) -> Any:
        """Run `start_processes`, with each process started through slowbook's worker."""
        if not self.is_watching:
            return start(*arguments, **options)
        names = ("fn", "args", "nprocs", "join", "daemon", "start_method")
        options.update(zip(names, arguments))
        if options.get("start_method") == "forkserver":  # whose processes we could not reach
            options["start_method"] = "spawn"
        self._prepare(options.get("nprocs", 1))
        ranks, usual = iter(range(options.get("nprocs", 1))), multiprocessing.spawn.get_command_line

        def command_line(**given: Any) -> list[str]:
            """Return the command that starts the next spawned rank through slowbook's worker."""
            rank = next(ranks, None)
            return usual(**given) if rank is None else self._through_us(usual(**given), rank)

        with patching.replaced(multiprocessing.spawn, "get_command_line", command_line):
            return start(**options)

    def _prepare(self, size: int) -> None:
        """Put the world size, port, folder and sandbox in an environment variable for the ranks."""
        port = self.launch.port if self.launch else _free_port()
        self.launch = RankLaunch(size, scratch.folder(), port, self._sandbox.for_ranks())
        os.environ[VARIABLE] = codec.encode(self.launch)

    def _through_us(self, command: list[Any], rank: int) -> list[Any]:
        """Rewrite a Python command, so that it runs slowbook's worker as this rank."""
        self.started += 1
        place = 1
        while command[place].startswith("-") and command[place] not in ("-c", "-m"):
            place += 2 if command[place] in ("-X", "-W") else 1
        return [*command[:place], "-u", "-B", WORKER, SERVE_RANK, str(rank), *command[place:]]


def _free_port() -> int:
    """Return a free TCP port on this machine."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
