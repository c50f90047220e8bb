"""Small torch networks that several tests convert."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, groups=8)
        self.up, self.act = nn.ConvTranspose2d(8, 6, 2, 2), nn.PReLU(6)
        self.shift, self.norm, self.head = nn.Parameter(torch.randn(6)), nn.LayerNorm(6), nn.Linear(6, 5)
        for weight in (self.act.weight, *self.norm.parameters()):
            nn.init.uniform_(weight)

    def forward(self, x):
        x = self.act(self.up(self.depthwise(self.stem(x).relu())))
        return self.head(self.norm(x.amax((2, 3)) + self.shift))
