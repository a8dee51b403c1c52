"""The manual's lines for recording a trace, run as they stand there."""

import re
import subprocess
import sys

import pytest

from slowbook import read_trace
from support import ROOT

pytestmark = pytest.mark.slow
PROFILER, LIGHTNING, TRAINER = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/traces.md").read_text(), re.S
)
JOBS = {
    "plain": """
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
for rows in torch.rand(30, 4):
    model(rows).backward()
    optimizer.step()
    profiler.step()""",
    "lightning": f"""
import lightning
from lightning.pytorch.demos.boring_classes import BoringModel
{LIGHTNING}
lightning.Trainer(max_steps=30, callbacks=[Stepping()], logger=False).fit(BoringModel())""",
    "trainer": f"""
import transformers
{TRAINER}
class Model(torch.nn.Linear):
    def forward(self, input):
        return {{"loss": super().forward(input).sum()}}
settings = transformers.TrainingArguments("out", max_steps=30, report_to=[])
rows = [{{"input": row}} for row in torch.rand(999, 4)]
transformers.Trainer(Model(4, 1), settings, train_dataset=rows, callbacks=[Stepping()]).train()""",
}


@pytest.mark.parametrize("name", JOBS)
def test_a_recipe_gives_five_steps_with_their_phases(name):
    subprocess.run([sys.executable, "-c", f"import torch\n{PROFILER}{JOBS[name]}"], check=True)
    found = read_trace("traces")
    assert len(found.traced.steps) == 5 and "stacks" not in found.traced.lacks
    assert {"forward", "backward", "optimizer"} <= set(found.phases.index)
