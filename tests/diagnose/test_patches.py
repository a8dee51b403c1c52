"""Writing fixes into source as people really write it. Each patch is applied by git."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slowbook.records.location import Location
from slowbook_diagnose.fixes.kinds import (
    anomaly_detection,
    autotuning,
    channels_last,
    loader_settings,
    no_cleanup,
    optimizer_form,
    pinning,
    whole_batches,
)
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.profile.inside.evidence import FasterForm
from slowbook_diagnose.profile.inside.recording import Loader, Option, Origins
from slowbook_diagnose.scripts.inside.target import JobTarget
from test_rules import LOADER, made_up


def at(line, name="train.py"):
    return Location(str(Path(name).absolute()), line, "<module>")


def patched(source, write, options=(), framework=None, models=(), name="train.py"):
    """Return the file after `git apply`, and the flags."""
    content = source if isinstance(source, bytes) else source.encode()
    Path(name).write_bytes(content)
    origins = Origins(list(options), framework or {}, list(models))
    patch = Patch(JobTarget(at(1, name).path, folder=str(Path.cwd())), origins, Path("runs"))
    write(patch)
    assert Path(name).read_bytes() == content
    if patch.sources():
        subprocess.run(["git", "apply"], input=patch.diff(), check=True)
        assert [Path(name).read_bytes()] == list(patch.sources().values())
    result = Path(name).read_bytes()
    return result if isinstance(source, bytes) else result.decode(), patch.flags


def fused(line, name="train.py"):
    form = FasterForm("AdamW", at(line, name), "fused", 0.5)
    return lambda patch: optimizer_form.write(form, patch)


def workers(line, by_trainer=False, now=0, **changes):
    loader = Loader(now, False, 2, False, False, at(line), by_trainer)
    return lambda patch: loader_settings._write_settings(loader._asdict(), changes, patch)


@pytest.mark.parametrize(
    "before, after",
    [
        ("o = AdamW(p)  # why\n", "o = AdamW(p, fused=True)  # why\n"),
        ("o = optim.AdamW(p, lr = 1)", "o = optim.AdamW(p, lr = 1, fused = True)"),
        ("o = AdamW(\n  p,  # all\n)\n", "o = AdamW(\n  p,  # all\n  fused=True,\n)\n"),
        (
            "o = AdamW(p,\n          lr=1)\n",
            "o = AdamW(p,\n          lr=1,\n          fused=True)\n",
        ),
        ("o = AdamW(p for p in w)\n", "o = AdamW((p for p in w), fused=True)\n"),
        ("o = AdamW(p, fused=False)\n", "o = AdamW(p, fused=True)\n"),
        ("o = AdamW(p, foreach=True)\n", "o = AdamW(p, foreach=False, fused=True)\n"),
        ("o = AdamW(p, **more)\n", 'o = AdamW(p, **{**more, "fused": True})\n'),
        ("é = 'ü'; o = AdamW((p))\n", "é = 'ü'; o = AdamW((p), fused=True)\n"),
    ],
)
def test_an_argument_is_added_in_the_style_of_its_call(before, after):
    assert patched(before, fused(1)) == (after, [])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "latin-1"]),
    st.sampled_from(["train.py", "my train.py", "tréin.py"]),
    st.booleans(),
)
def test_a_file_keeps_its_encoding_and_its_line_ends(newline, encoding, name, is_finished):
    first = "# coding: latin-1" if encoding == "latin-1" else "import torch"
    lines = [first, "o = AdamW(", "\tp,  # é\x0c", ")", *[""] * is_finished]
    result, _ = patched(newline.join(lines).encode(encoding), fused(2, name), name=name)
    assert result == newline.join([*lines[:3], "\tfused=True,", *lines[3:]]).encode(encoding)


def test_a_value_is_changed_where_it_comes_from():
    constant = "WORKERS = 0\nDataLoader(d, num_workers=WORKERS)\n"
    assert patched(constant, workers(2, num_workers=2)) == (constant.replace("0", "2"), [])
    from_flag, option = "DataLoader(d, num_workers=args.j)\n", Option("j", "--jobs", 0)
    assert patched(from_flag, workers(1, num_workers=2), [option]) == (from_flag, ["--jobs", "2"])
    with pytest.raises(Unwritable, match=r"comes from args\.j"):
        patched(from_flag, workers(1, num_workers=2))


def test_a_flag_that_was_left_to_a_later_default_is_passed():
    def write(patch):
        patch.set_for_trainer("TrainingArguments", "gradient_checkpointing", True, False)

    option = Option("gradient_checkpointing", "--gradient_checkpointing", None)
    assert patched("parse()\n", write, [option])[1] == ["--gradient_checkpointing", "False"]


def test_a_patch_that_goes_with_a_flag_also_runs_without_it():
    source, option = "DataLoader(d, num_workers=c.num_workers)\n", Option("num_workers", "d.n=", 0)
    result = patched(source, workers(1, num_workers=1, persistent_workers=True), [option])
    assert result == (source.replace(")", ", persistent_workers=c.num_workers > 0)"), ["d.n=1"])


def test_no_workers_means_none_of_their_options():
    source = "DataLoader(d, num_workers=2, prefetch_factor=4)\n"
    result, _ = patched(source, workers(1, now=2, num_workers=0))
    assert result == "DataLoader(d, num_workers=0, prefetch_factor=None)\n"


def test_a_framework_is_told_in_its_own_terms():
    source, made = "a = TrainingArguments('out')\nt.train()\n", {"TrainingArguments": at(1)}
    result, _ = patched(source, workers(2, by_trainer=True, num_workers=1), framework=made)
    assert "TrainingArguments('out', dataloader_num_workers=1)" in result
    assert "optim='adamw_torch_fused')" in patched(source, fused(2), framework=made)[0]
    source = "t = L.Trainer(detect_anomaly=True)\nt.fit(m)\n"
    result, _ = patched(
        source, lambda p: anomaly_detection.write(at(2), p), framework={"Trainer": at(1)}
    )
    assert result == source.replace("True", "False")
    hydra = Option("_target_", "model.optimizer._target_=", "torch.optim.AdamW")
    assert patched("make(p)\n", fused(1), [hydra])[1] == ["++model.optimizer.fused=True"]


@pytest.mark.parametrize(
    "body, lines, left",
    [
        ("    # tidy\n    gc.collect()\n    step()\n", [4], "    # tidy\n    step()\n"),
        ("    step()\n    if n % 3:\n        gc.collect()\n", [5], "    step()\n"),
        ("    if go():\n        gc.collect()\n", [4], "    if go():\n        pass\n"),
        ("    gc.collect()\n    torch.cuda.empty_cache()\n", [3, 4], "    pass\n"),
        ("    step(); gc.collect()\n", [3], "    step(); pass\n"),
    ],
)
def test_tidying_is_taken_out_with_its_import(body, lines, left):
    source = f"import gc\nfor n in steps:\n{body}"
    result, _ = patched(source, lambda patch: no_cleanup.write(list(map(at, lines)), patch))
    assert result == f"for n in steps:\n{left}"


def test_whole_batches_are_the_same_batches():
    source = (
        "import torch\ntorch.manual_seed(0)\ndata = torch.utils.data.TensorDataset(torch.rand(9))\n"
        "loader = torch.utils.data.DataLoader(data, 4, shuffle=True, drop_last=True)\n"
        "batches = [batch.tolist() for (batch,) in loader]\n"
    )
    result, _ = patched(source, lambda patch: whole_batches.write(at(4), patch))
    before, after = {}, {}
    exec(source, before)
    exec(result, after)
    assert after["loader"].batch_size is None and after["batches"] == before["batches"]


def test_statements_are_added_at_their_own_depth():
    source = "import torch\ndef f():\n\tm = net(\n\t\t1)\n"
    result, _ = patched(source, lambda p: p.add_after_models("{}.compile()"), models=[[at(3)]])
    assert result == f"{source}\tm.compile()\n"
    result, _ = patched(
        "from torch import nn\nx = 1\n", lambda p: p.source().add_after_imports("torch.f()")
    )
    assert result == "from torch import nn\nimport torch\ntorch.f()\nx = 1\n"


def test_a_file_outside_the_working_folder_is_left_alone():
    with pytest.raises(Unwritable):
        patched("x = 1\n", fused(1, __file__))


def pinned(patch):
    pinning.write(made_up(loader=LOADER._replace(made_at=at(2))), [at(3)], patch)


@pytest.mark.parametrize(
    "write, before, after",
    [
        (
            channels_last.write,
            "m = Net()",
            "m = Net()\nm.to(memory_format=torch.channels_last)",
        ),
        (
            lambda patch: autotuning.write(False, "", patch),
            "torch.backends.cudnn.benchmark = True",
            "torch.backends.cudnn.benchmark = False",
        ),
        (
            lambda patch: anomaly_detection.write(at(2), patch),
            "with torch.autograd.detect_anomaly(): go()",
            "with torch.autograd.set_detect_anomaly(False): go()",
        ),
        (
            pinned,
            "q = DataLoader(d)\nx = x.to(device)",
            "q = DataLoader(d, pin_memory=True)\nx = x.to(device, non_blocking=True)",
        ),
    ],
)
def test_each_other_edit_by_itself(write, before, after):
    result, _ = patched(f"import torch\n{before}\n", write, models=[[at(2)]])
    assert result == f"import torch\n{after}\n"


def test_channels_last_uses_the_jobs_own_flag():
    option = Option("channels_last", "--channels-last", False, "True")
    assert patched("train()\n", channels_last.write, [option]) == ("train()\n", ["--channels-last"])
