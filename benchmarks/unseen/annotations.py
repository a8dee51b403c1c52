"""Fine-tune a regressor of boxes, from annotations in XML.

After https://github.com/facebookresearch/detectron2/issues/1626.
"""

from xml.etree import ElementTree

import torch
from torch import nn

torch.manual_seed(0)
BOX = "<object><name>a</name><x>{}</x><y>7</y><w>20</w><h>30</h></object>"


def boxes_of(image: int) -> list[list[float]]:
    tree = ElementTree.fromstring(f"<annotation>{BOX.format(image % 50) * 24}</annotation>")
    return [[float(box.findtext(side, "0")) for side in "xywh"] for box in tree.iter("object")]


targets = torch.tensor([boxes_of(image)[0] for image in range(100_000)]) / 50
model = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8192, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for batch in targets.split(64):
    loss = nn.functional.smooth_l1_loss(model(torch.rand(len(batch), 3, 64, 64)), batch)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
