"""Recognise two spoken commands from a few dozen recordings.

After https://github.com/k2-fsa/icefall/pull/1215.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=20_000)
    parser.add_argument("--batch", type=int, default=16)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    recordings = TensorDataset(torch.randn(64, 23, 160), torch.randint(2, (64,)))
    loader = DataLoader(recordings, batch_size=args.batch, shuffle=True, num_workers=2)
    model = nn.Sequential(
        nn.Conv1d(23, 64, 5),
        nn.ReLU(),
        nn.Conv1d(64, 64, 5, dilation=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, 2),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(args.epochs):
        for features, words in loader:
            loss = nn.functional.cross_entropy(model(features), words)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % 100 == 0:
            print(epoch, loss.item())


if __name__ == "__main__":
    main()
