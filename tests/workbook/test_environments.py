import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from slowbook.environments import builds, cache
from slowbook.environments import releases as environments
from slowbook.environments.builds import Gpu
from slowbook.errors import Unavailable
from support import program, slowbook

H100 = Gpu("H100", (9, 0), (12, 4))


@pytest.fixture
def installer(monkeypatch):
    """Install a conda that logs its calls, and makes a python that ends as `check` says."""

    def make(check="exit 0"):
        python = program("tools/python", check)
        script = f'echo "$@" >> calls; mkdir -p "$3/bin"; cp "{python}" "$3/bin/python"'
        monkeypatch.setenv("SLOWBOOK_INSTALLER", program("tools/conda", script))
        return lambda: Path("calls").read_text().splitlines()

    return make


def test_an_environment_is_built_once_from_conda_forge_alone(installer):
    calls = installer()
    assert len({environments.interpreter("2.3.1", None, print) for _ in range(2)}) == 1
    (call,) = calls()
    assert "--override-channels --channel conda-forge pytorch 2.3.1.* cpu*" in call


def test_a_half_built_environment_is_built_again(installer):
    calls = installer()
    prefix = Path(environments.interpreter("2.3.1", None, print)).parent.parent
    (prefix / cache.READY).unlink()
    environments.interpreter("2.3.1", None, print)
    assert len(calls()) == 2


def test_a_build_that_cannot_use_the_gpu_is_refused_and_removed(installer):
    calls = installer("echo no kernel image at https://me:secret@index.example/x; exit 1")
    with pytest.raises(Unavailable, match="no kernel image") as raised:
        environments.interpreter("2.3.1", H100, print)
    assert "secret" not in str(raised.value)
    assert all("cuda* cuda-version >=12.0,<13" in call and "cpu*" not in call for call in calls())
    assert not list(cache.folder().glob("*/"))


@pytest.mark.parametrize(
    ("version", "gpu", "runs"),
    [
        ("2.3.1", H100, True),
        ("1.13.1", H100, False),
        ("2.13.0", H100, False),
        ("2.13.0", Gpu("H100", (9, 0), (13, 0)), True),
        ("2.3.1", Gpu("T4", (7, 5), (11, 4)), False),
        ("2.3.1", Gpu("B200", (10, 0), (13, 0)), False),
        ("2.13.0", Gpu("V100", (7, 0), (13, 0)), False),
        ("2.10.0", Gpu("P100", (6, 0), (12, 8)), False),
        ("2.7.1", Gpu("P100", (6, 0), (12, 8)), True),
    ],
)
def test_a_wheel_is_checked_against_card_and_driver(version, gpu, runs):
    assert (builds.why_wheel_cannot_run(version, gpu) is None) == runs


def test_an_unsuitable_wheel_is_refused_before_anything_is_installed(monkeypatch):
    monkeypatch.setenv("SLOWBOOK_INSTALLER", "pip")
    monkeypatch.setattr(sys, "executable", program("tools/python", "touch started"))
    with pytest.raises(Unavailable, match="cannot run on H100"):
        environments.interpreter("2.13.0", H100, print)
    assert not Path("started").exists()


def test_a_release_older_than_the_card_is_refused_before_anything_is_installed(installer):
    installer()
    b200 = Gpu("B200", (10, 0), (12, 8))
    with pytest.raises(Unavailable, match="Choose 2.7 or later"):
        environments.interpreter("2.3.1", b200, print)
    assert not Path("calls").exists()
    assert builds.conda_torch(">=2.1", b200)[0] == "pytorch >=2.1,>=2.7 cuda*"


def test_the_gpu_is_read_from_the_driver(monkeypatch):
    script = '[ "$1" ] && echo "NVIDIA H100, 9.0" || echo "| Driver 550.1 CUDA Version: 12.4 |"'
    monkeypatch.setenv("PATH", os.path.dirname(program("tools/nvidia-smi", script)))
    assert builds.find_gpu() == H100._replace(name="NVIDIA H100")


def test_offline_only_the_cache_is_used(installer, monkeypatch):
    calls = installer()
    cached = environments.interpreter("2.3.1", None, print)
    monkeypatch.setenv("SLOWBOOK_OFFLINE", "1")
    assert environments.interpreter("2.3.1", None, print) == cached
    with pytest.raises(Unavailable, match="not cached"):
        environments.interpreter("2.1.2", None, print)
    assert len(calls()) == 1


def test_two_commands_at_once_build_it_once(installer):
    calls = installer("sleep 0.3")
    code = "from slowbook.environments import releases as e; e.interpreter('2.3.1', None, print)"
    processes = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0] and len(calls()) == 1


