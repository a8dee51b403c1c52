"""Build an environment that has one release of torch, and a job's other packages."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from slowbook.environments import builds, cache
from slowbook.errors import Unavailable

# These packages are compiled against one release of torch, so each environment needs its own.
COMPANIONS = ("torchvision", "torchaudio")
_SURVEY = """
import importlib.metadata as m, json, site, sys
versions = {(d.metadata["Name"] or "").lower(): d.version for d in list(m.distributions())[::-1]}
sites = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
print(json.dumps(["%d.%d" % sys.version_info[:2], sites, versions]))
"""
# addsitedir also reads the job's own .pth files, such as those of editable installs.
_LINK = """
import pathlib, site, sys
lines = ["import site; site.addsitedir(%r)\\n" % folder for folder in sys.argv[1:]]
pathlib.Path(site.getsitepackages()[0], "the_job.pth").write_text("".join(lines))
"""


def interpreter(job: str, version: str, gpu: builds.Gpu | None, say: Callable[[str], None]) -> str:
    """Return the path of a Python that has torch `version` and the user's other packages.

    `job` is the path of the user's own Python. The environment is built if it is not cached.
    """
    python, sites, installed = json.loads(cache.run([job, "-c", _SURVEY]).splitlines()[-1])
    companions = [name for name in COMPANIONS if name in installed]
    numpy = installed.get("numpy", "")
    is_too_new = builds.parse_version(version) < (2, 3) and builds.parse_version(numpy) >= (2,)
    others = [*companions, "numpy<2" if is_too_new else f"numpy=={numpy}"] if numpy else companions

    def recipes(prefix: Path) -> list[cache.Recipe]:
        """Return the alternative lists of commands that build the environment, in order to try."""
        new_python, installs = str(prefix / "bin/python"), []
        if conda := builds.find_conda():
            specs = [f"python {python}.*", *builds.conda_torch(f"{version}.*", gpu), *others]
            installs.append([builds.conda_create(conda, str(prefix), specs)])
        if problem := builds.why_wheel_cannot_run(version, gpu):
            if not installs:
                raise Unavailable(problem)
        else:
            wanted = version if version.count(".") == 2 else f"{version}.*"
            wheels = [*builds.pip_torch(new_python, wanted), *others]
            installs.append([*builds.venv_commands(job, str(prefix)), wheels])
        finish = [[new_python, "-c", _LINK, *sites], builds.check_command(new_python, gpu)]
        return [[*commands, *finish] for commands in installs]

    digest = hashlib.sha256(repr([python, sites, others, gpu and gpu.cuda_range()]).encode())
    try:
        return cache.python(f"torch-{version}-beside-{digest.hexdigest()[:6]}", recipes, say)
    except (Unavailable, builds.CannotInstall) as error:
        raise Unavailable(
            f"Could not install torch {version} for the job's Python {python}. Choose a release "
            f"that was built for it. {error}"
        ) from error
