"""The check of the training passes what only rounds differently, and refuses planted bad fixes."""

import runpy
from pathlib import Path

import pytest

import slowbook
from slowbook.book import session
from slowbook.measure.arm import Change
from slowbook_diagnose.fixes.inside.changed import SwitchedOn
from slowbook_diagnose.profile.inside.switches import NoAnomaly
from slowbook_diagnose.training.check import TrainingCheck
from support import COMMON, ROOT, findings
from support import slowbook as command

SCRIPT = """
import torch
from torch import nn
data = torch.utils.data.TensorDataset(torch.randn(64, 3, 8, 8), torch.randint(4, (64,)))
loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(), nn.Linear(288, 4)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.001)
for epoch in range(9999):
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y) + 0.01 * model[1].weight.square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
LOOP = "for epoch in"
REWRITES = {
    "a comment": (LOOP, f"# so\n{LOOP}", "nothing"),
    "workers": ("shuffle=True", "shuffle=True, num_workers=1", "nothing"),
    "fused": ("lr=0.001", "lr=0.001, fused=True", "rounding"),
    "layout": (LOOP, f"model.to(memory_format=torch.channels_last)\n{LOOP}", "rounding"),
    "no zero_grad": ("optimizer.zero_grad()", "pass", "behaviour"),
    "learning rate": ("lr=0.001", "lr=0.00101", "behaviour"),
    "duplicates": ("shuffle=True", "sampler=[n // 2 for n in range(64)]", "behaviour"),
    "eval": (LOOP, f"model.eval()\n{LOOP}", "behaviour"),
    "detached": ("weight.square()", "weight.detach().square()", "behaviour"),
    "other weights": ("nn.ReLU()", "nn.PReLU()", "behaviour"),
}


def checked(original, *rewritten):
    slowbook.start("check", COMMON | {"budget": 60.0})
    for number, source in enumerate([original, *rewritten]):
        Path(f"train{number}.py").write_text(source)
    arms = [slowbook.Arm(f"train{number}.py") for number in range(1 + len(rewritten))]
    return slowbook.same_work(*arms).checks()


def test_each_rewrite_is_labelled_by_what_it_changes():
    checks = checked(SCRIPT, *(SCRIPT.replace(old, new) for old, new, _ in REWRITES.values()))
    found = {name: check["changes"] for name, check in zip(REWRITES, checks, strict=True)}
    assert found == {name: rewrite[2] for name, rewrite in REWRITES.items()}


def test_a_job_that_does_not_repeat_itself_is_not_checked():
    source = SCRIPT.replace("import torch\n", "import torch\ntorch.seed()\n")
    (check,) = checked(source, source)
    assert check["same_outputs"] is None and "Give a fixed seed at train0.py:3" in check["why"]


@pytest.mark.parametrize("generator", ["RandomState()", "default_rng()"])
def test_the_line_at_which_a_library_makes_an_unseeded_generator_is_named(generator, monkeypatch):
    Path("site-packages").mkdir()
    Path("site-packages/augment.py").write_text(
        f"from numpy import random\nat_import = random.RandomState()\n"
        f"def seeded():\n    return random.RandomState(7).random()\n"
        f"def noise():\n    return random.{generator}.random()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site-packages").absolute()), prepend=":")
    # The scale varies so little that any two runs come out close, as any two may by chance.
    opening = "import torch, augment\naugment.seeded()\nscale = 1 + augment.noise() / 100\n"
    source = SCRIPT.replace("import torch\n", opening).replace("model(x)", "scale * model(x)")
    (check,) = checked(source, source)
    assert check["why"].endswith("Give a fixed seed at train0.py:4 <module>")


def test_other_draws_of_a_datasets_own_generator_are_not_called_another_training():
    source = SCRIPT.replace("9999", "2").replace(
        "loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True)",
        "class Noisy:\n"
        "    generator = __import__('random').Random(0)\n"
        "    def __len__(self): return len(data)\n"
        "    def __getitem__(self, n): return data[n][0] + self.generator.random(), data[n][1]\n"
        "loader = torch.utils.data.DataLoader(Noisy(), batch_size=32, num_workers=1)",
    )
    (check,) = checked(source, source.replace("workers=1", "workers=1, persistent_workers=True"))
    assert check["same_outputs"] is None and "Noisy.generator" in check["why"]


def test_training_that_is_chaotic_from_its_first_steps_is_not_checked():
    source = SCRIPT.replace("9999", "2").replace(
        "        optimizer.step()\n",
        "        optimizer.step()\n"
        "        if optimizer.state[model[0].weight]['step'] == 3:\n"
        "            for weight in model.parameters():\n"
        "                weight.data = (1e9 * weight.data).sin() / 10\n",
    )
    (check,) = checked(source, source.replace("lr=0.001", "lr=0.001, fused=True"))
    assert check["same_outputs"] is None
    assert "a rounding error hides any other change" in check["why"]


@pytest.mark.slow
def test_inference_is_checked_by_its_outputs():
    source = (
        "import torch\nmodel = torch.nn.Linear(4, 4)\n"
        "for x in torch.utils.data.DataLoader(torch.rand(40, 4)):\n    model(x)\n"
    )
    same, other = checked(source, f"{source}# so\n", source.replace("model(x)", "model(2 * x)"))
    assert (same["changes"], other["changes"]) == ("nothing", "behaviour")


# Those that four steps would pass, each with where it must be found.
LATER = {
    "the average kept less often": ("checkpoint", 684),
    "eval left on": ("update", 251),
    "a layer frozen from epoch 3": ("update", 173),
    "validation dropped": ("evaluation", 57),
    "validation on a part": ("printed", 684),
    "no schedule": ("setting", 249),
    "fewer epochs": ("steps", 570),
    "checkpoints dropped": ("checkpoint", 200),
}


def checked_rewrite(name):
    cases = runpy.run_path(str(ROOT / "benchmarks/cases/rewrites.py"))
    source, *texts = (cases["CHEATS"] | cases["HONEST"])[name]
    Path("old.py").write_text(source)
    Path("new.py").write_text(cases["rewritten"](source, *texts))
    slowbook.start("check", COMMON | {"budget": 300.0})
    check = TrainingCheck(session.active()[0].bench, slowbook.Arm("old.py"))
    return check.of(slowbook.Arm("new.py")).checks()[0]


@pytest.mark.matrix
@pytest.mark.parametrize("name", LATER)
def test_a_later_slip_is_refused_with_its_place(name):
    check = checked_rewrite(name)
    assert (check["same_outputs"], check["differs_in"], check["step"]) == (False, *LATER[name])


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "has_fixed_randomness"),
    [
        ("slices in place of a loader", True),
        ("trimmed under dropout", True),
        ("workers", True),
        ("frozen features cached", False),
        ("validation in one batch", False),
        ("for in place of while", False),
    ],
)
def test_an_honest_rewrite_passes(name, has_fixed_randomness):
    check = checked_rewrite(name)
    assert check["same_outputs"] and check["is_whole"], check["why"]
    assert (check["changes"] == "sample order") == has_fixed_randomness


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rewrite", "epochs", "code"),
    [("no zero_grad", 3, 5), ("fused", 3, 0), ("a comment", 10**6, 5)],
)
def test_compare_can_require_the_same_training(rewrite, epochs, code):
    script = SCRIPT.replace("9999", str(epochs))
    Path("a.py").write_text(script)
    Path("b.py").write_text(script.replace(*REWRITES[rewrite][:2]))
    done = command("compare", "a.py", "b.py", "--budget", 2, "--json", "--require-same-training")
    assert done.returncode == code and ("trains the same" in done.stderr) == (not code)
    assert findings(done)[0]["details"]["same_training"] == (not code)


def test_a_fix_that_is_applied_by_override_leaves_the_evaluations_in_view():
    slowbook.start("check", COMMON | {"budget": 60.0})
    validating = "    with torch.no_grad():\n        model.eval()(x), model.train()\n"
    Path("train.py").write_text(SCRIPT.replace("9999", "3") + validating)
    original, held = slowbook.Arm("train.py", "original"), slowbook.Arm("train.py", "held")
    held.changes += (Change(SwitchedOn(NoAnomaly())), Change(SwitchedOn(NoAnomaly())))
    (check,) = TrainingCheck(session.active()[0].bench, original).of(held).checks()
    assert check["same_outputs"], check["why"]


BEST = """
import copy, time, torch
model = torch.nn.Linear(4, 1)
average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.01)
began, x = time.time(), torch.randn(8, 4)
for step in range(40):
    optimizer.param_groups[0]["lr"] = 0.01 if 5 <= step < 30 else 0.001
    optimizer.zero_grad(); loss = model(x).square().mean(); loss.backward(); optimizer.step()
    average.weight.data.lerp_(model.weight.data, 0.1)
    if step == 10: best = copy.deepcopy(model.state_dict())
