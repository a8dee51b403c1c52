"""The time breakdown of a trace: on made-up ones with a known answer, and on real ones."""

import gzip
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest

from made_up_traces import AUTOGRAD, MadeUpTrace
from slowbook import BadInput, compare_traces, read_trace
from slowbook_diagnose.traces import reading
from slowbook_diagnose.traces.diagnosis import NO_ANSWER
from slowbook_diagnose.traces.spans import Spans
from support import findings, slowbook

LOADING = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def launching(trace, start, end):
    """A kernel of 0.02 ms in every half of a millisecond."""
    for moment in np.arange(start, end, 0.5):
        trace.kernel("aten::add", moment, moment + 0.01, moment + 0.03)
    return trace


def starved():
    trace = MadeUpTrace().frame("train.py(7): main", 0, 100).add("user_annotation", LOADING, 0, 40)
    return trace.kernel("aten::mm", 40, 40, 100)


def attending():
    trace = MadeUpTrace().kernel("aten::linear", 0, 0, 50)
    for place, name in enumerate(["aten::matmul", "aten::div", "aten::softmax", "aten::matmul"]):
        trace.kernel(name, 1 + place, 50 + 10 * place, 60 + 10 * place)
    return trace.kernel("aten::linear", 9, 90, 100)


def busy_until(end):
    return MadeUpTrace().kernel("aten::mm", 0, 0, end)


