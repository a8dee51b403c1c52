"""Score the tone of product reviews with a trained network.

After https://github.com/huggingface/transformers/issues/34692.
"""

from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

CONFIG: dict[str, Any] = {"words": 2000, "width": 256, "layers": 2, "dtype": "float16"}


class Scorer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = CONFIG["width"]
        self.words = nn.Embedding(CONFIG["words"], width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, CONFIG["layers"])
        self.head = nn.Linear(width, 2)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.words(tokens)).mean(1))


model = Scorer().to(getattr(torch, CONFIG["dtype"])).eval()
reviews = torch.randint(CONFIG["words"], (200_000, 48), dtype=torch.int32)
pleased = 0
with torch.inference_mode():
    for tokens in DataLoader(reviews, batch_size=4):
        pleased += int(model(tokens).argmax(1).sum())
print(f"{pleased} of {len(reviews)} are pleased")
