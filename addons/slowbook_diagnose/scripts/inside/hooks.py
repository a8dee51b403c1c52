"""The functions of torch and the trainers that slowbook hooks, as "module:Class.function".

tests/diagnose/test_hooks.py fails if an installed release lacks one. The sandbox has its own table,
of the functions that open files, in natives.py.
"""

from slowbook.worker import hooks as library
from slowbook_sandbox.inside import trackers

_DISTRIBUTED = ("torch.distributed", "torch.distributed.distributed_c10d")
_MULTIPROCESSING = ("torch.multiprocessing", "torch.multiprocessing.spawn")

# Steps and batches.
LOADER_MADE, LOADER_ITERATED = library.LOADER_MADE, library.LOADER_ITERATED
BACKWARD = "torch.autograd:backward"
TENSOR_BACKWARD = "torch:Tensor.backward"
GRAPH_CAPTURED = "torch.cuda:CUDAGraph.capture_end"
GRAPH_REPLAYED = "torch.cuda:CUDAGraph.replay"
WORKER_LOOP = "torch.utils.data._utils.worker:_worker_loop"

# Hooked to find the user's line that creates an object or switches a setting on.
MODULE_MADE = "torch.nn:Module.__init__"
OPTIMIZER_MADE = "torch.optim:Optimizer.__init__"
COMPILED = "torch:compile"
HOOK_REGISTERED = (
    "torch.nn:Module.register_forward_hook",
    "torch.nn:Module.register_forward_pre_hook",
    "torch.nn:Module.register_backward_hook",
    "torch.nn:Module.register_full_backward_hook",
    "torch:Tensor.register_hook",
)
ANOMALY_SET = "torch:set_anomaly_enabled"
PROFILER_MADE = "torch.profiler:profile.__init__"
PROFILER_STARTED = "torch.autograd.profiler:profile._start_trace"

# Trainers and their settings.
TRAINING_ARGUMENTS_MADE = trackers.TRAINING_ARGUMENTS_MADE
PUSHED_TO_HUB = trackers.PUSHED_TO_HUB
TOKENIZED = "transformers.tokenization_utils_base:PreTrainedTokenizerBase.__call__"
LIGHTNING_TRAINER_MADE = (
    "lightning.pytorch.trainer.trainer:Trainer.__init__",
    "pytorch_lightning.trainer.trainer:Trainer.__init__",
)
# If the job imports Hydra before torch, the second module already has its own reference to run_job.
HYDRA_RUN = "hydra.core.utils:run_job", "hydra._internal.hydra:run_job"

# Full runs and dry runs.
_FETCHERS = ("_MapDatasetFetcher", "_IterableDatasetFetcher")
_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
TENSORS_SAVED = (
    "torch:save",
    "torch.jit:save",
    "torch.jit:ScriptModule.save",
    "safetensors.torch:save_file",
    *("numpy:" + name for name in ("save", "savez", "savez_compressed", "savetxt")),
    "pickle:dump",
)
INDEX_DRAWN = "torch.utils.data.dataloader:_BaseDataLoaderIter._next_index"
FETCHED = tuple(f"torch.utils.data._utils.fetch:{name}.fetch" for name in _FETCHERS)
LOADER_READ = "torch.utils.data:DataLoader.__getattribute__"
SEEDED = ("torch:manual_seed", "torch:seed")
PERMUTATION = "torch:randperm"
NORMAL_NOISE = ("torch:randn", "torch:randn_like")
DROPOUT = tuple("torch.nn.functional:dropout" + suffix for suffix in ("", "1d", "2d", "3d"))
ATTENTION = "torch.nn.functional:scaled_dot_product_attention"
RECURRENT = tuple(f"torch.nn:{name}.forward" for name in ("RNN", "LSTM", "GRU"))
LIGHTNING_FIT_BEGUN = tuple(n + ".loops.fit_loop:_FitLoop.on_run_start" for n in _LIGHTNINGS)
LIGHTNING_EVALUATES = tuple(n + ".loops.evaluation_loop:_EvaluationLoop.run" for n in _LIGHTNINGS)
TRAINER_TOLD = "transformers.trainer_callback:CallbackHandler.call_event"

# Ranks.
TORCHRUN = "torch.distributed.run:run"
PROCESSES_STARTED = tuple(name + ":start_processes" for name in _MULTIPROCESSING)
SPAWNED = "torch.multiprocessing.spawn:_wrap"
GROUP_JOINED = tuple(name + ":init_process_group" for name in _DISTRIBUTED)
COLLECTIVE_AWAITED = "torch.distributed:Work.wait"


def all_names() -> set[str]:
    """Return the name of every function that slowbook hooks."""
    tables = {**vars(library), **globals()}
    listed = [value for name, value in tables.items() if name.isupper() and name[0] != "_"]
    return {name for hook in listed for name in ([hook] if isinstance(hook, str) else hook)}
