"""Guess the topic of a post from its words.

After https://github.com/apache/mxnet/issues/1237.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = 400_000
TOPICS = 40


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(WORDS, 50)
        self.head = nn.Sequential(nn.Linear(50, 256), nn.ReLU(), nn.Linear(256, TOPICS))

    def forward(self, posts: torch.Tensor) -> torch.Tensor:
        return self.head(self.words(posts).mean(1))


def train(model: nn.Module, loader: DataLoader, epochs: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(epochs):
        for posts, topics in loader:
            loss = nn.functional.cross_entropy(model(posts), topics)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(epoch, loss.item())


if __name__ == "__main__":
    corpus = TensorDataset(torch.randint(WORDS, (50_000, 12)), torch.randint(TOPICS, (50_000,)))
    train(Tagger(), DataLoader(corpus, batch_size=64, shuffle=True), epochs=200)
