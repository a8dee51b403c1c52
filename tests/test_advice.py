"""Every piece of code that a notebook can advise is run, as a user would paste it."""

import builtins
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch import nn

from slowbook.explain.finding import words_and_code
from test_notebooks import WORKBOOK, cells, workloads


class Anything(dict):
    """A notebook's variables, without running it."""

    def __missing__(self, name):
        return self.setdefault(name, getattr(builtins, name, None) or MagicMock())


def advised_code(name):
    run = MagicMock(source=workloads(name).get)
    known = {"workers": 1, "tall": 4, "wide": 8, "switch": "torch.backends.mkldnn"}
    concluding = next(cell.source for cell in cells(name) if "run.conclude(" in cell.source)
    exec(concluding, {}, Anything(run=run, **known))
    return [words_and_code(each)[1] for each in run.conclude.call_args.kwargs["advice"].values()]


def users_variables():
    features, labels = torch.randn(200, 3), torch.zeros(200)
    dataset = torch.utils.data.TensorDataset(features, labels)
    return {
        "torch": torch,
        "device": "cpu",
        "features": features,
        "labels": labels,
        "dataset": dataset,
        "loader": torch.utils.data.DataLoader(dataset, 100),
        "train": MagicMock(),
        "model": nn.Conv2d(3, 2, 3, padding=1),
        "images": torch.randn(1, 3, 9, 13),
        "slow_layer": nn.ConvTranspose1d(2, 1, 8, stride=4),
        "x": torch.randn(1, 2, 5),
        "longest": 9,
        "channels": 4,
        "rows": [torch.ones(length) for length in (3, 1, 2, 2)],
        "world_size": 2,
        "rank": 0,
    }


@pytest.mark.parametrize("name", [*WORKBOOK, "wasted_padding", "rank_straggler"])
def test_the_advice_runs_in_plain_pytorch(name):
    for code in advised_code(name):
        assert code
        given = users_variables()
        exec(code, after := dict(given))
        after = SimpleNamespace(**after)
        assert after.loader.num_workers or list(after.loader)  # this process must not fork
        if hasattr(after, "output"):
            plain = after.model(given["images"]) if "images" in code else after.slow_layer(after.x)
            torch.testing.assert_close(after.output, plain)
        assert after.train.call_count == (2 if "train(" in code else 0)
