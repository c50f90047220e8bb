"""Errors that a layer can make up for, although they are not those of its own inputs."""

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch import quantizing
from mnn_torch.saving import solver

from .networks import conv, distance, in_mnn, in_torch, pictures

DATA, TEST = pictures(32), pictures(8, seed=1)


def error(network, folder, data=DATA, test=TEST, **options):
    model = mnn_torch.quantize(network.eval(), data.split(1), activations=None, progress=False, **options)
    mnn_torch.save(model, path := folder / "m.mnn")
    return distance(in_mnn(path, model, test), in_torch(network, test))


class Branches(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.second = layer(), layer()

    def forward(self, x):
        x = x.flatten(1, 2) if isinstance(self.first, nn.Linear) else x
        return self.first(x) + self.second(x)


@pytest.mark.parametrize("layer", [lambda: conv(3, 8, 3), lambda: nn.Linear(12, 8)], ids=["conv", "linear"])
def test_a_layer_makes_up_for_what_is_added_to_it(layer, tmp_path):
    torch.manual_seed(0)
    network = Branches(layer)
    mended, alone = (error(network, tmp_path, layers={"first": 2, "second": bits}) for bits in (8, None))
    assert mended < alone / 2


def test_filters_make_up_for_each_other(tmp_path, monkeypatch):
    torch.manual_seed(0)
    network = nn.Sequential(conv(3, 32, 3), nn.Softsign(), conv(32, 2))
    together = error(network, tmp_path, weights=3, layers={"2": None})
    monkeypatch.setattr(solver, "_TURNS", 1)
    assert together < 0.7 * error(network, tmp_path, weights=3, layers={"2": None})


class ChannelsFirst(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2)


@pytest.mark.parametrize("channels_last", [False, True])
def test_pictures_of_one_colour_prepare_for_others(channels_last, tmp_path, monkeypatch):
    torch.manual_seed(0)
    network = nn.Sequential(conv(3, 16, 3), nn.ReLU(), conv(16, 16, 3), nn.ReLU(), conv(16, 8))
    red, test = DATA * torch.tensor([1.0, 0, 0]).view(3, 1, 1), TEST
    if channels_last:
        network, red, test = network.insert(0, ChannelsFirst()), red.movedim(1, 3), test.movedim(1, 3)
    varied = error(network, tmp_path, red, test, weights=3)
    monkeypatch.setattr(quantizing, "variations_of", lambda *_: [])
    assert varied < 0.8 * error(network, tmp_path, red, test, weights=3)


class Ordered(nn.Module):
    """Its first channel must not be below its last."""

    def forward(self, x):
        return (x[:, :1] - x[:, 2:]).sqrt()


def test_variations_that_the_model_cannot_take_are_left_out(tmp_path):
    torch.manual_seed(0)
    data, test = (x.sort(1, descending=True).values for x in (DATA, TEST))
    assert error(nn.Sequential(Ordered(), conv(1, 4, 3)), tmp_path, data, test) < 0.01
