"""The thresholds for naming a cause of slowness. Each cause's minimum share is in its own file."""

from slowbook_diagnose.traces.causes import CLEAR_SHARE as CLEAR_SHARE
from slowbook_diagnose.traces.causes import MOSTLY_ARITHMETIC as MOSTLY_ARITHMETIC

LONG_CALL_SECONDS = 30e-6  # an operator that takes longer does more than be dispatched

# Replay runs some seconds after the timed steps, and a shared processor's speed drifts.
CPU_DRIFT, GPU_DRIFT = 0.15, 0.03
# If a replay's gain and the wait for data differ by this share of a step, the report gives both.
SURPRISE = 0.05
REPLAY_ERRORS = 2.5  # standard errors, by which a repeated step must be faster

# Loading.
MANY_TENSORS = 24  # in one batch; each is sent from a worker through a file of its own
RARE_SLOWNESS = 5  # times the usual batch, which a prefetch of two cannot hide

# Growth. Drift slows every line alike, so one line must grow against the others, or something
# that the job holds must grow.
GROWTH_ERRORS = 4  # standard errors, by which a line's share of the samples must have grown
PLAIN_SLOWDOWN = 1.8  # with only a line that grows, or only an autograd graph
LEAST_SLOWDOWN = 1.15  # with a line that grows, and a value that grows
COPYING_SLOWDOWN = 1.05  # with a line that is known to copy more in every step
LARGE_SHARE = 0.4  # a line that takes this much has little room for its share to grow
LEAST_BYTES_A_SECOND = 2 << 20  # which is 7 GiB in an hour

# Ranks. Two cores, or two cards, differ in speed now and then, on every line alike.
UNEXPLAINED_WAITING = 0.3  # a share of the time that such a difference does not reach
MORE_WORK = 1.2  # a straggler's input, over that of the others
LINE_STANDS_OUT = 1.5  # how much slower it is on one line, over how much on the rest

# The step itself.
FEWEST_SMALL_CALLS = 50  # in a step; fewer cost well under a millisecond
ACTIVATIONS_MARGIN = 4  # times their size must be free, as a later batch may be larger
USUAL_LOG_STEPS = 50  # Lightning's default
LEAST_STATEMENT_SHARE = 0.03  # every loop has a little bookkeeping on many lines
LEAST_OPTIMIZER_GAIN = 0.08  # of the job's time; less could hardly be confirmed at 5%
MOST_OF_THE_WEIGHTS = 0.75  # in embeddings. Below that, a slow update is put down to the optimizer
