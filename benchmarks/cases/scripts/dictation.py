"""Train a network to label each frame of speech with a letter.

After https://github.com/mozilla/DeepSpeech/issues/187.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def distance(heard: list[int], said: list[int]) -> int:
    above = list(range(len(said) + 1))
    for i, a in enumerate(heard, 1):
        row = [i]
        for j, b in enumerate(said):
            row.append(min(above[j] + (a != b), above[j + 1] + 1, row[j] + 1))
        above = row
    return above[-1]


def train_epoch(model: nn.Module, loader: DataLoader, optimizer: torch.optim.Optimizer) -> float:
    rate = 1.0
    for sound, letters in loader:
        scores = model(sound)
        optimizer.zero_grad()
        nn.functional.cross_entropy(scores, letters).backward()
        optimizer.step()
        errors = sum(map(distance, scores.argmax(1).tolist(), letters.tolist()))
        rate = 0.9 * rate + 0.1 * errors / letters.numel()
    return rate


if __name__ == "__main__":
    corpus = TensorDataset(torch.randn(2000, 26, 100), torch.randint(29, (2000, 100)))
    network = nn.Sequential(
        nn.Conv1d(26, 256, 9, padding=4), nn.ReLU(), nn.Conv1d(256, 29, 9, padding=4)
    )
    sgd = torch.optim.SGD(network.parameters(), lr=0.05)
    for epoch in range(1000):
        print(epoch, train_epoch(network, DataLoader(corpus, batch_size=16, shuffle=True), sgd))
