"""Choose the PyTorch build that suits this machine, and make the commands that install it.

scripts/setup_env.py loads this file before anything is installed, so it keeps to the
standard library and to Python 3.8.
"""

import os
import re
import shutil
import subprocess
import sys
from typing import Any, List, NamedTuple, Optional, Tuple

Version = Tuple[int, ...]

# Each row has a GPU's compute capability, and the first CUDA and torch that have kernels for it.
_FIRST_SUPPORT = [
    ((10, 0), (12, 8), (2, 7)),
    ((9, 0), (12, 0), (2, 1)),  # CUDA 11.8 knows these, but conda-forge's builds for it do not
    ((8, 9), (11, 8), (2, 0)),
    ((8, 6), (11, 1), (1, 8)),
    ((0, 0), (11, 0), (1, 7)),
]
# The CUDA that each release's default Linux wheel was built with, from that release on.
_WHEEL_CUDA = [
    ((2, 11), (13, 0)),
    ((2, 8), (12, 8)),
    ((2, 7), (12, 6)),
    ((2, 5), (12, 4)),
    ((2, 1), (12, 1)),
    ((1, 13), (11, 7)),
    ((0, 0), (10, 2)),
]

# A cluster's GPUs cannot be queried from its login node, so we assume a CUDA version that drivers
# for both CUDA 12 and 13 can run.
_ASSUMED_CUDA = (12, 8)
_NO_CARD_CODES = (6, 9)  # of nvidia-smi: it found no device, or no driver is loaded
_OTHER_MAKERS = re.compile(r"amd|instinct|radeon|(?<![a-z])mi\d|intel|pvc|gaudi", re.IGNORECASE)
_PIP_WITH_PYTHON_OPTION = (22, 3)


class CannotInstall(Exception):
    """No suitable build can be installed. The message says why, and what to do."""


class Gpu(NamedTuple):
    name: str
    capability: Version
    driver_cuda: Version  # the newest CUDA that the driver supports
    remote: bool = False  # it is on a cluster's nodes, so nothing can be tried on it here

    def cuda_range(self) -> Tuple[Version, Version]:
        """Return the oldest and newest CUDA versions that both this GPU and its driver can run."""
        oldest = next(cuda for card, cuda, _ in _FIRST_SUPPORT if self.capability >= card)
        # A driver runs any build of its own major version. CUDA 13 dropped cards before Turing.
        major = min(self.driver_cuda[0], 12 if self.capability < (7, 5) else 99)
        return oldest, (major, 99)

    def oldest_torch(self, wheel: bool = False) -> Version:
        """Return the oldest release of torch that has CUDA kernels for this GPU.

        With `wheel`, only default wheels count, which may be built with an older CUDA.
        """
        _, needed, torch = next(row for row in _FIRST_SUPPORT if self.capability >= row[0])
        if wheel and not os.environ.get("SLOWBOOK_TORCH_INDEX"):
            return max(torch, min(first for first, cuda in _WHEEL_CUDA if cuda >= needed))
        return torch

    def __str__(self) -> str:
        if self.remote:
            return "{} (taken to run CUDA {}, with compute capability {})".format(
                self.name, dotted(self.driver_cuda), dotted(self.capability)
            )
        return "{} (compute capability {}, driver for CUDA {})".format(
            self.name, dotted(self.capability), dotted(self.driver_cuda)
        )


def parse_version(text: str) -> Version:
    """Return up to three numbers of a version, as a tuple."""
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


def dotted(version: Version) -> str:
    """Format a version tuple as text, such as "2.1"."""
    return ".".join(map(str, version))


