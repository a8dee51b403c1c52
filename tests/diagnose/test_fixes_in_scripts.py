"""Needless work, phases and fixes in real scripts, which spend time on a fake clock."""

import textwrap
from pathlib import Path

import pytest

from slowbook import Arm, BadInput, Diagnosis
from slowbook.measure import progress
from slowbook_diagnose.fixes.kinds import (
    attention_weights,
    keep_memory,
    kept_samples,
    no_checkpointing,
    optimizer_form,
    whole_batches,
)
from slowbook_diagnose.profile.inside.evidence import FasterForm
from support import wait_for
from test_causes import OPENING, profile_job  # noqa: F401
from test_patches import at, patched

# Each is the first cause's kind, its share, and the rest of the script.
JOBS = {
    "a function with the same arguments": """repeated_work 0.75
        def window(size):
            return spend(0.06) or torch.ones(size)
        for _ in range(9999):
            update(model(torch.rand(2, 4) * window(4)))  # here
        """,
    "a prefix": """repeated_work 0.95
        with torch.no_grad():
            for _ in range(9999):
                rows = torch.rand(1, 20, 4)
                for _ in range(500):
                    rows = torch.cat([rows, model(rows).expand(1, 1, 4)], 1)  # here
        """,
    "a prefix, between other models": """repeated_work 0.95
        words = nn.Embedding(9, 4)
        with torch.no_grad():
            for _ in range(9999):
                said = torch.zeros(1, 20, dtype=torch.long)
                for _ in range(500):
                    states = words(said)
                    said = torch.cat([said, model(states).long().expand(1, 1) % 9], 1)  # here
        """,
    "a policy that acts": """rollout 0.8
        state = torch.ones(4)
        for _ in range(9999):
            seen = []
            for _ in range(16):
                with torch.no_grad():
                    action = model(state)
                state = torch.rand(4) + action
                seen.append(state)
            for rows in torch.stack(seen).chunk(4):
                update(model(rows))
        """,
    "a loader that keeps its iterator": """input 0.75
        class Kept(DataLoader):
            stream = None
            def __iter__(self):
                self.stream = self.stream or self._get_iterator()
                return (next(self.stream) for _ in range(50))
        def read(rows):
            return spend(0.06) or torch.stack(rows)  # here
        kept = Kept(torch.rand(99999, 4), collate_fn=read)
        for _ in range(900):
            for batch in kept:
                update(model(batch))
        """,
    "a line in both loaders": """input 0.6
        def read(rows):
            return spend(0.03) or torch.stack(rows)  # here
        for _ in range(900):
            for batch in DataLoader(torch.rand(4, 4), collate_fn=read):
                update(model(batch))
            with torch.no_grad():
                for batch in DataLoader(torch.rand(4, 4), collate_fn=read):
                    model(batch)
        """,
    "validation on the tensor that it trains on": """validation 0.5
        rows = torch.rand(9, 4)
        for _ in range(9999):
            update(model.train()(rows))
            with torch.no_grad():
                score = model.eval()(rows).item()  # here
        """,
}
# So that the model's time is spent within one of torch's layers.
IN_A_LAYER = OPENING.replace("spend(0.02)", "pass").replace(
    "model = Model",
    "own = nn.functional.linear\n"
    "nn.functional.linear = lambda *a: spend(0.02) or own(*a)\nmodel = Model",
)


@pytest.mark.parametrize("name", JOBS)
def test_the_cause_is_named_with_its_share(profile_job, name):  # noqa: F811
    heading, rest = JOBS[name].split("\n", 1)
    kind, share = heading.split()
    opening = IN_A_LAYER if kind in ("rollout", "validation") else OPENING
    if name.startswith("a prefix"):
        opening = opening.replace("optimizer = ", "#")
    result, line = profile_job(rest, opening)
    first = result.found[0]
    assert (first.kind, first.share) == (kind, pytest.approx(float(share), abs=0.06))
    assert "# here" not in rest or first.where.line == line
    assert result.measured.breakdown.rollout_steps == 4 * (kind == "rollout")


def test_a_result_that_follows_the_weights_or_is_random_is_not_called_repeated(profile_job):  # noqa: F811
    result, _ = profile_job(
        """
        def scale(size):
            return spend(0.03) or model.weight.detach()[0, :size].clone()
        def noise(size):
            return spend(0.03) or torch.rand(size)
        for _ in range(9999):
            update(model(scale(4) + noise(4) + 1))
        """
    )
    assert result.measured.evidence.repeated is None
    assert "which itself takes 38%" in result.found[0].in_words().replace("37%", "38%")


def test_unread_results_and_rows_with_no_gradient_are_told_from_needed_ones(profile_job):  # noqa: F811
    result, line = profile_job(
        """
        wide, spare, logged = (nn.Linear(128, 128) for _ in range(3))
        optimizer.add_param_group(dict(params=wide.parameters()))
        for _ in range(99999):
            rows = torch.rand(512, 128)
            hidden = wide(rows)  # here
            spare(rows).relu()
            print(logged(rows).mean().item())
            update(model(hidden[:64, :4] + hidden[:64].mean()))
        """,
        clock="real",
    )
    operations = [each for each in result.measured.breakdown.operations if each.name == "linear"]
    found = {
        each.place.location.line - line: (each.unread_seconds > 0, each.ungraded_seconds > 0)
        for each in operations
    }
    assert [found[n] for n in range(3)] == [(False, True), (True, False), (False, False)]


