"""Set-up's choice of build, and what a login node submits. Nothing is installed."""

import importlib.util
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import yaml

from slowbook.book import preflight, slurm
from slowbook.environments import builds
from slowbook.errors import BadInput
from support import ROOT, program

PYTHON = 'echo "python $*" >> calls'
CONDA = (
    'echo "override=$CONDA_OVERRIDE_CUDA $*" >> calls; mkdir -p "$3/bin"; cp tools/python "$3/bin"'
)


@pytest.fixture
def set_up(monkeypatch, tmp_path):
    """Return a function that sets up on a machine with no GPU, and returns the calls made."""
    spec = importlib.util.spec_from_file_location("setup_env", ROOT / "scripts/setup_env.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    for name in ("environment.yml", "pyproject.toml"):
        Path(name).write_text((ROOT / name).read_text())
    script.ROOT, script.VENV = tmp_path, tmp_path / ".venv"
    script.PYTHON, script.READY = str(script.VENV / "bin/python"), script.VENV / "ready"
    program("tools/python", PYTHON)
    program("tools/nvidia-smi", "exit 9")
    monkeypatch.setenv("PATH", str(tmp_path / "tools"), prepend=os.pathsep)
    monkeypatch.setenv("SLOWBOOK_INSTALLER", program("tools/conda", CONDA))
    for name in (
        "SLOWBOOK_CUDA",
        "SLOWBOOK_CPU_ONLY",
        "CONDA_OVERRIDE_CUDA",
        "PIP_ROOT_USER_ACTION",
    ):
        monkeypatch.setenv(name, "")

    def run(gres="(null)", **variables):
        program("tools/sinfo", f"echo '{gres}'")
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        Path("calls").write_text("")
        script.main()
        return Path("calls").read_text()

    run.script = script
    return run


@pytest.mark.parametrize("gres", ["gpu:4", "(null)\ngpu:a100:8(S:0-1)", "gpu:mi250:4,gpu:t4:1"])
def test_a_login_node_gets_a_cuda_build_where_slurm_lists_gpus(set_up, gres):
    calls = set_up(gres)
    assert "override=12.8" in calls and "cuda* cuda-version >=11.8,<13" in calls
    assert "assert torch.version.cuda" in calls and "device='cuda'" not in calls


@pytest.mark.parametrize("gres", ["(null)", "gpu:mi250:8", "tmpfs:100G"])
def test_a_cluster_without_nvidia_gpus_gets_a_cpu_build(set_up, gres):
    assert "cpu*" in set_up(gres)


def test_the_gpus_of_a_cluster_can_be_declined(set_up):
    assert "cpu*" in set_up("gpu:4", SLOWBOOK_CPU_ONLY="1")


def test_naming_the_nodes_cuda_rebuilds_once_and_the_build_is_then_kept(set_up):
    assert "cpu*" in set_up()
    assert "override=13.0" in set_up(SLOWBOOK_CUDA="13")
    assert "<13" in set_up(SLOWBOOK_CUDA="12.4")
    assert set_up() == set_up(SLOWBOOK_CUDA="") == set_up("gpu:4") == ""


def test_a_cuda_that_is_no_version_is_refused(set_up):
    with pytest.raises(set_up.script.builds.CannotInstall, match="such as 12.8"):
        set_up(SLOWBOOK_CUDA="yes")


@pytest.mark.parametrize(
    ("cuda", "gres", "release"),
    [("12.6", "gpu:4", "2.7.1"), ("12.8", "gpu:a100:4", "2.10.0"), ("13", "gpu:p100:2", "2.7.1")],
)
def test_with_pip_a_login_node_gets_a_wheel_that_the_nodes_can_run(
    set_up, monkeypatch, cuda, gres, release
):
    program("tools/sinfo", f"echo '{gres}'")
    monkeypatch.setenv("SLOWBOOK_CUDA", cuda)
    monkeypatch.delenv("SLOWBOOK_TORCH_INDEX", raising=False)
    commands = set_up.script.pip_commands(builds.named_gpu())
    assert any(f"torch=={release}" in command for command in commands)


def test_an_environment_that_conda_made_can_be_activated(set_up):
    set_up()
    steps = ". .venv/bin/activate; command -v python; deactivate; echo $PATH"
    said = subprocess.check_output(["sh", "-c", steps], text=True).splitlines()
    assert said == [set_up.script.PYTHON, os.environ["PATH"]]


def test_srun_is_given_the_cores_too(monkeypatch):
    executor = MagicMock()
    monkeypatch.setattr("submitit.SlurmExecutor", executor)
    asked = job()
    asked.notebook.name = "mine"
    slurm._submit(asked, SimpleNamespace(folder=Path()), slurm.SlurmResources(cpus=8))
    given = executor.return_value.update_parameters.call_args.kwargs
    assert given["srun_args"] == ["--cpus-per-task=8"]


def test_the_environment_file_installs_slowbook_and_leaves_torch_to_conda(set_up):
    *specs, by_pip = yaml.safe_load(Path("environment.yml").read_text())["dependencies"]
    assert by_pip == {"pip": ["detect-secrets>=1.5", "grimp", "import-linter", "--editable ."]}
    renamed = {"pytorch": "torch", "nbconvert-core": "nbconvert", "seaborn-base": "seaborn"}
    listed = {re.sub(r"^[\w-]+", lambda name: renamed.get(name[0], name[0]), s) for s in specs}
    assert listed | set(by_pip["pip"]) >= set(
        tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    )
    created = set_up.script.conda_commands("conda", None)[0]
    assert created[-len(specs) :] == [
        s.replace("pytorch>=2.1", "pytorch >=2.1 cpu*") for s in specs
    ]


def test_set_up_makes_an_environment_without_ensurepip(set_up, monkeypatch):
    python = program("tools/bare", 'case "$2" in *ensurepip*) exit 1;; *) echo 24.1.2;; esac')
    monkeypatch.setattr(sys, "executable", python)
    assert "--without-pip" in set_up.script.pip_commands(None)[0]


def job(device="cpu", budget=None):
    notebook = SimpleNamespace(budgets={"cpu": 120, "cuda": 480})
    return SimpleNamespace(values={"device": device, "budget": budget}, notebook=notebook)


@pytest.mark.parametrize("cuda", [None, "12.8"])
def test_a_gpu_job_is_refused_before_submitting_if_torch_is_cpu_only(monkeypatch, cuda):
    Path("version.py").write_text(f"cuda = {cuda!r}\nhip = None")
    found = SimpleNamespace(origin="__init__.py")
    monkeypatch.setattr(slurm.importlib.util, "find_spec", lambda name: found)
    # These jobs have no `create_run`, so one that is let through stops there.
    error, text = (AttributeError, "create_run") if cuda else (BadInput, "SLOWBOOK_CUDA")
    with pytest.raises(error, match=text):
        next(slurm.run_all([job(), job("cuda")], slurm.SlurmResources(), print))


def test_the_default_time_limit_covers_the_ceiling_or_else_the_budget():
    assert slurm._default_minutes(job()) == 15 + 2 * preflight.CEILING_FACTOR * 8
    assert slurm._default_minutes(job(budget=60)) == 15 + 2