CASES = {
    "no batch yet": (starved, {"input": 0.4}),
    "small kernels": (lambda: launching(MadeUpTrace(), 0, 100), {"small_operators": 0.96}),
    "a wait for a busy GPU": (lambda: busy_until(97).wait("aten::item", 1, 97), {"compute": 0.97}),
    "a wait, and then launches": (
        lambda: launching(busy_until(60).wait("aten::nonzero", 1, 60), 60, 100),
        {"sync": 0.384},
    ),
    "a short wait": (
        lambda: launching(busy_until(30).wait("aten::item", 20, 30), 30, 100),
        {"small_operators": 0.572, "sync": 0.1},
    ),
    "a pageable copy": (
        lambda: busy_until(70).kernel("aten::to", 70, 75, 100, "Memcpy HtoD (Pageable -> Device)"),
        {"transfer": 0.3},
    ),
    "an all-reduce, half hidden": (
        lambda: busy_until(50).kernel("c10d::allreduce_", 1, 1, 100, "ncclKernel_AllReduce"),
        {"communication": 0.5},
    ),
    "freeing": (
        lambda: busy_until(70).wait("aten::empty", 60, 100, "cudaFree"),
        {"allocator": 0.3},
    ),
    "compiling": (
        lambda: busy_until(20).add("user_annotation", "compile_inner (dynamo_timed)", 1, 100),
        {"shapes": 0.8},
    ),
    "Python": (lambda: busy_until(50), {"host_work": 0.5}),
    "float32": (
        lambda: MadeUpTrace().kernel("aten::mm", 0, 0, 100, "ampere_sgemm_128x64_nn"),
        {"compute": 1, "precision": 1},
    ),
    "attention": (attending, {"compute": 1, "attention": 0.4}),
    "an input made on the CPU": (
        lambda: MadeUpTrace().add("cpu_op", "aten::randn", 0, 90).kernel("aten::mm", 90, 90, 100),
        {"cpu_compute": 0.9},
    ),
    "a slow launch in every step": (
        lambda: busy_until(50).wait("aten::conv2d", 50, 100, "cudaLaunchKernel"),
        {"host_work": 0.5},
    ),
    "DeepEP": (
        lambda: busy_until(50).kernel("", 1, 50, 100, "void deep_ep::internode::dispatch<8>(int)"),
        {"communication": 0.5},
    ),
    "DataParallel": (
        lambda: busy_until(60).kernel("aten::to", 1, 60, 100, "Memcpy PtoP (Device -> Device)"),
        {"peer_copies": 0.4},
    ),
    "a kernel that does not start": (
        lambda: busy_until(50).kernel("aten::mm", 1, 90, 100),
        {"stall": 0.4},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_cause_and_its_share(name):
    made, expected = CASES[name]
    found = read_trace(made().write())
    assert [each.kind for each in found.found] == list(expected)
    assert {c.kind: c.share for c in found.found} == pytest.approx(expected, abs=0.002)
    assert sum(found.gpu.values()) == pytest.approx(1)


def test_a_backward_kernel_is_charged_to_its_forward_code():
    trace = MadeUpTrace().frame("model.py(3): forward", 0, 2).frame("nn.Module: Linear_0", 0, 1)
    trace.kernel("aten::linear", 0.5, 0, 30, **{"Sequence number": 5})
    backward = {"thread": AUTOGRAD, "Sequence number": 5, "Fwd thread id": 1}
    found = read_trace(trace.kernel("AddmmBackward0", 5, 30, 100, **backward).write())
    rows = found.frame[["phase", "location", "module", "operator"]].to_numpy().tolist()
    assert rows == [
        [p, "model.py:3 forward", "Linear_0", "aten::linear"] for p in ("backward", "forward")
    ]


def test_graph_breaks_are_named():
    trace = launching(MadeUpTrace(), 0, 100)
    for number in range(4):
        trace.add("cpu_op", f"Torch-Compiled Region: {number}/0", 10 * number, 10 * number + 5)
    (cause,) = read_trace(trace.write()).found
    assert "in 4 pieces" in cause.evidence and "graph_breaks" in cause.advice


def test_the_rank_that_the_others_wait_for_is_named():
    late = MadeUpTrace(rank=1).add("user_annotation", LOADING, 0, 30).kernel("aten::mm", 30, 30, 95)
    late.kernel("c10d::allreduce_", 31, 95, 100, "ncclKernel").write("ranks/a.json")
    early = MadeUpTrace(rank=0).kernel("aten::mm", 0, 0, 65)
    early.kernel("c10d::allreduce_", 1, 65, 100, "ncclKernel").write("ranks/b.json")
    cause = next(each for each in read_trace("ranks").found if each.kind == "straggler")
    assert (cause.rank, cause.share) == (1, pytest.approx(0.3)) and "in data" in cause.evidence
    early.write("ranks/c.json")
    with pytest.raises(BadInput, match="not each of another rank"):
        read_trace("ranks")


def test_one_step_names_no_straggler():
    for rank, arrival in enumerate((10, 60)):
        trace = MadeUpTrace(steps=1, rank=rank).kernel("aten::mm", 0, 0, arrival)
        trace.kernel("c10d::allreduce_", 1, arrival, 100, "ncclKernel").write(f"ranks/{rank}.json")
    found = read_trace("ranks")
    assert "straggler" not in list(found.causes.kind)
    assert "one_step" in [each["code"] for each in found.caveats()]


def with_events(path, change):
    stored = json.loads(Path(path).read_text())
    stored["traceEvents"] = change(stored["traceEvents"])
    Path(path).write_text(json.dumps(stored))
    return read_trace(path)


@pytest.mark.parametrize("call", ["cudaLaunchKernel", "cudaFree"])
def test_a_first_steps_slow_calls_are_no_cause_of_the_later_ones(call):
    trace = busy_until(50).add("cuda_runtime", call, 50, 100, correlation=7)
    found = with_events(
        trace.write(),
        lambda events: [e for e in events if e["ts"] % 1e5 != 5e4 or e["ts"] < 1e5],
    )
    assert (len(found.traced.steps), list(found.causes.kind)) == (2, ["host_work"])
    trace.steps = 1
    alone = read_trace(trace.write())
    assert list(alone.causes.kind) == ["startup"] and NO_ANSWER in alone.sentences()[0]


def test_with_no_step_marks_the_optimizer_ends_each_step():
    trace = busy_until(95).add("user_annotation", "Optimizer.step#SGD.step", 95, 100)
    trace.steps = 5
    found = with_events(
        trace.write(), lambda events: [e for e in events if "Prof" not in e["name"]]
    )
    assert found.traced.steps == pytest.approx([0.1] * 4)
    assert found.traced.counts["launches"] == pytest.approx(1)


def test_a_gpus_trace_with_no_kernels_gets_no_cause():
    path = launching(MadeUpTrace(), 0, 100).write()
    found = with_events(path, lambda events: [e for e in events if e["cat"] != "kernel"])
    assert not found.found and NO_ANSWER in found.sentences()[0] and found.device["type"] == "cuda"


@pytest.mark.parametrize("event", [("user_annotation", "nccl:all_reduce"), ("mtia_runtime", "run")])
def test_other_signs_of_an_accelerator_keep_a_trace_from_passing_for_a_cpus(event):
    found = read_trace(MadeUpTrace().add("cpu_op", "aten::mm", 0, 90).add(*event, 90, 91).write())
    assert NO_ANSWER in found.sentences()[0]


def test_a_kernel_with_no_operator_is_named_itself():
    trace = MadeUpTrace().kernel("direct", 0, 0, 100, "void my_gemm<half>(int)")
    found = with_events(trace.write(), lambda events: [e for e in events if e["name"] != "direct"])
    assert list(found.operators.index) == ["my_gemm<half>(int)"]


def as_torch_writes(trace, name):
    """Put `name` in place of the frame's, with nothing escaped."""
    stored = json.loads(Path(trace.write()).read_text())
    lines = [
        '  {{\n    "ph": "X", "cat": "{cat}", "name": "{name}", "pid": {pid}, "tid": {tid},\n'
        '    "ts": {ts}, "dur": {dur},\n    "args": '.format(**event)
        + f"{json.dumps(event['args'])}\n  }}"
        for event in stored["traceEvents"]
    ]
    head = f'{{"deviceProperties": {json.dumps(stored["deviceProperties"])},\n"traceEvents": [\n'
    text = head + ",\n".join(lines) + '],\n  "traceName": "C:\\Users\\ada\\trace.json"\n}'
    Path("raw.json").write_text(text.replace("train.py(7): main", name))
    return "raw.json"


@pytest.mark.parametrize(
    ("name", "where"),
    [
        (r"my\code\train.py(7): main", "train.py:7 main"),
        ('<{"device": "cpu", "dtype": "float32"}>(12): run', "None"),
        ('<lib = Library("test", "IMPL")\n>(1): <module>', "None"),
    ],
)
def test_names_that_torch_left_unescaped_are_read(name, where, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1)
    trace = starved()
    trace.steps = 400
    found = read_trace(as_torch_writes(trace, name))
    assert found.gpu == read_trace("trace.json").gpu and found.traced.device == "A card"
    assert str(found.found[0].where) == where and "end" not in found.traced.lacks


def test_other_invalid_json_is_named_as_such():
    path = Path(starved().write())
    path.write_text(path.read_text().replace('"dur": 60000', '"dur": 6 0000'))
    with pytest.raises(BadInput, match="not valid JSON.*6 0000"):
        read_trace(path)


def test_stray_files_in_a_folder_are_skipped_with_a_note():
    starved().write("ranks/rank-0.json")
    Path("ranks/config.json").write_text('{"lr": 1}')
    Path("ranks/._rank-0.json").write_bytes(b"\0\5\26\7")
    Path("ranks/losses.json").write_text("[0.5, 0.25]")
    found = read_trace("ranks")
    assert found.skipped == ["._rank-0.json", "config.json", "losses.json"]
    assert "config.json" in repr(found) and found.found[0].kind == "input"


def test_two_traces_differ_in_the_operator_that_changed():
    slower = (
        MadeUpTrace(150).kernel("aten::mm", 0, 0, 70).kernel("aten::conv2d", 1, 70, 150, "slow")
    )
    before = read_trace(busy_until(70).kernel("aten::conv2d", 1, 70, 100, "quick").write("a.json"))
    changed = compare_traces(before, read_trace(slower.write("b.json")))
    assert changed.operators.added.to_dict() == pytest.approx({"aten::conv2d": 0.05, "aten::mm": 0})
    assert list(changed.kernels.index[:2]) == ["slow", "quick"] and "1.50×" in repr(changed)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),  # whatever its name
        lambda text: text.encode("utf-16"),  # as PowerShell redirects it
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("gemm", "ge\tmm\udcff").encode(errors="surrogateescape"),
        lambda text: json.dumps(json.loads(text)["traceEvents"] + [7, {"ph": "X"}]).encode(),
        lambda text: json.dumps(dict(reversed(json.loads(text).items()))).encode(),
    ],
)
def test_a_trace_as_it_may_be_saved_gives_the_same_breakdown(saved, monkeypatch):
    path = Path(starved().write())
    clean = read_trace(path).gpu
    path.write_bytes(saved(path.read_text()))
    assert read_trace(path).gpu == clean


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_that_is_cut_off_anywhere_gets_an_answer_or_a_message(pack, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1)
    trace = starved()
    trace.steps = 400
    whole, answers = pack(Path(trace.write()).read_bytes()), 0
    for size in [0, 1, 30, 200, *random.Random(0).sample(range(len(whole) - 50), 12)]:
        Path("cut.json").write_bytes(whole[:size])
        try:
            found = read_trace("cut.json")
        except BadInput as error:
            assert "torch.profiler" in str(error)
        else:
            answers += found.gpu == pytest.approx(read_trace("trace.json").gpu)
            assert "cut off" in repr(found.caveats())
    assert answers >= 8


