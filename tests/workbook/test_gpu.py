"""What only a real GPU can show. These are skipped where there is none."""

import pytest

import fake_gpu
from slowbook import Arm, WorkloadError, compare, profile, same_work, trace, try_step
from slowbook.measure.interpreters import Interpreters
from test_notebooks import workloads

pytestmark = pytest.mark.gpu

PRODUCTS = """
import torch
def build(device, repeats=4):
    x, done = torch.randn(4096, 4096, device=device), torch.cuda.Event()
    def step(batch):
        for _ in range(repeats):
            x @ x
        done.record()
        return {"done": done.query()}
    return [0], step
"""
COPIES = """
import itertools, torch
from staged import prefetch_to_device
def build(device, staged=False):
    numbers = (torch.tensor([float(n)]) for n in itertools.count())
    batches = ([n.repeat(1 << 22), n] for n in numbers)
    dataset = prefetch_to_device(batches, device) if staged else batches
    return dataset, lambda batch: batch[0].to(device).flip(0)[:1000]
"""


@pytest.fixture(scope="module", autouse=True)
def needs_a_gpu():
    interpreters = Interpreters()
    device, facts = interpreters.probe("auto")
    interpreters.close()
    if device == "cpu":
        pytest.skip(f"no GPU: torch {facts.build.torch} sees none")
    if facts.device.name == fake_gpu.NAME:
        pytest.skip("the stand-in is not a real GPU")


@pytest.fixture
def run(open_run):
    cells = {"products": PRODUCTS, "copies": COPIES, **workloads("missing_prefetch")}
    return open_run({"device": "cuda", "quick": True}, **cells)


def test_the_window_holds_the_device_time_and_steps_do_not_wait(run):
    result = trace(Arm("products"), steps=5, warmup=1)
    steps = result.steps.query("phase == 'timed'")
    assert 0 < steps.device_seconds.mean() <= 1.001 * result.frame.seconds[0]
    assert not steps.done.all()


def test_a_comparison_records_busy_time_memory_and_clocks(run):
    compare(Arm("products"), Arm("products", repeats=5), steps=4, warmup=1)
    run.conclude()
    for used in run._state.run.read("finding.json")["resources"]:
        assert used["gpu_peak_bytes"] >= 2 * 4 * 4096**2
        assert used["gpu_busy_seconds"] > 0 and used["lowest_sm_mhz"] > 0


def test_kernel_time_goes_to_the_operator_that_launched_it(run):
    assert profile(Arm("products")).frame.set_index("name").device_seconds["aten::mm"] > 0


def test_a_side_stream_delivers_the_same_batches(run):
    checked = same_work(Arm("copies"), Arm("copies", staged=True), steps=8).frame
    assert checked.same_samples[0] and checked.same_outputs[0]


def test_running_out_of_memory_is_recognized(open_run):
    open_run({"device": "cuda"}, huge="import torch\ndef build(d): torch.empty(1 << 42, device=d)")
    with pytest.raises(WorkloadError) as raised:
        try_step(Arm("huge"))
    assert raised.value.crowded
