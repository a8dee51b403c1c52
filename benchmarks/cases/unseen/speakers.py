"""Learn voice embeddings by comparing each utterance with each speaker's average.

After https://github.com/HarryVolek/PyTorch_Speaker_Verification/pull/33.
"""

import torch
from torch import nn
from torch.nn.functional import cosine_similarity, cross_entropy

torch.manual_seed(0)
SPEAKERS, UTTERANCES = 8, 5


def similarities(voices: torch.Tensor) -> torch.Tensor:
    averages = voices.mean(1)
    scores = torch.zeros(SPEAKERS * UTTERANCES, SPEAKERS)
    for row, voice in enumerate(voices.flatten(0, 1)):
        for column, average in enumerate(averages):
            scores[row, column] = cosine_similarity(voice, average, dim=0)
    return scores


encoder, projection = nn.LSTM(40, 128, batch_first=True), nn.Linear(128, 64)
optimizer = torch.optim.SGD([*encoder.parameters(), *projection.parameters()], lr=0.01)
timbres = torch.randn(200, 1, 1, 40)
speakers = torch.arange(SPEAKERS).repeat_interleave(UTTERANCES)
for step in range(5000):
    frames = timbres[torch.randperm(200)[:SPEAKERS]] + torch.randn(SPEAKERS, UTTERANCES, 40, 40)
    states, _ = encoder(frames.flatten(0, 1))
    voices = projection(states[:, -1]).view(SPEAKERS, UTTERANCES, -1)
    loss = cross_entropy(10 * similarities(voices), speakers)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(step, loss.item())
