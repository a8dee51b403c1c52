"""No single probe can lose a diagnosis. Jobs spend time on a fake clock."""

import textwrap
from pathlib import Path

import pytest

from slowbook import Arm, Diagnosis, WorkloadError
from test_causes import OPENING

pytestmark = pytest.mark.usefixtures("fake_clock")

LOOP = """
for batch in loader:
    update(model(batch))
    spend(0.06)
"""
# The job itself breaks our probes, which it finds among its modules.
BREAKING = """
import os, signal, sys
ours = lambda name: sys.modules["slowbook_diagnose.profile.inside." + name]
def fail(*_):
    raise MemoryError("no room for copies")
"""


def diagnosis_of(open_run, breaking):
    open_run({"budget": None})
    Path("train.py").write_text(OPENING + BREAKING + textwrap.dedent(breaking) + LOOP)
    return Diagnosis(Arm("train.py"))


def test_probes_that_fail_in_any_way_are_named_and_the_cause_is_still_found(open_run):
    diagnosis = diagnosis_of(
        open_run,
        """
        ours("probes.repeats").Prefixes.on_call = fail
        ours("probes.embeddings").EmbeddingsProbe.look = fail
        ours("probes.padding").PaddingProbe.look = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        torch.set_num_threads(2)
        def refuse_one_thread(*_):
            assert torch.get_num_threads() == 2, "two threads, please"
        model.register_forward_hook(refuse_one_thread)
        """,
    )
    profiled = diagnosis.examine(2.0)
    assert [cause["kind"] for cause in profiled.causes] == ["bookkeeping"]
    own = "slowbook's own code failed, with MemoryError: no room for copies"
    left_out = dict(profiled.left_out)
    assert "lack of memory" in left_out.pop("padding")
    by_the_job = "the job failed with it: AssertionError: two threads, please"
    assert left_out == {"prefix": own, "embeddings": own, "fewer_threads": by_the_job}
    assert profiled.measured.evidence.replay and profiled.measured.in_process
    assert f"Left out embeddings, prefix, as {own}." in repr(diagnosis.conclude())


def test_a_job_whose_calls_cannot_be_followed_still_gets_its_breakdown(open_run):
    profiled = diagnosis_of(open_run, 'ours("dataflow").Dataflow.call = fail').examine(2.0)
    assert list(profiled.left_out) == ["following calls"]
    assert profiled.measured.breakdown.share("other") == pytest.approx(0.75, abs=0.05)


def test_a_failure_of_the_jobs_own_is_reported_as_that(open_run):
    diagnosis = diagnosis_of(open_run, "loader = itertools.chain([torch.ones(4)] * 9, [None])")
    with pytest.raises(WorkloadError, match="must be Tensor, not NoneType"):
        diagnosis.examine(2.0)


def test_a_switch_of_ours_that_fails_is_blamed_on_us_and_the_next_fix_is_tried(open_run):
    diagnosis = diagnosis_of(
        open_run,
        """
        import gc
        from slowbook_diagnose.fixes.inside import switches
        switches.NoCleanup.on = fail
        torch.autograd.set_detect_anomaly(True)
        model.register_forward_hook(lambda *_: spend(0.1 * torch.is_anomaly_enabled()))
        for batch in loader:
            update(model(batch))
            gc.collect(spend(0.2) or 0)
        """,
    )
    diagnosis.examine(2.0)
    assert diagnosis.screen().index[0] == "anomaly detection off"
    assert diagnosis._state.not_run["no gc.collect()"].startswith("slowbook's own code failed")
