"""The code under "What to do" is the code that was measured, and runs when it is pasted."""

import re

import pytest
import torch
from torch import nn

from test_notebooks import NOTEBOOKS, cells, workloads

ROWS = torch.arange(8.0)
DATASET = torch.utils.data.TensorDataset(ROWS)


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS.split(4))


def slicing(batches_of):
    assert [len(labels) for _, labels in batches_of(ROWS, ROWS, 4)] == [4, 4]


def sampling(loader_of):
    assert [batch.tolist() for (batch,) in loader_of(DATASET, [3, 2, 1], 2)] == [[3, 2], [1]]


def prefetching(prefetch):
    assert list(prefetch([0, None, 2])) == [0, None, 2]


def with_a_worker(in_a_worker):
    assert torch.cat(list(in_a_worker(Batches()))).equal(ROWS)


def dynamic_shapes(compile_for_any_shape):
    model, image = nn.Conv1d(1, 1, 3), torch.randn(2, 1, 9)
    assert compile_for_any_shape(model, "eager")(image).equal(model(image))


def no_autotuning(choose_algorithms_by_rule):
    torch.backends.cudnn.benchmark = True
    choose_algorithms_by_rule()
    assert not torch.backends.cudnn.benchmark


def no_library(without_library):
    assert without_library(lambda _: torch.backends.mkldnn.enabled)(None) is False
    assert torch.backends.mkldnn.enabled


def persistent(loader_that_keeps_its_workers):
    loader = loader_that_keeps_its_workers(DATASET, num_workers=1, batch_size=4)
    assert loader.persistent_workers and len(list(loader)) == 2


def no_workers(loader_without_workers):
    assert len(list(loader_without_workers(DATASET, batch_size=4))) == 2


def counter(count_in_a_tensor):
    module = nn.Linear(1, 1)
    module.calls = 3
    assert dict(count_in_a_tensor(module).named_buffers()) == {"calls": 3}


def grouping(depthwise_convolution):
    filters = torch.zeros(2, 1, 3, 3)
    filters[:, 0, 1, 1] = 1
    images = torch.randn(1, 2, 5, 5)
    assert torch.allclose(depthwise_convolution(images, filters), images)


def collating(pad_to_longest):
    assert pad_to_longest([torch.ones(1), torch.ones(2)]).tolist() == [[1, 0], [1, 1]]


def dealing(deal_by_length):
    assert deal_by_length(["a", "bb", "ccc"], 2) == [["ccc"], ["bb", "a"]]


def broadcasting(broadcast_parameters):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        record = lambda *_, **__: calls.append(torch.is_grad_enabled())  # noqa: E731
        patch.setattr(torch.distributed, "broadcast", record)
        broadcast_parameters(nn.Linear(1, 1))
    assert calls == [False, False]


def code_of(notebook):
    return "\n".join(cell.source for cell in cells(notebook) if cell.cell_type == "code")


SNIPPETS = sorted(
    {
        (notebook, workload)
        for notebook in NOTEBOOKS
        for workload in re.findall(r'run\.source\("(\w+)"\)', code_of(notebook))
    }
)


@pytest.mark.parametrize(("notebook", "workload"), SNIPPETS)
def test_a_snippet_runs_by_itself_and_is_what_a_variant_calls(notebook, workload):
    pasted = {}
    exec(workloads(notebook)[workload], pasted)
    (name,) = re.findall(r"^def (\w+)", workloads(notebook)[workload], re.MULTILINE)
    globals()[workload](pasted[name])
    assert f"from {workload} import {name}" in code_of(notebook)


@pytest.mark.parametrize("notebook", NOTEBOOKS)
def test_every_notebook_that_times_a_fix_advises_with_a_snippet(notebook):
    times_a_fix = bool(re.search(r'role="fix"|as_fix', code_of(notebook)))
    assert times_a_fix == (notebook in dict(SNIPPETS))
