"""Translate sentences greedily with nn.Transformer.

After https://github.com/pytorch/pytorch/issues/49791.
"""

import torch
from torch import nn

torch.manual_seed(0)
words, output = nn.Embedding(2000, 128), nn.Linear(128, 2000)
model = nn.Transformer(128, 4, 2, 2, 512, batch_first=True).eval()


@torch.no_grad()
def translate(source: torch.Tensor) -> torch.Tensor:
    memory = model.encoder(words(source))
    said = torch.zeros(len(source), 1, dtype=torch.long)
    for _ in range(60):
        mask = model.generate_square_subsequent_mask(said.shape[1])
        states = model.decoder(words(said), memory, tgt_mask=mask)
        said = torch.cat([said, output(states[:, -1:]).argmax(-1)], 1)
    return said


for sentences in torch.randint(2000, (500, 16, 20)):
    print(translate(sentences)[0, :5].tolist())
