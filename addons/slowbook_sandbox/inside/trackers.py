"""Switch off experiment trackers and trainers' uploads, so the sandbox need not stop the job."""

import glob
import os
import sys
from typing import Any

from slowbook.worker import patching
from slowbook.worker.process import scratch

TRAINING_ARGUMENTS_MADE = "transformers.training_args:TrainingArguments.__post_init__"
PUSHED_TO_HUB = "transformers.trainer:Trainer.push_to_hub"
VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "DISABLED",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def switch_off() -> None:
    """Disable experiment trackers, or point them at the trial's temporary folder."""
    store = "file:" + os.path.join(scratch.folder(), "mlruns")
    os.environ.update(VARIABLES, MLFLOW_TRACKING_URI=store)
    # An argument overrides an environment variable, and scripts often pass these arguments.
    patching.wrap("wandb:init", _starting_wandb)
    patching.wrap(["wandb:login", PUSHED_TO_HUB], lambda *_, **__: False)
    patching.wrap("mlflow:set_tracking_uri", lambda original, *_, **__: original(store))
    patching.wrap(
        "mlflow:MlflowClient.__init__",
        lambda original, client, *_, **__: original(client, store, store),
    )
    patching.wrap(TRAINING_ARGUMENTS_MADE, _not_pushing)


def _not_pushing(complete: Any, arguments: Any) -> None:
    """Finish creating TrainingArguments, with `push_to_hub` off."""
    arguments.push_to_hub = False
    complete(arguments)


def _starting_wandb(init: Any, *arguments: Any, **options: Any) -> Any:
    """Call `wandb.init` in disabled mode, with artifacts read from the local disk."""
    run = init(*arguments, **dict(options, mode="disabled"))
    run.use_artifact = vars(sys.modules["wandb"])["use_artifact"] = _LocalArtifact
    return run


class _LocalArtifact:
    """Stands in for a W&B artifact, using the copy downloaded by an ordinary run of the script."""

    def __init__(self, artifact_or_name: Any, *_: Any, **__: Any) -> None:
        self.name = getattr(artifact_or_name, "name", artifact_or_name).rpartition("/")[2]
        self.metadata: Any = {}

    def download(self, root: Any = None, *_: Any, **__: Any) -> str:
        """Return the folder of the W&B artifact's existing local copy, without downloading."""
        folder = os.environ.get("WANDB_ARTIFACT_DIR", "artifacts")
        named = os.path.abspath(os.path.join(folder, self.name))
        # An alias, such as latest, is downloaded under the version that it stood for.
        versions = glob.glob(glob.escape(named.rpartition(":")[0] or named) + ":v*")
        newest = max(versions, key=os.path.getmtime, default=named)
        return os.fspath(root or (named if os.path.isdir(named) else newest))

    def file(self, root: Any = None) -> str:
        """Return the path of the single file in the W&B artifact's local copy."""
        folder = self.download(root)
        return os.path.join(folder, os.listdir(folder)[0])
