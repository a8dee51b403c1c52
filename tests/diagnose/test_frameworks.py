"""Scripts under the real Lightning and the real Hugging Face Trainer. `make test` installs them."""

from pathlib import Path

import pytest

from slowbook import Arm, trace
from support import profiled

LIGHTNING = """
import lightning, torch
from torch.utils.data import DataLoader
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
    def training_step(self, batch, number):
        return self.layer(batch).square().mean()
    def validation_step(self, batch, number):
        self.log("loss", self.layer(batch).square().mean())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
data = list(torch.randn(24, 4))
trainer = lightning.Trainer(max_epochs=9999, accumulate_grad_batches=2, accelerator="cpu")
trainer.fit(Model(), DataLoader(data, 3), DataLoader(data, 12))
"""
TRAINER = """
import torch, transformers
sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
model = transformers.BertForSequenceClassification(transformers.BertConfig(**sizes))
data = [{"input_ids": torch.randint(99, (5,)), "labels": n % 2} for n in range(24)]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=3, gradient_accumulation_steps=2, num_train_epochs=9999,
    eval_strategy="epoch", save_strategy="epoch", save_total_limit=1, use_cpu=True,
)
transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data).train()
"""


@pytest.mark.parametrize(
    ("library", "source", "made_at"),
    [
        ("lightning", LIGHTNING, "train.py:16 <module>"),
        ("transformers", TRAINER, "train.py:10 <module>"),
    ],
    ids=["lightning", "trainer"],
)
def test_steps_validation_checkpoints_and_the_loader_are_found(open_run, library, source, made_at):
    pytest.importorskip(library)
    open_run()
    Path("train.py").write_text(source)
    steps = trace(Arm("train.py"), steps=8).steps
    assert steps["size"].tolist() == [6] * 8
    for apart in (steps.validation_seconds, steps.checkpoint_seconds):
        assert (apart > 0).tolist() == [False, False, False, True] * 2
    facts = profiled(Arm("train.py", outside={"num_workers": 1}), 0.3).facts
    assert (facts["epoch_steps"], facts["batches_a_step"]) == (4, 2)
    assert (facts["loader"]["num_workers"], facts["loader"]["made_at"]) == (1, made_at)
    assert facts["loader"]["by_trainer"] == (library == "transformers")
    assert not any(Path(folder).exists() for folder in ("out", "lightning_logs"))
