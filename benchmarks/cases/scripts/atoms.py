"""Compute a descriptor for every atom in a library of structures.

After https://github.com/ulissigroup/amptorch/issues/12.
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Structures(Dataset):
    def __len__(self) -> int:
        return 48_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.rand(96, 3) * 10


def describe(network: nn.Module, loader: DataLoader) -> torch.Tensor:
    library = torch.empty(0, 96, 64)
    for positions in loader:
        closeness = (-torch.cdist(positions, positions)).exp()
        descriptors = network(closeness)
        library = torch.cat([library, descriptors])
    return library


if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(96, 768), nn.Softplus(), nn.Linear(768, 64)).eval()
    with torch.no_grad():
        print(describe(model, DataLoader(Structures(), batch_size=8)).mean())
