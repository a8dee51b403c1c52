"""Run a command beside a one-node Slurm that listens on loopback only, then stop that Slurm.

    python3 scripts/local_slurm.py COMMAND...

It needs Debian's slurmctld, slurmd, slurm-client and munge, and must be run as root.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

CONFIGURATION = """
ClusterName=slowbook
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=3
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cores} State=UNKNOWN
PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
PartitionName=short Nodes=localhost MaxTime=1 State=UP
"""


def main(command: list[str]) -> int:
    if not command or os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        sys.exit(__doc__)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        folder.chmod(0o755)
        for name in ("state", "spool"):
            (folder / name).mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        ports, cores = [free_port(), free_port()], max(2, os.cpu_count() or 2)
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(folder=folder, ports=ports, cores=cores)
        )
        os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
        log = stack.enter_context(open(folder / "log", "w"))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        munged = ["munged", "-F", *(f"--{o}={folder}/munge.{end}" for o, end in files.items())]
        for daemon in (munged, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            process = stack.enter_context(subprocess.Popen(daemon, stdout=log, stderr=log))
            stack.callback(process.terminate)
            time.sleep(0.5)
        stack.callback(cancel_jobs)
        for _ in range(60):
            if "idle" in output("sinfo", "--noheader", "--format=%T"):
                return subprocess.run(command).returncode
            time.sleep(0.5)
        sys.exit(f"Slurm did not start:\n{(folder / 'log').read_text()[-2000:]}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def cancel_jobs() -> None:
    for _ in range(20):
        if not (jobs := output("squeue", "--noheader", "--format=%i").split()):
            return
        output("scancel", *jobs)
        time.sleep(0.5)


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