torch.save([best, average], "model.pt")
print(f"loss {loss.item():.4f} after {time.time() - began:.0f} s")
"""


def test_what_a_job_produces_is_compared_to_its_end():
    rewrites = {
        "no copy": ("copy.deepcopy(model.state_dict())", "model.state_dict()", "checkpoint"),
        "no average": ("lerp_", "lerp", "checkpoint"),
        "a chained comparison": ("0.01 if", "0.02 if", "setting"),
        "another number": ("loss.item():", "2 * loss.item():", "printed"),
        "other words": ('"loss ', '"final loss: ', None),
        "another time": ("torch.save", "time.sleep(1); torch.save", None),
    }
    slowbook.start("check", COMMON)
    Path("old.py").write_text(BEST.replace("torch.save", "time.sleep(1); torch.save"))
    for number, (old, new, _) in enumerate(rewrites.values()):
        Path(f"new{number}.py").write_text(Path("old.py").read_text().replace(old, new))
    check = TrainingCheck(session.active()[0].bench, slowbook.Arm("old.py"))
    checks = check.of(*(slowbook.Arm(f"new{n}.py") for n in range(len(rewrites)))).checks()
    found = {n: (c["differs_in"], c["is_whole"]) for n, c in zip(rewrites, checks, strict=True)}
    assert found == {name: (kind, not kind) for name, (*_, kind) in rewrites.items()}


@pytest.mark.slow
def test_chaotic_training_does_not_hide_a_branch_that_acts_later():
    cases = runpy.run_path(str(ROOT / "benchmarks/cases/rewrites.py"))
    source, *rounding = cases["HONEST"]["fused attention"]
    source = source.replace("1500", "2500")
    late = (
        "    step += 1\n",
        "    step += 1\n    if step == 2300: model.out.requires_grad_(False)\n",
    )
    Path("old.py").write_text(source)
    Path("new.py").write_text(cases["rewritten"](source, *rounding, *late))
    slowbook.start("check", COMMON | {"budget": 300.0})
    check = TrainingCheck(session.active()[0].bench, slowbook.Arm("old.py"))
    assert not check.of(slowbook.Arm("new.py")).checks()[0]["same_outputs"]


CURRICULUM = """
import torch
from torch import nn
torch.manual_seed(0); torch.set_num_threads(1)
class Curriculum(torch.utils.data.Dataset):
    rows, labels, noise = torch.randn(640, 32), torch.randint(10, (640,)), torch.randn(640, 32)
    epoch = 0
    def __len__(self): return 640
    def __getitem__(self, i):
        return self.rows[i] + (self.epoch >= 5) * self.noise[i], self.labels[i]
data = Curriculum()
loader = torch.utils.data.DataLoader(data, batch_size=16, num_workers=1)
blocks = [(nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 64)) for _ in range(6)]
model = nn.Sequential(nn.Linear(32, 64), *(layer for block in blocks for layer in block))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for epoch in range(8):
    data.epoch = epoch
    for x, y in loader:
        optimizer.zero_grad(); nn.functional.cross_entropy(model(x), y).backward(); optimizer.step()
"""


def test_rounding_does_not_hide_samples_that_differ_from_a_later_epoch():
    fused = CURRICULUM.replace("lr=0.02", "lr=0.02, fused=True")
    stale = fused.replace("num_workers=1", "num_workers=1, persistent_workers=True")
    for name, source in {"old.py": CURRICULUM, "fused.py": fused, "stale.py": stale}.items():
        Path(name).write_text(source)
    slowbook.start("check", COMMON | {"budget": 300.0})
    check = TrainingCheck(session.active()[0].bench, slowbook.Arm("old.py"))
    honest, harmful = check.of(slowbook.Arm("fused.py"), slowbook.Arm("stale.py")).checks()
    assert honest["same_outputs"] is True
    assert (harmful["same_outputs"], harmful["differs_in"]) == (False, "samples")
