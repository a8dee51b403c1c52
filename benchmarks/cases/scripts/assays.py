"""Predict twelve assay results from the fingerprint of a molecule.

After https://github.com/deepchem/deepchem/issues/458.
"""

import numpy as np
import torch
from torch import nn


class Predictor:
    def __init__(self) -> None:
        self.network = nn.Sequential(
            nn.Linear(1024, 1000), nn.ReLU(), nn.Dropout(0.25), nn.Linear(1000, 12)
        )
        self.optimizer = torch.optim.Adam(self.network.parameters(), lr=1e-4)

    def keep(self) -> None:
        arrays = {name: value.numpy() for name, value in self.network.state_dict().items()}
        np.savez_compressed("assays.npz", **arrays)

    def fit(self, fingerprints: torch.Tensor, results: torch.Tensor, epochs: int) -> None:
        for _ in range(epochs):
            for rows in torch.randperm(len(results)).split(32):
                scores = self.network(fingerprints[rows])
                loss = nn.functional.binary_cross_entropy_with_logits(scores, results[rows])
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
            self.keep()


if __name__ == "__main__":
    molecules = (torch.rand(384, 1024) < 0.1).float()
    Predictor().fit(molecules, torch.rand(384, 12).round(), epochs=10_000)
