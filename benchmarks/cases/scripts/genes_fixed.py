"""Predict the type of a tumour from the activity of its genes.

After https://github.com/pytorch/pytorch/issues/108491.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def build(genes: int, width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(genes, width),
        nn.LayerNorm(width),
        nn.GELU(),
        nn.Dropout(0.3),
        nn.Linear(width, 14),
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--epochs", type=int, default=500)
    args = parser.parse_args()
    torch.manual_seed(0)
    patients = TensorDataset(torch.randn(2000, 4000), torch.randint(14, (2000,)))
    model = build(4000, args.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.05, fused=True)
    for epoch in range(args.epochs):
        for activity, tumour in DataLoader(patients, batch_size=8, shuffle=True):
            loss = nn.functional.cross_entropy(model(activity), tumour)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(epoch, loss.item())


if __name__ == "__main__":
    main()
