import pytest
import torch
from torch import nn

from tests import oracle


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


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """A function from the converter's flags to a small classifier's path."""
    paths = {}

    def convert(*flags):
        if flags not in paths:
            torch.manual_seed(0)
            target = tmp_path_factory.mktemp("classifier") / "model.mnn"
            paths[flags] = oracle.convert_torch(Classifier(), {"x": torch.rand(1, 3, 8, 9)}, target, *flags)
        return paths[flags]

    return convert
