"""The worker's real CUDA code, against the stand-in GPU and on its clock."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch
from torch.autograd.profiler_util import EventList, FunctionEvent

import fake_gpu
from slowbook import BadInput
from slowbook.worker.machine import devices
from slowbook.worker.passes import operators
from slowbook_diagnose.cells import copying, torch_state
from slowbook_diagnose.cells.history import History
from slowbook_diagnose.traces import recorded
from support import Loop
from test_notebooks import workloads


@pytest.fixture
def gpu(monkeypatch):
    return fake_gpu.install(monkeypatch.setattr)


def loop_on(gpu, step, batches=(0,)):
    device = devices.connect("cuda:0")
    return Loop(batches, step, lambda: gpu.now, device)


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

    assert loop_on(gpu, step).window(5).seconds == 10


def test_a_window_leaves_out_work_queued_before_it(gpu):
    loop = loop_on(gpu, lambda batch: gpu.launch(2))
    gpu.launch(100)
    assert loop.window(5).seconds == 10


def test_nothing_synchronizes_inside_a_window(gpu):
    class Unfinished:
        def __float__(self):
            torch.cuda.synchronize()

        item = __int__ = __bool__ = __float__

    def step(batch):
        gpu.launch(2)
        return {"waits": gpu.host_waits, "loss": Unfinished()}

    window = loop_on(gpu, step).window(5)
    assert list(window.signals) == [{"waits": 1}] * 5
    assert gpu.host_waits == 2 and window.step_seconds == [0] * 5


def test_each_steps_device_time_is_in_seconds(gpu):
    window = loop_on(gpu, gpu.launch, batches=[1, 2, 3]).window(3)
    assert window.device_seconds == [1, 2, 3]


def test_busy_time_counts_overlapping_streams_once_and_no_gaps(gpu):
    side = torch.cuda.Stream()

    def step(batch):
        gpu.launch(2)
        with torch.cuda.stream(side), torch.profiler.record_function("annotated"):
            gpu.launch(3)
        gpu.now += 10

    loop = loop_on(gpu, step)
    with operators.profiler(loop.recorder.device) as profiler:
        loop.window(4)
    profiler.export_chrome_trace("trace.json")
    found = operators.summary(profiler, 4)._replace(trace="trace.json", steps=4)
    assert recorded.with_gpu_times(found).gpu_busy_seconds == pytest.approx(3)


def summary_with(name, kind, device_type=torch.autograd.DeviceType.CPU):
    """Summarize one product of 40 µs, with a record inside it as torch's parser leaves one."""

    def event(name, start, end, **more):
        return FunctionEvent(1, name, 1, start, end, stack=[], use_device="cuda", **more)

    product, record = event("aten::mm", 0, 100), event(name, 10, 90, device_type=device_type)
    record.activity_type = kind
    inner = event("aten::empty", 20, 30)
    kernel = event("gemm", 200, 240, device_type=torch.autograd.DeviceType.CUDA)
    for owner in (product, record):
        if owner.device_type == torch.autograd.DeviceType.CPU:
            owner.append_kernel("gemm", 0, 40)
    events = EventList([product, record, inner, kernel], use_device="cuda")
    events._build_tree()
    profiler = SimpleNamespace(events=lambda: events, key_averages=events.key_averages)
    return operators.summary(profiler, 1)


@pytest.mark.parametrize("timeline", ["CPU", "CUDA"])
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Activity Buffer Request", None),
        ("Command Buffer Full", None),
        ("Lazy Function Loading", None),
        ("Runtime Triggered Module Loading", None),
        ("A Kind Not Yet Invented", "overhead"),
    ],
)
def test_the_profilers_overhead_is_no_operator(name, kind, timeline):
    summary = summary_with(name, kind, getattr(torch.autograd.DeviceType, timeline))
    rows = {row.name: row.within for row in summary.operators}
    assert rows == {"aten::mm": "aten::mm", "aten::empty": "aten::mm"}


def test_a_users_annotation_is_kept_though_named_like_overhead():
    annotation = torch.profiler.record_function("Resource")
    with operators.profiler(devices.Device()) as profiler, annotation:
        torch.ones(1)
    assert "Resource" in [row.name for row in operators.summary(profiler, 1).operators]


