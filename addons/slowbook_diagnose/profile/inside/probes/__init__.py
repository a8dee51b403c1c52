"""The probes. Each gives the field of `Evidence` under which it is listed here."""

from slowbook_diagnose.profile.inside.probes.allocator import PageFaults
from slowbook_diagnose.profile.inside.probes.calls import CallKinds, Unweighed
from slowbook_diagnose.profile.inside.probes.ddp import Ddp
from slowbook_diagnose.profile.inside.probes.debugging import Debugging
from slowbook_diagnose.profile.inside.probes.gpu import GpuTrace
from slowbook_diagnose.profile.inside.probes.growth import Growth
from slowbook_diagnose.profile.inside.probes.lines import SlowLines
from slowbook_diagnose.profile.inside.probes.loading import Alone, Batches
from slowbook_diagnose.profile.inside.probes.optimizer import OptimizerForms
from slowbook_diagnose.profile.inside.probes.padding import Padding
from slowbook_diagnose.profile.inside.probes.rates import Rates
from slowbook_diagnose.profile.inside.probes.repeats import Prefixes, RepeatedCalls, Samples
from slowbook_diagnose.profile.inside.probes.replayed import FewerThreads, Profiling, TwiceOver
from slowbook_diagnose.profile.inside.probes.tables import Tables
from slowbook_diagnose.profile.inside.probes.workers import Workers

# In the order in which they look. Once one has replayed, the job gets no more real batches.
PROBES = {
    "growth": Growth,  # first, before other probes' steps add to what the job holds
    "calls": CallKinds,
    "rates": Rates,
    "ddp": Ddp,
    "debugging": Debugging,
    "tables": Tables,
    "optimizer": OptimizerForms,
    "padding": Padding,
    "prefix": Prefixes,
    "repeated": RepeatedCalls,
    "steady_samples": Samples,
    "unweighed_ratio": Unweighed,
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