def find_gpu(card: Any = None) -> Optional[Gpu]:
    """Return a GPU's name, compute capability and CUDA version from nvidia-smi, or None if no GPU.

    This needs no torch. It describes `card`, or else the first GPU.
    """
    try:
        banner = _output("nvidia-smi")
        row = _output("nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader")
    except subprocess.CalledProcessError as error:
        if error.returncode in _NO_CARD_CODES:
            return None
        printed = " ".join((error.stdout + error.stderr).split())
        raise CannotInstall(
            "nvidia-smi failed, so no build of torch can be chosen for the GPU. It said: {} Mend "
            "the driver (after an upgrade, restart the machine), or set SLOWBOOK_CPU_ONLY=1 to "
            "set up without it.".format(printed or "nothing.")
        ) from None
    except (OSError, subprocess.SubprocessError):
        return None
    cuda = re.search(r"CUDA (?:UMD )?Version: *([\d.]+)", banner)
    name, _, capability = row.partition("\n")[0].rpartition(",")
    if card:
        name, capability = card.name, dotted(card.capability)
    if not (cuda and parse_version(capability)):
        return None
    return Gpu(name.strip(), parse_version(capability), parse_version(cuda.group(1)))


def named_gpu() -> Optional[Gpu]:
    """Describe a cluster's GPUs from the CUDA version in SLOWBOOK_CUDA, or return None if unset."""
    named = os.environ.get("SLOWBOOK_CUDA")
    if not named:
        return None
    if not re.fullmatch(r"1[1-9](\.[0-9]+){0,2}", named):
        raise CannotInstall(
            "SLOWBOOK_CUDA={} is not a CUDA of 11 or later. Give the version that nvidia-smi "
            "shows on a node, such as 12.8.".format(named)
        )
    cuda = (*parse_version(named), 0)[:2]
    return Gpu("the nodes' GPUs", _assumed_capability(cuda, _slurm_resources()), cuda, True)


def slurm_gpu() -> Optional[Gpu]:
    """Guess a cluster's GPU from what Slurm lists. Return None if none could be NVIDIA's."""
    listed = _slurm_resources()
    if all(_OTHER_MAKERS.search(kind) for kind in re.findall(r"\bgpu:[^,\s]+", listed)):
        return None
    capability = _assumed_capability(_ASSUMED_CUDA, listed)
    return Gpu("the GPUs that Slurm lists", capability, _ASSUMED_CUDA, True)


def _slurm_resources() -> str:
    """Return the generic resources, such as GPUs, that Slurm's sinfo lists, or "" if it fails."""
    try:
        return _output("sinfo", "--noheader", "--format=%G", seconds=10)
    except (OSError, subprocess.SubprocessError):
        return ""


def _assumed_capability(cuda: Version, listed: str) -> Version:
    """Guess the compute capability of a cluster's oldest GPU, from its CUDA and sinfo's listing."""
    # A driver before CUDA 12.8 supports no GPU that is too new for builds made for the oldest GPUs.
    if cuda < (12, 8) or re.search(r"\b(p100|p40|gtx_?10)", listed, re.IGNORECASE):
        return (6, 0)
    return (7, 0) if "v100" in listed.lower() else (8, 9)


def find_conda() -> Optional[str]:
    """Return the path of micromamba, mamba or conda, or None if pip is to be used.

    The environment variable SLOWBOOK_INSTALLER can name one of them, or "pip".
    """
    wanted = os.environ.get("SLOWBOOK_INSTALLER")
    if wanted:
        return None if wanted == "pip" else shutil.which(wanted) or wanted
    # If conda or mamba is a shell function, only an environment variable gives the program's path.
    names = ["micromamba", "mamba", "conda", os.getenv("MAMBA_EXE"), os.getenv("CONDA_EXE")]
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


def conda_create(conda: str, prefix: str, specs: List[str]) -> List[str]:
    """Return the command that creates an environment from conda-forge."""
    options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
    return [conda, "create", "--prefix", prefix, *options, *specs]


