"""What a workbook notebook uses to look at a workload and to judge its own predictions."""

import numpy as np
import pytest

from slowbook import Arm, BadInput, compare, peek, sweep, trace
from slowbook.explain.sweep import _rises

NETWORK = """
import torch
class Net(torch.nn.Linear):
    pass
def build(device, width=3):
    return [torch.ones(2, width)], Net(width, 1)
"""
ALLOCATING = """
import resource
def build(device):
    def step(batch):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        b"x" * (batch + (64 << 20))
        return {"faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before}
    return [0], step
"""


def finding(run):
    run.conclude()
    return run._state.run.finding()


def test_peek_returns_the_model_and_a_batch_of_that_variant(open_run):
    open_run(network=NETWORK)
    model, batch = peek(Arm("network", width=5))
    assert (type(model).__name__, model.in_features, batch.shape) == ("Net", 5, (2, 5))


def test_peek_refuses_a_script_which_it_would_have_to_run_in_the_kernel(open_run, tmp_path):
    open_run()
    (tmp_path / "train.py").write_text("import torch")
    with pytest.raises(BadInput, match="build"):
        peek(Arm(str(tmp_path / "train.py")))


def test_freed_memory_is_kept_in_every_variant_that_does_not_opt_out(open_run):
    open_run(allocating=ALLOCATING).keep_freed_memory()
    usual = Arm("allocating", "usual", outside={"keep_freed_memory": False})
    steps = trace(Arm("allocating", "kept"), usual, steps=3, warmup=2).steps
    faults = steps.query("phase == 'timed'").groupby("arm").faults.max()
    assert faults["kept"] < 10 < faults["usual"]


@pytest.mark.parametrize(
    ("holds", "said"), [(True, "held"), (np.False_, "failed"), (None, "was not decided")]
)
def test_a_prediction_is_said_to_have_held_or_failed(open_run, holds, said):
    run = open_run()
    run.expect("it rises", holds, "It was 2.")
    assert (
        finding(run)["answers"][0]["answer"]
        == f"We predicted that it rises. That {said}. It was 2."
    )


def test_the_mechanism_has_a_verdict_of_its_own(open_run):
    run = open_run()
    run.mechanism("the queue runs dry", np.False_, "It was full.")
    assert finding(run)["details"]["mechanism"]["outcome"] == "not reproduced"


def test_an_exploration_that_the_budget_cannot_hold_is_listed_as_not_run(open_run, monkeypatch):
    run = open_run(network=NETWORK)
    monkeypatch.setattr(run._state.progress, "seconds_left", lambda *_: 0.0)
    with run.explore("Does width matter?"):
        sweep(Arm("network"), over={"width": [1, 2]})
        pytest.fail("the sweep ran")
    assert [each["what"] for each in finding(run)["not_run"]] == ["“Does width matter?”"]


@pytest.mark.parametrize(
    ("ratios", "rises"), [([1, 2, 3], True), ([1.93, 6.28, 1.93, 1.86], False), ([2, 2.05], None)]
)
def test_a_trend_needs_every_point_and_more_than_their_noise(ratios, rises):
    assert _rises(np.array([[r - 0.1, r, r + 0.1] for r in ratios])) is rises


def test_a_workload_that_imports_another_is_not_mistaken_for_an_editable_install(open_run):
    wrapper = "import network\ndef build(device): return network.build(device)"
    open_run({"quick": True}, network=NETWORK, wrapper=wrapper)
    result = compare(Arm("network", "plain"), Arm("wrapper", "wrapped"), steps=2, warmup=1)
    assert "same_code" not in {caveat["code"] for caveat in result.caveats()}
