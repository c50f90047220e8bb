"""Recurrent networks for the benchmarks, with seeded random weights."""

import torch
from torch import nn

from benchmarks.cache import convert_once


class Reader(nn.Module):
    """The end of a text recogniser: two LSTM layers, both ways, over (T, 1, 256)."""

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(256, 256, 2, bidirectional=True), nn.Linear(512, 96)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class Denoiser(nn.Module):
    """One frame (1, 1, 161) of a speech enhancer, whose two GRU layers' state goes out and comes back."""

    def __init__(self):
        super().__init__()
        self.first, self.gru, self.head = nn.Linear(161, 256), nn.GRU(256, 256, 2), nn.Linear(256, 161)

    def forward(self, x, state):
        y, state = self.gru(self.first(x).relu(), state)
        return self.head(y).sigmoid(), state


MODELS = {
    "lstm": (Reader, {"x": (80, 1, 256)}),
    "streaming-gru": (Denoiser, {"x": (1, 1, 161), "state": (2, 1, 256)}),
}


def converted(name):
    """The path of one of those as MNN's converter writes it."""
    build, shapes = MODELS[name]
    torch.manual_seed(0)
    return convert_once(name, build, {key: torch.rand(shape) for key, shape in shapes.items()})
