"""The probes. Each gives the field of `Evidence` under which it is listed here."""

from .calls import CallKinds, Evaluation
from .ddp import Ddp
from .debugging import Debugging
from .gpu import GpuTrace
from .growth import Growth
from .loading import Alone, Batches
from .optimizer import OptimizerForms
from .padding import Padding
from .precision import Precision
from .replayed import FewerThreads, Profiling, TwiceOver
from .tables import Tables
from .workers import Workers

# In the order in which they look. Once one has replayed, the job gets no more real batches.
PROBES = {
    "growth": Growth,  # first, before other probes' steps add to what the job holds
    "calls": CallKinds,
    "ddp": Ddp,
    "debugging": Debugging,
    "tables": Tables,
    "evaluation": Evaluation,
    "optimizer": OptimizerForms,
    "padding": Padding,
    "precision": Precision,
    "workers": Workers,
    "gpu_trace": GpuTrace,
    "replay": TwiceOver,
    "fewer_threads": FewerThreads,
    "loading": Batches,
    "operators": Profiling,
    "loader_alone": Alone,
}