def test_an_environment_is_listed_and_is_removed_only_when_not_in_use(installer):
    installer()
    prefix = Path(environments.interpreter("2.3.1", None, print)).parent.parent
    assert "torch-2.3.1-cpu" in slowbook("environments").stdout
    refused = slowbook("environments", "--remove-all")
    assert refused.returncode == 2 and "in use" in refused.stderr and prefix.exists()
    cache._in_use.pop(prefix).close()
    assert "Did you mean torch-2.3.1-cpu" in slowbook("environments", "--remove", "2.3").stderr
    assert slowbook("environments", "--remove", prefix.name).returncode == 0
    assert not prefix.exists()


@pytest.mark.parametrize("nesting", ['{"pytorch": %s}', '{"result": {"pkgs": %s}}'])
def test_releases_are_those_served_for_the_device(monkeypatch, nesting):
    served = [("2.10.0", "cpu_mkl"), ("2.9.1", "cpu_generic"), ("2.9.0", "cuda129")]
    answer = nesting % json.dumps([{"version": v, "build": build} for v, build in served])
    monkeypatch.setenv("SLOWBOOK_INSTALLER", program("tools/conda", f"echo '{answer}'"))
    assert environments.served(None) == ["2.9.1", "2.10.0"]
    assert environments.served(H100) == ["2.9.0"]


def python_without_ensurepip(pip):
    """Return a Python as Debian ships it, which logs its calls and copies itself as a venv."""
    script = f"""echo "$@" >> calls
    case "$*" in
        *ensurepip*) exit 1;;
        *pip.__version__*) {f"echo {pip}" if pip else "exit 1"};;
        "-m venv --without-pip"*) mkdir -p "$4/bin"; cp "$0" "$4/bin/python";;
        "-m venv"*) exit 1;;
    esac"""
    return program("tools/python", script)


@pytest.fixture
def only_python(monkeypatch):
    def use(python):
        monkeypatch.setenv("SLOWBOOK_INSTALLER", "pip")
        monkeypatch.setattr(sys, "executable", python)
        monkeypatch.setattr(environments, "_base_pythons", lambda: {"3.12": python})

    return use


def test_an_environment_is_built_without_ensurepip(only_python):
    only_python(python_without_ensurepip(pip="24.1.2"))
    python = environments.interpreter("2.3.1", None, print)
    assert f"-m pip --python {python} install --quiet pip" in Path("calls").read_text()


@pytest.mark.parametrize("pip", [None, "22.0.2"])
def test_without_a_usable_pip_either_the_fix_is_given(only_python, pip):
    only_python(python_without_ensurepip(pip))
    with pytest.raises(Unavailable, match="apt install python3-venv"):
        environments.interpreter("2.3.1", None, print)


PIP_312, PIP_313 = ["2.2.0", "2.2.2", "2.3.1", "2.4.0"], ["2.5.0", "2.5.1", "2.6.0"]


@pytest.mark.parametrize(
    ("installer_name", "served", "gpu", "chosen"),
    [
        ("conda", ["2.0.0", "2.1.2", "2.3.0", "2.3.1", "2.4.0"], H100, ["2.1.2", "2.3.1"]),
        ("pip", PIP_312, H100, ["2.2.0", "2.3.1"]),
        ("pip", PIP_313, None, ["2.5.0", "2.6.0"]),
        ("conda", ["2.1.2", "2.7.1", "2.8.0"], Gpu("5090", (12, 0), (12, 8)), ["2.7.1", "2.8.0"]),
        ("pip", ["2.7.1", "2.8.0", "2.9.0"], Gpu("5090", (12, 0), (12, 8)), ["2.8.0", "2.9.0"]),
    ],
)
def test_two_releases_are_chosen_that_can_run(monkeypatch, installer_name, served, gpu, chosen):
    monkeypatch.setenv("SLOWBOOK_INSTALLER", installer_name)
    monkeypatch.delenv("SLOWBOOK_TORCH_INDEX", raising=False)
    monkeypatch.setattr(environments, "served", lambda gpu: served)
    assert environments.nearest_two("2.1.2", "2.3.1", gpu) == chosen


def test_the_release_that_a_refusal_names_is_not_refused(monkeypatch):
    monkeypatch.setenv("SLOWBOOK_INSTALLER", "pip")
    monkeypatch.delenv("SLOWBOOK_TORCH_INDEX", raising=False)
    with pytest.raises(Unavailable, match="Choose 2.8 or later"):
        environments.interpreter("2.7.1", Gpu("5090", (12, 0), (12, 8)), print)


def test_a_broken_driver_is_not_taken_for_the_lack_of_a_gpu(monkeypatch):
    script = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
    monkeypatch.setenv("PATH", os.path.dirname(program("tools/nvidia-smi", script)))
    with pytest.raises(builds.CannotInstall, match="version mismatch.*SLOWBOOK_CPU_ONLY"):
        builds.find_gpu()
