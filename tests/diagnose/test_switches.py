"""Each switch by itself: what it changes while it is on, and that it is undone."""

import gc
import inspect
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from slowbook.records.location import Location
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.profile.inside.switches import NoAnomaly


@pytest.fixture
def lab():
    loader = DataLoader(TensorDataset(torch.arange(12.0)), 3)
    recorder = SimpleNamespace(
        loader=loader, feed=None, count=0, device=SimpleNamespace(type="cpu")
    )
    return SimpleNamespace(
        recorder=recorder,
        job=SimpleNamespace(data_loader=lambda: loader),
        overrides=SimpleNamespace(set_threads=torch.set_num_threads),
        models=[],
        optimizers=[],
    )


def next_line():
    frame = inspect.currentframe().f_back
    return Location(frame.f_code.co_filename, frame.f_lineno + 1, frame.f_code.co_name)


@pytest.mark.parametrize(
    ("switch", "second"),
    [
        (switches.Settings({"num_workers": 1}), [3, 4, 5]),
        (switches.WholeBatches(), [3, 4, 5]),
    ],
)
def test_a_loaders_switch_feeds_its_batches_and_restores_it(lab, switch, second):
    before = dict(vars(lab.recorder.loader))
    with switch.on(lab):
        batches = [lab.recorder.feed(None)[0].tolist() for _ in range(6)]
    assert batches[1] == batches[5] == second
    assert vars(lab.recorder.loader) == before and lab.recorder.feed is None


def uses_tf32():
    products = torch.backends.cuda.matmul
    newer = getattr(products, "fp32_precision", None)
    return newer == "tf32" if newer else products.allow_tf32


@pytest.mark.parametrize(
    ("switch", "read", "while_on"),
    [
        (switches.Settings({"threads": 7}), torch.get_num_threads, 7),
        (switches.Tf32(), uses_tf32, True),
        (NoAnomaly(), torch.is_anomaly_enabled, False),
    ],
)
def test_a_setting_is_put_back_even_after_an_error(lab, switch, read, while_on):
    with torch.autograd.set_detect_anomaly(True):
        before = read()
        with pytest.raises(KeyError), switch.on(lab):
            raise KeyError(during := read())
        assert during == while_on != before == read()


def test_tidying_is_skipped_on_its_own_line_and_takes_its_arguments_elsewhere(lab, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda generation=2: f"collected {generation}")
    lines = []
    with switches.NoCleanup(lines).on(lab):
        lines.append(next_line())
        assert gc.collect(generation=0) == 0
        assert gc.collect(generation=0) == "collected 0"


def test_bfloat16_computes_in_it_and_returns_float32(lab):
    model, types = nn.Sequential(nn.Linear(1, 1)), []
    model[0].register_forward_hook(lambda *given: types.append(given[2].dtype))
    with switches.Autocast("bfloat16").on(lab), torch.no_grad():
        assert model(torch.ones(1)).dtype == torch.float32
    model(torch.ones(1))
    assert types == [torch.bfloat16, torch.float32]


def test_another_form_or_layout_makes_the_same_updates(lab):
    def trained(*switched):
        torch.manual_seed(0)
        lab.models = [model := nn.Conv2d(2, 2, 3)]
        lab.optimizers = [optimizer := torch.optim.Adam(model.parameters())]

        def step():
            model(torch.rand(1, 2, 4, 4)).sum().backward()
            optimizer.step()
            return model.weight.is_contiguous(), bool(optimizer.param_groups[0]["foreach"])

        states = [step()]
        for switch in switched:
            with switch.on(lab):
                states.append(step())
        states += [step() for _ in range(3 - len(switched))]
        return model.weight, states

    weight, states = trained(switches.ChannelsLast(), switches.OptimizerOption("Adam", "foreach"))
    assert states == [(True, False), (False, False), (True, True), (True, False)]
    assert torch.allclose(weight, trained()[0], atol=1e-6)
