"""Name the instrument that plays a run of notes.

After https://github.com/yoyolicoris/music-spectrogram-diffusion-pytorch/issues/35.
"""

import random

import torch
from torch import nn
from torch.utils.data import DataLoader

CONTEXT = 256


def collate(batch: list[tuple[torch.Tensor, int]]) -> tuple[torch.Tensor, torch.Tensor]:
    notes = torch.zeros(len(batch), CONTEXT, dtype=torch.long)
    for row, (tune, _) in enumerate(batch):
        notes[row, : len(tune)] = tune
    return notes, torch.tensor([instrument for _, instrument in batch])


class Listener(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.notes = nn.Embedding(129, 128, padding_idx=0)
        self.encoder = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
        self.head = nn.Linear(128, 8)

    def forward(self, notes: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.notes(notes), src_key_padding_mask=notes == 0)[:, 0])


random.seed(0)
torch.manual_seed(0)
tunes = [(torch.randint(1, 129, (random.randint(8, 40),)), i % 8) for i in range(4000)]
model = Listener()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(500):
    for notes, instruments in DataLoader(tunes, batch_size=8, shuffle=True, collate_fn=collate):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(notes), instruments).backward()
        optimizer.step()
