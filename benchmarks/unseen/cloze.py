"""Train a masked language model.

After https://github.com/facebookresearch/pytext/issues/957.
"""

import torch
from torch import nn

torch.manual_seed(0)
WORDS = 16_000
embedding = nn.Embedding(WORDS, 96)
encoder = nn.TransformerEncoderLayer(96, 4, 384, batch_first=True)
decoder = nn.Linear(96, WORDS)
optimizer = torch.optim.SGD(nn.ModuleList([embedding, encoder, decoder]).parameters(), lr=0.1)
for _ in range(5000):
    tokens = torch.randint(1, WORDS, (8, 96))
    hidden = torch.rand(tokens.shape) < 0.15
    states = encoder(embedding(tokens.masked_fill(hidden, 0)))
    logits = decoder(states).flatten(0, 1)
    loss = nn.functional.cross_entropy(logits, tokens.masked_fill(~hidden, -100).flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
