"""The probes: extra measurements of a running job. Each fills the `Evidence` field of its name."""

from slowbook_diagnose.profile.inside.probes.allocator import PageFaultsProbe
from slowbook_diagnose.profile.inside.probes.calls import AttentionWeightsProbe, CallKinds
from slowbook_diagnose.profile.inside.probes.ddp import Ddp
from slowbook_diagnose.profile.inside.probes.debugging import Debugging
from slowbook_diagnose.profile.inside.probes.embeddings import EmbeddingsProbe
from slowbook_diagnose.profile.inside.probes.gpu import GpuTrace
from slowbook_diagnose.profile.inside.probes.growth import Growth
from slowbook_diagnose.profile.inside.probes.lines import SlowLines
from slowbook_diagnose.profile.inside.probes.loading import BatchesProbe, LoaderAloneProbe
from slowbook_diagnose.profile.inside.probes.optimizer import OptimizerForms
from slowbook_diagnose.profile.inside.probes.padding import PaddingProbe
from slowbook_diagnose.profile.inside.probes.rates import Rates
from slowbook_diagnose.profile.inside.probes.repeats import (
    Prefixes,
    RepeatedCalls,
    SteadySamplesProbe,
)
from slowbook_diagnose.profile.inside.probes.replayed import (
    FewerThreads,
    OperatorsProbe,
    ReplayProbe,
)
from slowbook_diagnose.profile.inside.probes.workers import Workers

# The probes run in this order. Once one has preloaded batches, the job gets no more real ones.
PROBES = {
    "growth": Growth,  # first, before other probes' steps add to what the job holds
    "calls": CallKinds,
    "rates": Rates,
    "ddp": Ddp,
    "debugging": Debugging,
    "embeddings": EmbeddingsProbe,
    "optimizer": OptimizerForms,
    "padding": PaddingProbe,
    "prefix": Prefixes,
    "repeated": RepeatedCalls,
    "steady_samples": SteadySamplesProbe,
    "unweighed_ratio": AttentionWeightsProbe,
    "workers": Workers,
    "lines": SlowLines,
    "gpu_trace": GpuTrace,
    "replay": ReplayProbe,
    "fewer_threads": FewerThreads,
    "loading": BatchesProbe,
    "operators": OperatorsProbe,
    "faults": PageFaultsProbe,  # it cannot be undone
    "loader_alone": LoaderAloneProbe,
}