def conda_torch(version: str, gpu: Optional[Gpu]) -> List[str]:
    """Return the conda package specs for a release of torch, naming its CPU or CUDA build."""
    if gpu is None:
        return ["pytorch {} cpu*".format(version)]
    oldest, newest = gpu.cuda_range()
    cudnn = ["cudnn <9.11"] if gpu.capability < (7, 5) else []  # later ones refuse such cards
    return [
        # cuda-version is only the runtime: a build for an older CUDA would satisfy it too.
        "pytorch {},>={} cuda*".format(version, dotted(gpu.oldest_torch())),
        "cuda-version >={},<{}".format(dotted(oldest), newest[0] + 1),
        *cudnn,
    ]


def venv_commands(base: str, prefix: str) -> List[List[str]]:
    """Return commands that make a virtual environment with pip in it, from the Python `base`."""
    if _printed_version(base, "import ensurepip; print(ensurepip.version())"):
        return [[base, "-m", "venv", prefix]]
    # Debian and Colab ship Python without ensurepip, so another Python's pip installs the first.
    for python in (base, sys.executable):
        if (
            _printed_version(python, "import pip; print(pip.__version__)")
            >= _PIP_WITH_PYTHON_OPTION
        ):
            into = ["--python", os.path.join(prefix, "bin", "python")]
            return [
                [base, "-m", "venv", "--without-pip", prefix],
                [python, "-m", "pip", *into, "install", "--quiet", "pip"],
            ]
    raise CannotInstall(
        "{} has neither ensurepip nor pip {} or later, so it cannot make an environment. Install "
        "its venv package (on Debian or Ubuntu, `apt install python3-venv`), or micromamba, and "
        "try again.".format(base, dotted(_PIP_WITH_PYTHON_OPTION))
    )


def pip_torch(python: str, version: str) -> List[str]:
    """Return the command that installs a release of torch with pip."""
    index = os.environ.get("SLOWBOOK_TORCH_INDEX")
    options = ["--quiet", "--only-binary=:all:", *(["--index-url", index] if index else [])]
    return [python, "-m", "pip", "install", *options, "torch==" + version]


def why_wheel_cannot_run(version: str, gpu: Optional[Gpu]) -> Optional[str]:
    """Return why a torch release's default pip wheel cannot run on the GPU, or None if it can."""
    if gpu is None or os.environ.get("SLOWBOOK_TORCH_INDEX"):
        return None
    release = parse_version(version)
    cuda = next(cuda for first, cuda in _WHEEL_CUDA if release >= first)
    oldest, newest = gpu.cuda_range()
    # The CUDA 12.8 wheels leave out cards before Volta, though that CUDA still has them.
    if oldest <= cuda <= newest and not (cuda >= (12, 8) and gpu.capability < (7, 0)):
        return None
    return (
        "The wheel of torch {} is built with CUDA {}, which cannot run on {}. Choose another "
        "release, install micromamba, or set SLOWBOOK_TORCH_INDEX to an index with a build "
        "that suits it.".format(version, dotted(cuda), gpu)
    )


def check_command(python: str, gpu: Optional[Gpu]) -> List[str]:
    """Return a command that fails unless torch computes on the device that it was chosen for."""
    # Run a matrix product (cuBLAS) and a convolution (cuDNN): each library has its own GPU range.
    code = (
        "import torch; x = torch.ones(8, 8, 8, 8, device={!r}); "
        "torch.nn.functional.conv2d(x @ x, x).sum().item()"
    )
    if gpu and gpu.remote:  # only the kind of build can be checked from here
        code += "; assert torch.version.cuda, 'This torch is a CPU-only build.'"
    return [python, "-c", code.format("cuda" if gpu and not gpu.remote else "cpu")]


def _printed_version(python: str, code: str) -> Version:
    """Run code in a Python, and return the version that it prints, or () if it fails."""
    try:
        return parse_version(_output(python, "-c", code))
    except (OSError, subprocess.SubprocessError):
        return ()


def _output(*command: str, seconds: float = 60) -> str:
    """Run a command, and return its standard output."""
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=seconds)
    return done.stdout
