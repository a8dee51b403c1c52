"""Embed queries and find the nearest document for each.

After https://github.com/vllm-project/vllm/pull/45124.
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@torch.no_grad()
def answer(encoder: nn.Module, documents: torch.Tensor, queries: DataLoader) -> int:
    hits = 0
    for (patches,) in queries:
        vectors = encoder(patches).mean(1)
        hits += int(((vectors @ documents.T).argmax(1) == 0).sum())
    return hits


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=1000)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2).eval()
    documents = torch.randn(2000, 128)
    queries = DataLoader(TensorDataset(torch.randn(2048, 32, 128)), batch_size=16)
    for _ in range(args.rounds):
        print(answer(encoder, documents, queries))


if __name__ == "__main__":
    main()
