"""The probes. Each gives the field of `Evidence` under which it is listed here."""

from slowbook.diagnose.probe.evidence.allocator import PageFaults
from slowbook.diagnose.probe.evidence.batching import Batching
from slowbook.diagnose.probe.evidence.calls import CallKinds, Evaluation, Unweighed
from slowbook.diagnose.probe.evidence.ddp import Ddp
from slowbook.diagnose.probe.evidence.debugging import Debugging
from slowbook.diagnose.probe.evidence.gpu import GpuTrace
from slowbook.diagnose.probe.evidence.growth import Growth
from slowbook.diagnose.probe.evidence.lines import SlowLines
from slowbook.diagnose.probe.evidence.loading import Alone, Batches
from slowbook.diagnose.probe.evidence.optimizer import OptimizerForms
from slowbook.diagnose.probe.evidence.padding import Padding
from slowbook.diagnose.probe.evidence.rates import Rates
from slowbook.diagnose.probe.evidence.repeats import Prefixes, RepeatedCalls, Samples
from slowbook.diagnose.probe.evidence.replayed import FewerThreads, Profiling, TwiceOver
from slowbook.diagnose.probe.evidence.tables import Tables
from slowbook.diagnose.probe.evidence.workers import Workers

# In the order in which they look. Once one has replayed, the job gets no more real batches.
PROBES = {
    "growth": Growth,  # first, before other probes' steps add to what the job holds
    "calls": CallKinds,
    "rates": Rates,
    "ddp": Ddp,
    "debugging": Debugging,
    "tables": Tables,
    "evaluation": Evaluation,
    "optimizer": OptimizerForms,
    "padding": Padding,
    "prefix": Prefixes,
    "repeated": RepeatedCalls,
    "steady_samples": Samples,
    "unweighed_ratio": Unweighed,
    "batching": Batching,
    "workers": Workers,
    "lines": SlowLines,
    "gpu_trace": GpuTrace,
    "replay": TwiceOver,
    "fewer_threads": FewerThreads,
    "loading": Batches,
    "operators": Profiling,
    "faults": PageFaults,  # it cannot be undone
    "loader_alone": Alone,
}
