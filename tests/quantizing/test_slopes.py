"""PReLU channels that are turned round, and those that cannot be."""

import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch.format import open_model
from mnn_torch.format.schema import OpType
from mnn_torch.quantizing import quantizer

from .networks import conv, distance, in_mnn, in_torch, pictures

SLOPES = torch.tensor([3, -2, 0.5, 1, 0, -0.25, 8, 1.5])


class Steep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([conv(3, 8, 3), conv(8, 8, 3, groups=8), *(conv(8, 8) for _ in range(5))])
        for name in ("plain", "added", "pooled", "left", "right", "last"):
            setattr(self, name, nn.PReLU(8))
            getattr(self, name).weight.data.copy_(SLOPES)
        self.last.weight = self.added.weight = self.pooled.weight

    def forward(self, x):
        a, b, c, d, e, f, g = self.layers
        x = self.added(b(self.plain(a(x))))
        x = F.max_pool2d(self.pooled(d(x + c(x))), 2)
        return self.last(g(self.left(e(x)) + self.right(f(x))))


def test_steep_slopes_are_turned_where_nothing_minds_the_sign(tmp_path):
    torch.manual_seed(0)
    network, samples = Steep().eval(), pictures(8, seed=1)
    floats = {f"layers.{i}": None for i in range(7)}  # So that no rounding hides a mistake.
    model = mnn_torch.quantize(network, pictures(32).split(1), layers=floats, progress=False)
    mnn_torch.save(model, path := tmp_path / "m.mnn")
    slopes = {op.name: op.main.slope for op in open_model(path).net.oplists if op.type == OpType.PReLU}
    turned = torch.where(SLOPES.abs() > 1, 1 / SLOPES, SLOPES)
    expected = dict.fromkeys(["plain", "added"], turned)
    expected |= dict.fromkeys(["pooled", "left", "right", "last"], SLOPES)
    torch.testing.assert_close({name: torch.tensor(x) for name, x in slopes.items()}, expected)
    assert distance(in_mnn(path, model, samples), in_torch(network, samples)) < 1e-5


def test_turned_slopes_lose_less(tmp_path, monkeypatch):
    torch.manual_seed(0)
    network, samples = nn.Sequential(conv(3, 8, 3), nn.PReLU(8), conv(8, 8)).eval(), pictures(8, seed=1)
    network[1].weight.data.copy_(SLOPES)

    def error():
        model = mnn_torch.quantize(network, pictures(32).split(1), progress=False)
        mnn_torch.save(model, path := tmp_path / "m.mnn")
        return distance(in_mnn(path, model, samples), in_torch(network, samples))

    turned = error()
    monkeypatch.setattr(quantizer, "turn_steep_slopes", lambda *_: None)
    assert turned < error()
