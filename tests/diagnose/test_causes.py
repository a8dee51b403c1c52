"""Each cause in a real script, at the line to change. Scripts spend time on a fake clock."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

from slowbook import Arm
from slowbook.worker.process import scratch
from slowbook_diagnose.diagnosis.reporting.conclusion import _caveats
from slowbook_diagnose.profile.inside.probes.workers import Workers
from support import profiled

OPENING = """
import itertools, numpy, torch
from clock import spend
from torch import nn
from torch.utils.data import DataLoader
class Model(nn.Linear):
    def forward(self, batch):
        spend(0.02)
        return super().forward(batch).mean()
model = Model(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = DataLoader(torch.ones(9999, 4))
def update(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
# Each is the cause's kind, its share, and the rest of the script.
JOBS = {
    "a report in each step": """bookkeeping 0.75
        def report(loss):
            spend(0.06)  # here
        for batch in loader:
            loss = model(batch)
            update(loss)
            report(loss)
        """,
    "a statistic of the weights, with gradients on": """bookkeeping 0.75
        for batch in loader:
            update(model(batch))
            size = spend(0.06) or model.weight.norm().item()  # here
        """,
    "the same, before the forward pass": """bookkeeping 0.75
        for batch in loader:
            size = spend(0.06) or model.weight.norm()  # here
            update(model(batch))
        """,
    "a cost that comes in step with the replay": """bookkeeping 0.83
        for number, batch in enumerate(loader):
            update(model(batch))
            if number % 6 == 0:
                spend(0.6)  # here
        """,
    "hooks that cost nothing yet": """growth 0
        for batch in loader:
            model.register_forward_hook(lambda *_: None)  # here
            update(model(batch))
        """,
    "batches made with no loader": """input 0.6
        def sample():
            return spend(0.03) or torch.rand(2, 4)  # here
        while True:
            batch = sample()
            update(model(batch))
        """,
    "batches that an object prepares": """input 0.6
        class Window:
            pass
        window = Window()
        setattr(Window, "update", lambda self, rows: vars(self).update(rows=rows))
        while True:
            window.update(spend(0.03) or torch.ones(2, 4))  # here
            update(model(window.rows))
        """,
    "a report within a closure": """bookkeeping 0.75
        def closure():
            loss = model(batch)
            loss.backward()
            spend(0.06)  # here
            return loss
        for batch in loader:
            optimizer.step(closure)
        """,
    "a job with an alarm of its own": """bookkeeping 0.75
        import signal
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        for batch in loader:
            signal.alarm(600)
            update(model(batch))
            spend(0.06)  # here
            assert signal.alarm(0) > 500 and signal.getsignal(signal.SIGALRM).__name__ == "<lambda>"
        """,
    "a job in a child process": """input 0.6
        import multiprocessing
        def read(rows):
            return spend(0.03) or torch.stack(rows)  # here
        def train():
            for batch in DataLoader(torch.rand(9999, 4), collate_fn=read):
                update(model(batch))
        child = multiprocessing.get_context("fork").Process(target=train)
        child.start()
        child.join()
        """,
    "frequent validation": """validation 0.5
        def validate():
            with torch.no_grad():
                for batch in DataLoader(torch.ones(5, 4)):
                    model(batch)
        for number, batch in enumerate(loader):
            update(model(batch))
            if number % 5 == 0:
                validate()  # here
        """,
    "a checkpoint after an epoch that is longer than the stretch": """checkpoint 0.2
        class Large:
            __reduce__ = lambda self: spend(2.5) or (int, ())  # here
        for epoch in range(9):
            for batch in DataLoader(torch.ones(500, 4)):
                update(model(batch))
            torch.save(Large(), "last.pt")
        """,
    "weights saved by NumPy": """checkpoint 0.5
        for number, batch in enumerate(loader):
            update(model(batch))
            if number % 4 == 0:
                arrays = {name: value.numpy() for name, value in model.state_dict().items()}
                numpy.savez(spend(0.08) or "last.npz", **arrays)  # here
        """,
    "anomaly detection": """debugging 0.75
        torch.autograd.set_detect_anomaly(True)  # here
        model.register_forward_hook(lambda *_: spend(0.06 * torch.is_anomaly_enabled()))
        for batch in loader:
            update(model(batch))
        """,
    "a hook that is added in each step": """growth -
        for batch in loader:
            model.register_forward_hook(lambda *_: spend(0.002))  # here
            update(model(batch))
        """,
    "results that are joined in each step": """growth -
        seen = torch.empty(0, 4)
        for batch in loader:
            update(model(batch))
            seen = spend(0.001 * len(seen)) or torch.cat([seen, batch])  # here
        """,
    "rows padded to a fixed width": """padding 0.9
        def collate(lengths):
            rows = torch.zeros(len(lengths), 50, 4)  # here
            for row, length in zip(rows, lengths):
                row[:length] = torch.rand(length, 4) + 1
            return rows
        for batch in DataLoader([3, 4, 6, 7] * 999, 4, collate_fn=collate):
            update(model(batch))
        """,
    "padded rows that come from a cache": """padding 0.9
        def metrics(parts):
            return numpy.concatenate(parts)
        def encode(tokenizer, text, how):
            return tokenizer(text, padding=how, truncation=True)  # here
        kept = torch.arange(50) < torch.tensor([[3], [4], [6], [7]])
        cached = kept[..., None] * (torch.rand(4, 50, 4) + 1)
        for batch in DataLoader([cached] * 999, None):
            update(model(batch))
        """,
}


@pytest.fixture
def profile_job(open_run, request):
    def profile_job_(rest, opening=OPENING, clock="fake"):
        """Return the examination, and the number of the line that is marked."""
        if clock == "fake":
            request.getfixturevalue("fake_clock")
        else:
            Path("clock.py").write_text("def spend(seconds): pass")
        open_run({"budget": None})
        source = opening + textwrap.dedent(rest)
        Path("train.py").write_text(source)
        return profiled(Arm("train.py"), 2.0), source.partition("# here")[0].count("\n") + 1

    return profile_job_


@pytest.mark.parametrize("name", JOBS)
def test_the_cause_is_named_with_its_share_and_its_line(profile_job, name):
    kind, share, rest = re.split(r"[ \n]", JOBS[name], maxsplit=2)
    result, line = profile_job(rest)
    (first,) = result.found
    assert (first.kind, first.where.line) == (kind, line)
    assert share == "-" or first.share == pytest.approx(float(share), abs=0.06)


def test_time_that_no_rule_explains_is_not_called_healthy(profile_job):
    result, _ = profile_job("for batch in loader: update(model(batch))")
    assert result.causes == [] and result.measured.breakdown.share("forward") > 0.9
    assert "short_job" not in _caveats(result, [])


def test_a_graph_that_grows_is_traced_to_the_line_that_carries_it_on(profile_job):
    result, line = profile_job(
        """
        weights = [torch.ones(4, requires_grad=True)]
        for number in itertools.count():
            weights[0].retain_grad()
            loss = spend(0.01 + 0.002 * number) or weights[0].sum()
            loss.backward(retain_graph=True)
            weights[0] = weights[0] - 0.1 * weights[0].grad  # here
        """,
        opening="import itertools, torch\nfrom clock import spend",
    )
    assert (result.found[0].kind, result.found[0].where.line) == ("growth", line)
    assert "nodes in its autograd graph" in result.found[0].evidence


@pytest.mark.parametrize(
    ("first", "added", "grows"),
    [("torch.ones(1)", "torch.cat([kept, {}])", True), ("[]", "kept + [{}]", False)],
)
def test_a_slight_rise_is_growth_only_where_an_array_is_copied(profile_job, first, added, grows):
    result, line = profile_job(
        f"""
        kept = {first}
        for number in itertools.count():
            update(model(torch.ones(2, 4)))
            kept = {added.format("spend(0.05 + 0.00015 * number) or torch.ones(4)")}  # here
        """
    )
    assert result.found[0].where.line == line
    assert (result.found[0].kind == "growth") == grows


@pytest.mark.parametrize(("sparse", "used"), [(False, [3]), (True, [])])
def test_the_rows_that_a_table_uses_are_counted(profile_job, sparse, used):
    result, line = profile_job(
        f"""
        table = nn.Embedding(500, 4, sparse={sparse})  # here
        optimizer.add_param_group(dict(params=table.parameters()))
        for rows in DataLoader(list(range(500)) * 99, 3):
            update(model(table(rows)))
        """
    )
    tables = result.measured.evidence.embeddings
    assert [(each.rows_used, each.made_at.line) for each in tables] == [(n, line) for n in used]


def test_the_types_in_which_a_job_multiplies_are_noted(profile_job):
    result, _ = profile_job(
        """
        wide = nn.Linear(128, 128).double()  # here
        for batch in loader:
            update(model(batch) + wide(torch.ones(128, 128, dtype=torch.float64)).mean())
        """
    )
    assert result.measured.evidence.calls.product_types == ["float32", "float64"]


def test_a_faster_form_of_the_optimizer_is_tried_on_copies(profile_job):
    result, line = profile_job(
        """
        class Costly(torch.optim.Optimizer):
            def __init__(self, weights, fused=None, foreach=None):
                super().__init__(weights, dict(fused=fused, foreach=foreach))
            def step(self):
                forms = self.param_groups[0]
                spend(0.01 if forms["fused"] else 0.03 if forms["foreach"] else 0.04)
        optimizer = Costly(model.parameters())  # here
        for batch in loader:
            update(model(batch))
        """
    )
    form = result.measured.evidence.optimizer
    assert (form.name, form.made_at.line, form.option) == ("Costly", line, "fused")
    assert form.time_ratio == pytest.approx(0.25)
    assert (result.found[0].kind, result.found[0].where.line) == ("optimizer", line)


def test_an_iterator_that_is_made_for_each_batch_is_named(profile_job):
    result, line = profile_job(
        """
        def begin(loader, usual=DataLoader._get_iterator):
            spend(0.06)
            return usual(loader)
        DataLoader._get_iterator = begin
        loader.collate_fn = lambda rows: spend(0.001) or torch.stack(rows)
        while True:
            batch = next(iter(loader))  # here
            update(model(batch))
        """
    )
    assert (result.found[0].kind, result.found[0].where.line) == ("restart", line)


def test_of_two_loaders_on_one_dataset_the_one_that_trains_is_named(profile_job):
    result, line = profile_job(
        """
        second = DataLoader(loader.dataset, 2)  # here
        for batch in second:
            update(model(batch))
        """
    )
    assert result.measured.made_at.line == line


def test_a_job_under_its_own_profiler_is_profiled(profile_job):
    result, line = profile_job(
        """
        plan = torch.profiler.schedule(wait=0, warmup=1, active=20)
        with torch.profiler.profile(schedule=plan, with_stack=True) as profiler:  # here
            for batch in loader:
                update(model(batch))
                profiler.step()
        """
    )
    (mode,) = result.measured.evidence.debugging
    assert (mode.name, mode.turned_on_at.line) == ("torch's profiler", line)


def test_a_job_that_checks_its_results_survives_batches_of_ours(profile_job):
    rest = """
        with torch.no_grad():
            rows = DataLoader(torch.arange(200.0), 3)
            seen = [batch.tolist() for batch in rows if model(torch.ones(4))]
        assert sum(seen, []) == list(range(200))
        """
    found, _ = profile_job(rest, OPENING.replace("optimizer = ", "#"))
    assert found.facts["marked_by"] == "batches" and found.measured.evidence.replay


def test_a_worker_that_is_ending_charges_no_line_of_its_parents(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "folder", lambda: str(tmp_path))
    workers = Workers(replay=None)
    workers._last, workers._has_fetched = 0.0, False
    monkeypatch.setattr(workers, "_schedule", lambda: None)

    def _worker_loop():
        workers._sample(0, sys._getframe())

    with workers._sampling() as lines:
        _worker_loop()
        workers._sample(0, sys._getframe())
    assert [line.location.function for line in lines] == ["_worker_loop"]


def test_a_job_of_a_few_milliseconds_is_sampled_more_often(profile_job):
    opening = OPENING.replace("spend(0.02)", "spend(0.0004)")
    rest = "for row in torch.ones(30, 4):\n    update(model(row))\n    spend(0.0006)  # here"
    result, line = profile_job(rest, opening)
    shares = result.measured.breakdown.shares_by(lambda place: place.location.line)
    assert len(result.measured.recording.timeline.moments) > 30
    assert shares[line] == pytest.approx(0.6, abs=0.08)
    assert "short_job" in _caveats(result, [])