@pytest.mark.parametrize(
    ("text", "said"),
    [("", "is no trace"), ('{"lr": 1}', "is no trace"), ('{"traceEvents": []}', "has no events")],
)
def test_a_file_that_is_no_trace_is_refused(text, said):
    Path("config.json").write_text(text)
    with pytest.raises(BadInput, match=said):
        read_trace("config.json")


def test_one_that_unpacks_to_too_much_is_refused_unread(monkeypatch):
    monkeypatch.setattr(reading, "MOST_BYTES", 1 << 20)
    Path("large.json.gz").write_bytes(gzip.compress(b"[" + b" " * (2 << 20)))
    with pytest.raises(BadInput, match="Record fewer steps"):
        reading.files("large.json.gz")


def test_spans_agree_with_sets_of_whole_numbers():
    rng = random.Random(0)
    for _ in range(200):
        lists = [[sorted(rng.sample(range(30), 2)) for _ in range(rng.randrange(5))] for _ in "ab"]
        first, second = (Spans([s for s, _ in each], [e for _, e in each]) for each in lists)
        ours, theirs = ({n for span in each for n in range(*span)} for each in lists)
        totals = [each.total for each in (first | second, first - second, first & second)]
        assert totals == list(map(len, (ours | theirs, ours - theirs, ours & theirs)))
        assert first.between(np.array([5]), np.array([20])) == len(ours & set(range(5, 20)))


