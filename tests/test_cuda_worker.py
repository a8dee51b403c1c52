"""The worker's real CUDA code, against the stand-in GPU and on its clock."""

import inspect

import pytest
import torch

import fake_gpu
from slowbook.worker import devices, operators
from slowbook.worker.loop import Loop
from test_notebooks import workloads


@pytest.fixture
def gpu(monkeypatch):
    return fake_gpu.install(monkeypatch.setattr)


def loop_on(gpu, step, batches=(0,)):
    device = devices.connect("cuda:0")
    return Loop(batches, step, lambda batch: 1, device, lambda: None, lambda: gpu.now)


def signatures(stand_in):
    real = getattr(torch.cuda, stand_in.__name__)
    if not inspect.isclass(stand_in):
        return [(stand_in, real)]
    names = [name for name, member in vars(stand_in).items() if callable(member)]
    return [(getattr(stand_in, name), getattr(real, name)) for name in names]


@pytest.mark.parametrize("stand_in", fake_gpu.CUDA_NAMES, ids=lambda each: each.__name__)
def test_the_stand_in_has_torchs_own_signatures(stand_in):
    for pair in signatures(stand_in):
        ours, real = (list(inspect.signature(each).parameters.values()) for each in pair)
        assert [(p.name, p.kind) for p in ours] == [(p.name, p.kind) for p in real[: len(ours)]]
        assert all(extra.default is not extra.empty for extra in real[len(ours) :])


def test_a_window_includes_all_the_work_queued_in_it(gpu):
    side = torch.cuda.Stream()

    def step(batch):
        with torch.cuda.stream(side):
            gpu.launch(2)

    assert loop_on(gpu, step).window(5)["seconds"] == 10


def test_a_window_leaves_out_work_queued_before_it(gpu):
    loop = loop_on(gpu, lambda batch: gpu.launch(2))
    gpu.launch(100)
    assert loop.window(5)["seconds"] == 10


def test_nothing_synchronizes_inside_a_window(gpu):
    class Unfinished:
        def __float__(self):
            torch.cuda.synchronize()

        item = __int__ = __bool__ = __float__

    def step(batch):
        gpu.launch(2)
        return {"waits": gpu.host_waits, "loss": Unfinished()}

    window = loop_on(gpu, step).window(5)
    assert list(window["signals"]) == [{"waits": 1}] * 5
    assert gpu.host_waits == 2 and window["step_seconds"] == [0] * 5


def test_each_steps_device_time_is_in_seconds(gpu):
    window = loop_on(gpu, gpu.launch, batches=[1, 2, 3]).window(3)
    assert window["device_seconds"] == [1, 2, 3]


def test_busy_time_counts_overlapping_streams_once_and_no_gaps(gpu):
    side = torch.cuda.Stream()

    def step(batch):
        gpu.launch(2)
        with torch.cuda.stream(side), torch.profiler.record_function("annotated"):
            gpu.launch(3)
        gpu.now += 10

    loop = loop_on(gpu, step)
    with operators.profiled(loop.device, 4) as reply:
        loop.window(4)
    assert reply["gpu_busy_seconds"] == pytest.approx(3)


def test_a_prefetched_batch_is_not_read_before_its_copy_ends(gpu):
    cell = {}
    exec(workloads("missing_prefetch")["pipeline"], cell)
    batches = [{"images": torch.full((2,), n), "labels": torch.zeros(2)} for n in range(5)]
    read = []
    for batch in cell["Pipeline"](batches).prefetch_to_device("cuda:0"):
        gpu.launch(0.1, reads=batch["images"])
        gpu.launch(0.1, reads=batch["labels"])
        read.append(int(batch["images"][0]))
    assert read == [0, 1, 2, 3, 4] and gpu.host_waits == 0


def test_the_card_is_described_from_its_driver(gpu):
    device = devices.connect("cuda:0")
    described = device.describe()
    assert (described["driver"], described["power_limit_watts"]) == ("580.65", 350)
    assert (described["other_processes"], described["exclusive"]) == (2, False)
    assert device.sensors() == {"sm_mhz": 1410, "memory_mhz": 1410, "throttled": ["power cap"]}


def test_a_card_that_is_absent_is_not_swapped_for_another(gpu):
    found = [devices.survey(wanted)["device"] for wanted in ("auto", "cuda", "cuda:1", "cpu")]
    assert found == ["cuda:0", "cuda:0", None, "cpu"]