def test_the_stand_in_makes_tensors_and_reports_free_memory(gpu, monkeypatch):
    made = [make(3, device="cuda:0") for make in (torch.rand, torch.randperm, torch.zeros)]
    assert all(len(each) == 3 for each in [*made, torch.randint(9, (3,), device="cuda:0")])
    free, total = torch.cuda.mem_get_info(0)
    assert total - free == torch.cuda.memory_reserved(0)
    monkeypatch.setenv("FAKE_GPU_FREE_GIB", "1.5")
    assert torch.cuda.mem_get_info(0) == (3 << 29, total)


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x @ x,
        lambda x: torch.mm(x, x),
        lambda x: torch.nn.Linear(2, 2)(x),
        lambda x: torch.nn.Conv2d(1, 1, 1)(x[None]),
    ],
)
def test_in_real_time_the_context_and_the_first_product_are_paid_for_once(monkeypatch, compute):
    slept = []
    clock = SimpleNamespace(sleep=slept.append, perf_counter=lambda: sum(slept))
    monkeypatch.setattr(fake_gpu, "time", clock)
    monkeypatch.setenv("FAKE_GPU_CONTEXT_SECONDS", "2")
    monkeypatch.setenv("FAKE_GPU_FIRST_STEP_SECONDS", "3")
    gpu = fake_gpu.install(monkeypatch.setattr)
    compute(torch.ones(2, 2))  # on the CPU, as there is no context yet
    loop = loop_on(gpu, lambda batch: compute(torch.ones(2, 2).to("cuda:0")))
    assert loop.window(3).device_seconds == [3, 0, 0] and slept == [2, 3]
    assert loop.recorder.device.describe().multiprocessors == 4


def test_a_prefetched_batch_is_not_read_before_its_copy_ends(gpu):
    cell = {}
    for name in ("prefetching", "staged"):  # without the imports of one another
        source = workloads("missing_prefetch")[name]
        exec(re.sub(r"from prefetching .*|import training", "", source), cell)
    batches = [[torch.full((2,), n), torch.zeros(2)] for n in range(5)]
    read = []
    for batch in cell["prefetch_to_device"](batches, "cuda:0"):
        gpu.launch(0.1, reads=batch[0])
        gpu.launch(0.1, reads=batch[1])
        read.append(int(batch[0][0]))
    assert read == [0, 1, 2, 3, 4] and gpu.host_waits == 0


def test_the_card_is_described_from_its_driver(gpu):
    device = devices.connect("cuda:0")
    described = device.describe()
    assert (described.driver, described.power_limit_watts) == ("580.65", 350)
    assert (described.other_processes, described.exclusive) == (2, False)
    assert (device.sensors().sm_mhz, device.sensors().memory_mhz) == (1410, 1410)


@pytest.mark.parametrize(
    ("mask", "throttled", "capped"),
    [("", [], True), ("0x1", [], False), ("0x44", ["thermal limit (hardware)"], True)],
)
def test_a_routine_power_cap_is_not_throttling(gpu, monkeypatch, mask, throttled, capped):
    monkeypatch.setenv("FAKE_GPU_THROTTLE", mask)
    read = devices.connect("cuda:0").sensors()
    assert (read.throttled, read.power_capped) == (throttled, capped)


def test_a_driver_that_gives_no_readings_leaves_the_power_cap_unknown(gpu, monkeypatch):
    monkeypatch.setattr(fake_gpu.Driver, "nvmlInit_v2", lambda self: 1, raising=False)
    assert set(devices.connect("cuda:0").sensors()) == {None}


def test_a_card_that_is_absent_is_not_swapped_for_another(gpu):
    found = [devices.choose_device(wanted).device for wanted in ("auto", "cuda", "cuda:1", "cpu")]
    assert found == ["cuda:0", "cuda:0", None, "cpu"]


def test_a_job_that_has_its_context_is_not_counted_as_another_process(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert (
        devices.connect("cuda:0", has_run=False).describe().other_processes == 2
    )  # as the stand-in lists
    assert devices.connect("cuda:0").describe().other_processes == 1


def test_a_window_waits_for_every_gpu_in_use(monkeypatch):
    monkeypatch.setenv("FAKE_GPU_COUNT", "3")
    gpu = fake_gpu.install(monkeypatch.setattr)
    assert loop_on(gpu, lambda batch: gpu.launch(2, card=1)).window(5).seconds == 10
    assert devices.gpus_in_use() == [1] and devices.in_use() == "cuda:1"
    devices.connect("cuda:1", make_current=False)
    assert gpu.current == 0


def test_a_kernels_cached_memory_is_freed_before_room_is_checked(gpu, tmp_path):
    gpu.open_context()
    gpu.cached_bytes, survey = 76 << 30, copying._CopyInspector()
    survey.bytes[0] = 1 << 20
    copying._require_room(survey, tmp_path)
    assert gpu.cached_bytes == 0


def test_a_kernel_that_holds_an_exclusive_gpu_is_told_what_to_do(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("FAKE_GPU_EXCLUSIVE", "announced")
    gpu.initialize()
    with pytest.raises(BadInput, match="exclusive-process mode.*stop its kernel"):
        copying._require_room(copying._CopyInspector(), tmp_path)


def test_the_copy_gets_the_kernels_current_gpu(monkeypatch):
    monkeypatch.setenv("FAKE_GPU_COUNT", "2")
    fake_gpu.install(monkeypatch.setattr)
    torch.cuda.set_device(1)
    assert ("cuda.set_device", 1, None) in torch_state.settings(History())