def test_the_command_publishes_names_as_text_and_no_path_or_host(tmp_path_factory):
    trace = starved().frame("/home/ada/secret-project/model.py(3): <b>forward</b>", 40, 41)
    trace.facts |= {"host_name": "node-417", "traceName": "/home/ada/trace.json"}
    path = trace.write(str(tmp_path_factory.mktemp("secret-project") / "trace.json"))
    done = slowbook("diagnose", path, "--json")
    (finding,) = findings(done)
    assert done.returncode == 0 and finding["device"] == {"type": "cuda", "name": "A card"}
    assert finding["gpu"] == pytest.approx(
        {"computing": 0.6, "idle": 0.4, "communicating": 0, "copying": 0}
    )
    cause = finding["causes"][0]
    assert (cause["where"], cause["ceiling"]) == ("train.py:7 main", pytest.approx(0.6))
    page = Path(finding["report"]).read_text()
    assert "give the DataLoader more workers" in page.partition("</header>")[0]
    assert "&lt;b&gt;forward" in page and "nothing was confirmed by experiment" in page
    assert not any(
        each in page for each in ("<b>forward", "secret-project", "node-417", "/home/ada")
    )


@pytest.mark.parametrize(
    "words",
    [
        ["diagnose", "absent.json"],
        ["compare", "trace.json", "a.py"],
        ["diagnose", "trace.json", "--allow-network"],
    ],
)
def test_a_command_that_cannot_use_its_traces_is_refused(words):
    starved().write()
    done = slowbook(*words)
    assert done.returncode == 2 and "trace" in done.stderr and not list(Path().glob("runs/*"))


