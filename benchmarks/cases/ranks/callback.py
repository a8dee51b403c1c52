"""Lightning starts the ranks, and a callback on the first one takes a spectrum."""

from typing import Any

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import network


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = network.Network()

    def training_step(self, batch: Any) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Spectrum(lightning.Callback):
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.is_global_zero:
            weight = pl_module.net.middle[0].weight.detach()
            self.spectrum = torch.linalg.svd(weight.double())  # planted on rank 0


data = TensorDataset(torch.rand(6400, 64, 64), torch.randint(10, (6400,)))
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=50, callbacks=[Spectrum()]
)
trainer.fit(Classifier(), DataLoader(data, batch_size=32))
