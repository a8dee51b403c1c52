"""The diagnosis notebook, on real jobs."""

from pathlib import Path

import pytest

from slowbook import analyse
from support import findings, slowbook


def diagnosed(*options):
    done = slowbook("run", "diagnose", "--quick", "--json", "--budget", 6, *options)
    assert done.returncode == 0, done.stderr
    return findings(done)[0], done.stderr


@pytest.mark.slow
def test_a_line_inside_a_worker_is_named_and_no_fix_is_claimed_without_an_interval():
    Path("train.py").write_text(
        "import time, torch\n"
        "def read(rows):\n"
        "    time.sleep(0.05)  # slow storage\n"
        "    return torch.tensor(rows)\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight], 0.1)\n"
        "for batch in torch.utils.data.DataLoader(range(9999), num_workers=1, collate_fn=read):\n"
        "    (weight * batch).sum().backward()\n"
        "    optimizer.step()\n"
    )
    finding, said = diagnosed("-p", "target", "train.py", "--device", "cpu")
    assert finding["causes"][0]["where"] == "train.py:3 read"
    assert said.startswith("Your job is run many times")
    assert finding["details"]["confirmation"] and not finding["fixes"]
    assert analyse(finding["run"]).causes[0] == finding["causes"][0]