@pytest.mark.slow
def test_the_notebook_records_a_job_here_and_compares_two():
    (finding,) = findings(slowbook("run", "gpu_trace", "--device", "cpu", "--json"))
    assert finding["gpu"] is None and "data" in [each["phase"] for each in finding["time"]]
    (path,) = Path(finding["run"]).glob("experiments/*/trace")
    (compared,) = findings(slowbook("compare", path, path, "--json"))
    assert compared["comparisons"][0]["time_ratio"] == 1 and "no interval" in compared["headline"]


# Milliseconds in a step, the four shares in percent, and the first cause, as their README has them.
# The two ranks' events were sampled, so much of their idle time has no reason in the trace.
REAL = {
    "v100-resnet50-workers0": (175, 55, 0, 1, 44, "input"),
    "v100-resnet50-workers4": (140, 70, 0, 2, 28, "small_operators"),
    "v100-convnet": (79, 97, 0, 1, 3, "compute"),
    "a100-ddp": (222, 17, 6, 0, 76, "small_operators"),
    "a100-recommender": (215, 17, 15, 4, 64, "transfer"),
    "recommender/rank-0": (615, 17, 27, 0, 55, "stall"),
    "recommender/rank-1": (619, 22, 25, 0, 53, "stall"),
    "mi300-resnet-ddp": (16, 27, 66, 3, 5, "communication"),
    "h100-bert-small": (4.4, 7, 0, 0, 93, "small_operators"),
    "h100-qwen": (47, 91, 0, 0, 8, "compute"),
    "amd-vllm-graph": (11, 99, 0, 0, 0, "compute"),
}


def real(name):
    if not os.environ.get("SLOWBOOK_TRACES"):
        pytest.skip("SLOWBOOK_TRACES does not name the folder of traces from real GPUs")
    return read_trace(Path(os.environ["SLOWBOOK_TRACES"], f"{name}.json.gz"))


@pytest.mark.parametrize("name", REAL)
def test_a_real_gpus_trace(name):
    found, (milliseconds, *percents, kind) = real(name), REAL[name]
    assert 1000 * found.traced.step_seconds == pytest.approx(milliseconds, rel=0.03)
    assert [100 * share for share in found.gpu.values()] == pytest.approx(percents, abs=1)
    kinds = [each.kind for each in found.found]
    assert kinds[0] == kind and "sync" not in kinds and ("input" in kinds) == (kind == "input")


# The first cause in traces from these GitHub repositories, model-labelled. H has no cause.
# A: gpu-mode/profiling-cuda-in-torch. B: harryjmoss/particle_transformer.
# D and F: facebookresearch/param. E: deepseek-ai/profile-data. H: HazyResearch/zoology.
OTHERS = {"A": "cpu_compute", "B": "startup", "D": "small_operators", "E": "compute", "F": "input"}


@pytest.mark.parametrize("name", [*OTHERS, "H"])
def test_a_trace_of_another_project(name):
    if not os.environ.get("SLOWBOOK_OTHER_TRACES"):
        pytest.skip("SLOWBOOK_OTHER_TRACES does not name a folder with the folders A to H")
    found = read_trace(Path(os.environ["SLOWBOOK_OTHER_TRACES"], name))
    kinds = [each.kind for each in found.found]
    assert next(iter(kinds), None) == OTHERS.get(name)
    assert not {"straggler", "allocator"} & set(kinds)
    assert (NO_ANSWER in found.sentences()[0]) == (name in "BH")


def test_the_ceiling_of_a_real_cause_holds_for_its_real_fix():
    before, after = real("v100-resnet50-workers0"), real("v100-resnet50-workers4")
    cause, ratio = before.found[0], after.traced.step_seconds / before.traced.step_seconds
    assert str(cause.where) == "resnet50_profiler_api.py:42 <module>"
    assert 0.75 * ratio <= 1 - cause.share <= ratio
