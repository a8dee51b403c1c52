"""Whole diagnoses of jobs that use what GPU jobs use. All of it really runs, on the CPU."""

import textwrap
from pathlib import Path

import pytest
import torch

from slowbook import Arm, same_work, trace
from slowbook.book import session
from slowbook_diagnose.fixes.inside import switches
from support import ROOT, findings, profiled, slowbook

OPENING = """
import torch
from torch import nn
from clock import spend
model = nn.Sequential(nn.Linear(64, 65), nn.ReLU(), nn.Linear(65, 33))
x = torch.randn(32, 64)
torch.autograd.set_detect_anomaly(True, check_nan=False)
def waiting():
    spend(0.01 + 0.01 * torch.is_anomaly_enabled())
"""
JOBS = {
    "GradScaler": """
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
        for step in range(5000):
            with torch.autocast("cpu", torch.float16):
                loss = model(x).float().square().mean() * 100
            optimizer.zero_grad(); scaler.scale(loss).backward(); waiting()
            scaler.step(optimizer); scaler.update()
        """,
    "autocast": """
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5000):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(x).square().mean()
            optimizer.zero_grad(); loss.backward(); waiting(); optimizer.step()
        """,
    "checkpointing": """
        from torch.utils.checkpoint import checkpoint
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5000):
            hidden = checkpoint(model[:2], x.requires_grad_(), use_reentrant=True)
            loss = checkpoint(model[2], hidden, use_reentrant=False).square().mean()
            optimizer.zero_grad(); loss.backward(); waiting(); optimizer.step()
        """,
    "compile": """
        optimizer = torch.optim.AdamW(model.parameters())
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        update = torch.compile(optimizer.step, backend="eager")
        for step in range(5000):
            optimizer.zero_grad(); compiled(x).square().mean().backward(); waiting(); update()
        """,
    "FSDP2": """
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        torch.distributed.init_process_group("gloo")
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for part in (model[0], model[2], model):
            fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        optimizer.register_step_pre_hook(lambda *_: spend(0.002))
        for step in range(5000):
            optimizer.zero_grad(); model(x).square().mean().backward(); waiting(); optimizer.step()
        """,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_whole_diagnosis_ends_in_its_patch(name, fake_clock):
    Path("train.py").write_text(OPENING + textwrap.dedent(JOBS[name]))
    target = "torchrun --nproc-per-node 2 train.py" if name == "FSDP2" else "train.py"
    done = slowbook("diagnose", target, "--device", "cpu", "--json", "--budget", 90)
    (finding,) = findings(done)
    assert done.returncode == 0, done.stderr
    assert "Not checked" not in finding["details"]["listing"]
    assert "set_detect_anomaly(False" in (finding["patch"] or ""), done.stderr
    assert finding["details"]["checked_by"]["ending"] == "out of time"


def test_an_overflow_is_no_difference_under_a_fused_optimizer(open_run, fake_clock):
    source = OPENING + textwrap.dedent(JOBS["GradScaler"])
    Path("fused.py").write_text(source)
    Path("scaled.py").write_text(source.replace("fused=True", "fused=False"))
    open_run({"budget": 60.0})
    (check,) = same_work(Arm("fused.py"), Arm("scaled.py"), steps=16).checks()
    assert check["same_outputs"], check["why"]


ZERO = """
parts = list(model.parameters())
optimizer = torch.optim.SGD(parts, 0.01)
for step in range(5000):
    model(x).sum().backward(); spend(0.01)
    for part in parts:
        optimizer.param_groups[0]["params"] = [part]
        optimizer.step()
    optimizer.param_groups[0]["params"] = []
    optimizer.step()
"""


def test_an_optimizer_that_steps_once_for_each_part_of_the_weights_ends_one_step(
    open_run, fake_clock
):
    Path("train.py").write_text(OPENING + ZERO)
    open_run()
    assert trace(Arm("train.py"), steps=6).frame.seconds[0] == pytest.approx(0.01)


def test_dynamo_compiles_none_of_our_hooks_into_an_optimizers_step(open_run):
    source = """
        import torch
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        traced = set()
        note = lambda old, new: traced.add(old.co_filename)
        torch._dynamo.convert_frame.register_bytecode_hook(note)
        update = torch.compile(optimizer.step, backend="eager")
        for step in range(5000):
            weight.sum().backward(); update()
            print("ours:", [name for name in traced if "slowbook/" in name], len(traced) > 0)
        """
    Path("train.py").write_text(textwrap.dedent(source))
    open_run({"budget": 60.0})
    assert trace(Arm("train.py"), steps=4).frame.output[0].strip().endswith("ours: [] True")


def test_tf32_is_switched_where_the_job_has_used_the_newer_setting(monkeypatch):
    products = torch.backends.cuda.matmul
    if not hasattr(products, "fp32_precision"):
        pytest.skip("this torch has only the older flag")
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    with switches.Tf32().on(None):
        assert products.fp32_precision == "tf32"


@pytest.mark.slow
def test_convolutions_whose_weights_fit_both_layouts_are_judged_by_their_input(open_run):
    source = """
        import torch
        def build(device):
            layers = torch.nn.Conv2d(8, 8, 1), torch.nn.Conv2d(8, 8, 3, groups=8)
            model = torch.nn.Sequential(*layers)
            return [torch.ones(2, 8, 9, 9)], lambda x: model(x).sum().backward()
        """
    open_run(work=source)
    assert profiled(Arm("work"), 0.3).measured.evidence.calls.has_channels_first


@pytest.mark.slow
def test_ranks_that_are_all_told_that_they_are_the_first_are_told_apart(open_run, monkeypatch):
    from torch.distributed.run import get_args_parser

    if "--virtual-local-rank" not in get_args_parser().format_help():
        pytest.skip("this torchrun has no such option")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"), prepend=":")
    session.SHARED.close()
    Path("train.py").write_text(
        "import os, torch\nassert os.environ['LOCAL_RANK'] == '0'\n"
        "while True: torch.ones(1, requires_grad=True).backward()"
    )
    open_run({"budget": 60.0, "device": "auto"})
    arm = Arm("torchrun --nproc-per-node 2 --virtual-local-rank train.py")
    assert trace(arm, steps=3).counted()[0].ranks == 2
    session.SHARED.close()