@pytest.mark.parametrize(("sample", "is_kept"), [("torch.ones(4)", True), ("torch.rand(4)", False)])
def test_samples_are_kept_only_if_they_draw_nothing(profile_job, sample, is_kept):  # noqa: F811
    result, _ = profile_job(
        f"""
        class Rows:
            __len__ = lambda self: 50
            __getitem__ = lambda self, index: spend(0.02) or index * {sample}
        loader = DataLoader(Rows(), shuffle=True)
        for _ in range(100):
            for batch in loader:
                update(model(batch))
        """
    )
    assert [cause.kind for cause in result.found] == ["input"]
    assert bool(kept_samples.propose(result.measured, {})) == is_kept


def test_small_gains_are_combined_and_every_fix_has_its_outcome(open_run, fake_clock):
    open_run({"budget": None, "precision": 5.0})
    rest = """
        torch.set_num_threads(2)
        class Checked(torch.distributions.Normal):
            arg_constraints = property(lambda self: spend(0.004) or {})
        for _ in range(9999):
            drawn = Checked(torch.ones(2, 4), 1).sample()
            loss = spend(0.072 + 0.004 * (torch.get_num_threads() > 1)) or model(drawn)
            update(loss)
        """
    Path("train.py").write_text(OPENING + textwrap.dedent(rest))
    diagnosis = Diagnosis(Arm("train.py"))
    diagnosis.examine(2.0), diagnosis.screen(), diagnosis.check(), diagnosis.confirm()
    diagnosis.conclude()
    finding = diagnosis._state.run.finding()
    outcomes = {row["change"]: row["outcome"] for row in finding["tried"]}
    kept = [change for change, outcome in outcomes.items() if outcome == "in the patch"]
    assert sorted(kept) == ["no checks of distributions' arguments", "torch.set_num_threads(1)"]
    assert finding["fixes"][0]["time_ratio"] == pytest.approx(0.92, abs=0.005)


def test_a_step_too_slow_for_the_budget_is_refused_with_what_it_needs(open_run, fake_clock):
    open_run({"budget": 30.0})
    Path("train.py").write_text(f"{OPENING}while True: update(spend(9.98) or model(torch.ones(4)))")
    with pytest.raises(BadInput, match=r"A step takes 10 s.* Give --budget 4[01] for that"):
        Diagnosis(Arm("train.py")).examine()


def test_progress_speaks_up_while_nothing_happens(monkeypatch):
    monkeypatch.setattr(progress, "REMINDER_SECONDS", 0.001)
    said = []
    with progress.Progress(60, 60, lambda: said.append, lambda: 0.0).task("a start", 5):
        wait_for(lambda: "a start: still running, after 0 s" in said)
    assert said[-1] == ""


@pytest.mark.parametrize(
    ("write", "before", "after"),
    [
        (
            lambda patch: attention_weights.write([at(2)], patch),
            "y = norm(self.look(x, x, x)[0])",
            "y = norm(self.look(x, x, x, need_weights=False)[0])",
        ),
        (
            lambda patch: no_checkpointing.write([at(2)], patch),
            "x = checkpoint(self.block, x, mask=m, use_reentrant=False)",
            "x = self.block(x, mask=m)",
        ),
        (
            lambda patch: no_checkpointing.write([], patch),
            "m.gradient_checkpointing_enable()\nm.train()",
            "m.train()",
        ),
        (
            lambda patch: optimizer_form.write(
                FasterForm("Adam", at(2), "fused", 0.5, "m.o"), patch
            ),
            "m = PPO()",
            'm = PPO()\nfor group in m.o.param_groups:\n    group["fused"] = True',
        ),
    ],
)
def test_each_fixes_edit(write, before, after):
    assert patched(f"import torch\n{before}\n", write)[0] == f"import torch\n{after}\n"


def test_the_allocators_edit_compiles():
    edited = patched("import os\n", keep_memory.write)[0]
    assert compile(edited, "", "exec").co_names.count("mallopt") == 1


@pytest.mark.parametrize(
    "made",
    [
        "DataLoader(TensorDataset(torch.rand(9)), 4, shuffle=bool(1))",
        "DataLoader(TensorDataset(torch.rand(9)), 4, sampler=WeightedRandomSampler([1] * 9, 7))",
        "DataLoader(TensorDataset(torch.rand(9)), 4, True, generator=own)",
    ],
)
def test_whole_batches_are_the_same_for_an_inline_dataset_or_a_sampler(made):
    source = "import torch\nfrom torch.utils.data import *\n"
    source += "torch.manual_seed(0)\nown = torch.Generator()\n"
    source += f"loader = {made}\nbatches = [batch.tolist() for (batch,) in loader]\n"
    exec(source, before := {})
    exec(patched(source, lambda patch: whole_batches.write(at(5), patch))[0], after := {})
    assert after["loader"].batch_size is None and after["batches"] == before["batches"]


def test_a_job_that_is_known_to_train_is_not_taken_for_inference_by_a_slow_start(
    open_run, fake_clock
):
    open_run({"budget": None})
    slow = (
        "model(torch.ones(4)); spend(9); model(torch.ones(4)); model(torch.ones(4))\noptimizer = "
    )
    Path("train.py").write_text(
        OPENING.replace("optimizer = ", slow) + "for x in loader: update(model(x))"
    )
    arm = Arm("train.py")
    arm.span = arm.span._replace(marked_by="optimizer steps")
    assert Diagnosis(arm).examine(1.0).facts["marked_by"] == "optimizer steps"


def test_writing_into_a_result_is_part_of_the_forward_pass(profile_job):  # noqa: F811
    result, _ = profile_job(
        """
        def masked(scores):
            scores[spend(0.06) or 0] = 0
            return scores
        for batch in loader:
            update(masked(model(batch) * torch.ones(3)).sum())
        """
    )
    assert result.measured.breakdown.share("forward") > 0.95
