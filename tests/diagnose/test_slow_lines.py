"""What a diagnosis states about the slow lines. Scripts spend time on a fake clock."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from slowbook.records.location import Location
from slowbook.worker.machine.devices import Device
from slowbook.worker.process import identity
from slowbook.worker.recorder import Recorder
from slowbook_diagnose.causes.kinds.small_operators import small_operators
from slowbook_diagnose.causes.weighing import find_causes, with_compute_verdict
from slowbook_diagnose.profile import line_facts
from slowbook_diagnose.profile.inside.evidence import Faults, GrowthEvidence
from slowbook_diagnose.profile.inside.line_watch import LineWatch
from slowbook_diagnose.profile.inside.phases import innermost
from slowbook_diagnose.profile.inside.sampler import sampled_stack, snapshot
from slowbook_diagnose.profile.inside.timeline import (
    IN_BACKWARD,
    Moment,
    Operation,
    Place,
    Timeline,
)
from test_causes import OPENING, profile_job  # noqa: F401
from test_final_benchmark import diagnosed
from test_rules import made_up

LINE = Location("/work/job.py", 22, "energy")


def watched_at(result, line):
    (watched,) = [each for each in result.measured.evidence.lines if each.location.line == line]
    return watched


def install(monkeypatch, source):
    """Make a module named `library`, whose code does not count as the user's."""
    Path("site-packages").mkdir()
    Path("site-packages/library.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()), prepend=":")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_over_elements_is_counted_in_a_dataset(profile_job, workers):  # noqa: F811
    result, line = profile_job(
        f"""
        import time
        class Rows:
            __len__ = lambda self: 9999
            def __getitem__(self, index):
                for value in torch.rand(30):
                    spend(0.002) or time.sleep(0.0002) or value + 1  # here
                return torch.ones(4)
        for batch in DataLoader(Rows(), batch_size=2, num_workers={workers}):
            update(model(batch))
        """
    )
    watched = watched_at(result, line)
    (operator,) = watched.operators
    assert watched.runs == 60
    assert (operator.name, operator.calls, operator.results.largest.shape) == ("add", 60, [])


def test_a_python_function_of_torch_is_counted_once():
    def step():
        torch.nn.functional.relu(torch.ones(3))

    line = Location(__file__, step.__code__.co_firstlineno + 1, "step")
    identity.claim()
    watch = LineWatch(Recorder(Device(), int), {line: {"relu (torch)"}})
    with watch.watching():
        step()
    watch.step = 1
    (function,) = watch.summaries()[0].functions
    assert (function.name, function.calls) == ("relu (torch)", 1)


@pytest.mark.parametrize("has_two_callers", [False, True])
def test_a_caller_is_named_only_if_it_is_the_only_one(has_two_callers):
    def work():
        torch.ones(3)

    def step():
        work()
        if has_two_callers:
            work()

    identity.claim()
    line = Location(__file__, work.__code__.co_firstlineno + 1, "work")
    watch = LineWatch(Recorder(Device(), int), {line: set()})
    with watch.watching():
        step()
    watch.step = 1
    only_caller = Location(__file__, step.__code__.co_firstlineno + 1, "step")
    assert watch.summaries()[0].called_from == (None if has_two_callers else only_caller)


def test_a_comprehension_runs_once_whatever_its_length():
    def step():
        for _ in range(3):
            rows = [number for number in range(50)]  # noqa: C416, F841

    identity.claim()
    line = Location(__file__, step.__code__.co_firstlineno + 2, "step")
    watch = LineWatch(Recorder(Device(), int), {line: set()})
    with watch.watching():
        step()
    watch.step = 1
    assert watch.summaries()[0].runs == 3


def test_a_function_that_has_not_begun_gets_none_of_a_samples_time():
    seen = {}

    def entered():
        seen["within"] = sampled_stack(sys._getframe())

    sys.setprofile(lambda frame, event, _: seen.setdefault(event, sampled_stack(frame)))
    entered()
    sys.setprofile(None)
    assert seen["call"][0][0].co_name == sys._getframe().f_code.co_name
    assert seen["within"][0][0].co_name == "entered"


def test_a_modules_own_method_is_named_but_not_the_code_that_calls_forward():
    stacks, model = [], torch.nn.Identity()

    def note(*_):
        stacks.append(snapshot(sys._getframe(1)))

    model.register_state_dict_pre_hook(note)
    model.register_forward_pre_hook(note)
    model.state_dict()
    model(torch.ones(1))
    assert [innermost(stack)[1] for stack in stacks] == ["Module.state_dict (torch)", ""]


def test_a_tensor_type_as_an_argument_is_not_taken_for_a_tensor(profile_job):  # noqa: F811
    result, _ = profile_job(
        """
        for batch in loader:
            update(model(batch.type(torch.FloatTensor)))
        """
    )
    assert not result.left_out
    assert result.measured.breakdown.operations


def test_alternating_loaders_are_not_restarted_in_every_step(profile_job):  # noqa: F811
    result, _ = profile_job(
        """
        class Slow(list):
            def __getitem__(self, index):
                return spend(1.0 if index == 0 else 0.0) or torch.ones(4)
        turns = [iter(DataLoader(Slow(range(9999)))) for _ in range(2)]
        for batches in itertools.cycle(turns):
            update(model(next(batches)))
        """
    )
    assert result.measured.recording.epoch_steps == 9999
    assert result.measured.whole == pytest.approx(0.02, abs=0.002)


def test_a_line_that_only_calls_backward_is_said_to_do_that_once():
    moments = [Moment(0, 0.01, 1, Place("backward", LINE, IN_BACKWARD, LINE))]
    facts = line_facts.facts(made_up(timeline=Timeline(moments, [1], [])), LINE)
    assert facts == ["Backward passes are 100% of its time in all."]


def test_a_statement_of_several_lines_runs_once(profile_job):  # noqa: F811
    result, line = profile_job(
        """
        for batch in loader:
            wide = numpy.zeros(spend(0.05) or (  # here
                int(3), int(5),
            ), "float32")
            update(model(batch))
        """
    )
    watched = watched_at(result, line)
    assert (watched.runs, watched.results.last) == (1, ([3, 5], "float32", 60))


@pytest.mark.parametrize(
    ("reset", "kind"), [("pass", "growth"), ("kept = kept[:0]", "bookkeeping")]
)
def test_a_result_that_grows_from_step_to_step_is_growth(profile_job, reset, kind):  # noqa: F811
    result, line = profile_job(
        f"""
        kept = torch.empty(0, 4)
        for batch in loader:
            update(model(batch))
            {reset}
            for _ in range(8):
                kept = spend(0.004) or torch.cat([kept, batch])  # here
        """
    )
    assert watched_at(result, line).results.is_growing
    assert [(cause.kind, cause.where.line) for cause in result.found] == [(kind, line)]


def test_the_length_of_a_run_whose_steps_get_slower_is_not_stated(profile_job):  # noqa: F811
    result, _ = profile_job(
        """
        kept = torch.empty(0, 4)
        for batch in DataLoader(torch.ones(300, 4)):
            update(model(batch))
            kept = spend(0.001 * len(kept)) or torch.cat([kept, batch])
        """
    )
    assert result.measured.recording.outline and result.facts["whole_run"] is None


def test_a_function_that_always_returns_the_same_number_is_repeated_work(profile_job):  # noqa: F811
    result, line = profile_job(
        """
        def vocabulary_size():
            return spend(0.06) or 4
        for _ in range(9999):
            update(model(torch.rand(2, vocabulary_size())))  # here
        """
    )
    assert [(cause.kind, cause.where.line) for cause in result.found] == [("repeated_work", line)]


TRAINER = """
    import torch
    from clock import spend
    def batches():
        while True:
            spend(0.03)
            yield torch.rand(2, 4) * 2
    def on_device(batch):
        return batch.to("cpu")
    def descend(model):
        spend(0.04)
        for weight in model.parameters():
            weight.data.add_(weight.grad, alpha=-0.01)
    def report():
        spend(0.01)
        return torch.zeros(7, 3)
    def fit(model):
        for batch in batches():
            model(on_device(batch)).backward()
            descend(model)
            report()
    """


def test_a_librarys_own_optimizer_and_loader_are_found_by_what_they_do(profile_job, monkeypatch):  # noqa: F811
    install(monkeypatch, TRAINER)
    result, line = profile_job(
        "import library\nlibrary.fit(model)  # here", OPENING.partition("optimizer =")[0]
    )
    shares = result.measured.breakdown.shares_by(lambda place: place.phase)
    expected = {"optimizer": 0.4, "data": 0.3, "forward": 0.2, "other": 0.1}
    assert shares == pytest.approx(expected, abs=0.03)
    functions = {each.name: each for each in watched_at(result, line).functions}
    assert functions["report (library)"].calls == 1
    assert functions["report (library)"].results.last.shape == [7, 3]


def with_page_faults(arithmetic_seconds):
    place = Place("forward", LINE, "", LINE)
    operation = Operation(place, "mul", 1, 0, 0.01, 0, arithmetic_seconds)
    timeline = Timeline([Moment(0, 0.01, 1, place, 6000)], [1], [operation])
    return made_up(timeline=timeline, faults=Faults((6000, 0), (0.008, 0)))


@pytest.mark.parametrize(("arithmetic", "kinds"), [(0.009, ["compute", "allocator"]), (0.001, [])])
def test_page_faults_are_a_fact_about_a_line_and_never_the_first_cause(arithmetic, kinds):
    measured = with_page_faults(arithmetic)
    causes = with_compute_verdict(measured, find_causes(measured)[0])
    assert [(cause.kind, cause.where) for cause in causes] == [(kind, LINE) for kind in kinds]
    assert sum(cause.share for cause in causes) <= 1
    assert "6,000 page faults" in line_facts.facts(measured, LINE)[-1]


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_functions_time_is_said_to_include_a_backward_pass_only_if_it_does(phase):
    places = [Place(each, LINE, "Linear.forward (torch)", LINE) for each in ("forward", phase)]
    moments = [Moment(0, 0.005, 1, place) for place in places]
    first, *_ = line_facts.facts(made_up(timeline=Timeline(moments, [1], [])), LINE)
    assert first.startswith("100% of its time is in Linear.forward (torch)")
    assert ("backward pass" in first) == (phase == "backward")


def test_small_operators_are_not_placed_on_the_optimizers_line():
    update = LINE._replace(line=23)
    places = {
        Place("forward", LINE, "", LINE): 0.004,
        Place("optimizer", update, "", update): 0.006,
    }
    moments = [Moment(0, seconds, 1, place) for place, seconds in places.items()]
    operations = [Operation(place, "add", 500, 500, s, 0, 0) for place, s in places.items()]
    measured = made_up(timeline=Timeline(moments, [1], operations))
    assert small_operators(measured).where == LINE


def test_steps_that_slow_down_on_every_line_alike_are_not_growth():
    recording = made_up(growth=GrowthEvidence([], False, [])).recording
    steps = [recording.steps[1]._replace(step=0.01 + n / 2000) for n in range(100)]
    places = [Place("forward", LINE._replace(line=n), "", LINE) for n in (1, 2)]
    moments = [Moment(0, s.step / 2, n, p) for n, s in enumerate(steps) for p in places]
    drifting = made_up(
        growth=GrowthEvidence([], False, []), timeline=Timeline(moments, list(range(100)), [])
    )
    drifting.recording = drifting.recording._replace(steps=steps, compiles=[0] * 104)
    assert "growth" not in [cause.kind for cause in find_causes(drifting)[0]]


@pytest.mark.usefixtures("fake_clock")
def test_the_answer_opens_with_the_line_and_ends_with_the_check():
    Path("train.py").touch()
    subprocess.run("git init --quiet && git add train.py", shell=True, check=True)
    finding = diagnosed(
        "import torch\nfrom clock import spend\ntorch.set_num_threads(1)\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "for number in range(300):\n"
        "    spend(0.1)\n"
        "    (weight * number).sum().backward()\n"
    )
    details = finding["details"]
    assert finding["headline"].partition(": ")[2].startswith("train.py:6 takes 100% of each step")
    assert [(line["line"], line["source"]) for line in details["slow_lines"]] == [(6, "spend(0.1)")]
    assert details["conclusions"][-1].startswith("No patch, because")
    assert finding["advice"].endswith("compare train.py --git HEAD,. --require-same-training")
    page = Path(finding["report"]).read_text()
    assert page.index("spend(0.1)") < page.index("No patch, because") < page.index("--git HEAD")
