"""NVIDIA's Multi-Process Service (MPS), by which several jobs share one GPU."""

import os
from typing import List, Mapping

# NVIDIA warns that ending a client with work outstanding can hang the other clients.
DRAINING_SECONDS = 2.0


def pipe_folder(variables: Mapping[str, str] = os.environ) -> str:
    """Return the pipe folder of NVIDIA's Multi-Process Service, or "" if it is not running."""
    folder = os.path.realpath(variables.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps")
    return folder if os.path.exists(os.path.join(folder, "control")) else ""


def is_mps_file(path: str, variables: Mapping[str, str] = os.environ) -> bool:
    """Say whether a path is a socket or lock of NVIDIA's Multi-Process Service (MPS).

    The name is checked too, because MPS's folder may hold other files.
    """
    folder, name = os.path.split(os.path.realpath(path))
    return folder == pipe_folder(variables) and name.startswith(("control", "log"))


def own_files() -> List[str]:
    """Return the paths of the sockets and locks of NVIDIA's Multi-Process Service (MPS)."""
    folder = pipe_folder()
    paths = [os.path.join(folder, name) for name in os.listdir(folder)] if folder else []
    return [path for path in paths if is_mps_file(path) and not os.path.isdir(path)]
