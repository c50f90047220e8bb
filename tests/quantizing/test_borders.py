"""Scale ops between int8 layers and float tensors whose channels differ widely in size."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format import open_model, write
from mnn_torch.format.schema import OpType
from mnn_torch.quantizing import borders, learn_scales

from .networks import distance, in_mnn, in_torch

WIDTH = 1024


class Block(nn.Module):
    """As in BERT, one channel of the residual stream is huge, and the norm's gain all but removes it."""

    def __init__(self, outlier):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(32, WIDTH), nn.Linear(WIDTH, 32), nn.LayerNorm(32)
        self.down.bias.data[5] += outlier
        self.norm.weight.data[5] /= 1 + 100 * outlier

    def forward(self, x):
        return self.norm(x + self.down(self.up(x).relu()))


def quantized(network, data, path):
    model = mnn_torch.quantize(network.eval(), data.split(1), progress=False)
    assert not mnn_torch.save(model, path).rounded
    return model, [op.name for op in open_model(path).net.oplists if op.type == OpType.Scale]


def test_an_outlier_in_a_residual_stream_no_longer_drowns_the_rest(tmp_path, monkeypatch):
    torch.manual_seed(0)
    network, (data, test) = Block(50), torch.randn(68, 16, 32).split(64)
    model, scales = quantized(network, data, path := tmp_path / "m.mnn")
    assert len(scales) == 1
    assert distance(actual := in_mnn(path, model, test), in_torch(model, test)) < 2e-3
    monkeypatch.setattr(borders, "_WORTH", float("inf"))
    plain, scales = quantized(network, data, path)
    assert not scales
    expected = in_torch(network, test)
    assert distance(actual, expected) < distance(in_mnn(path, plain, test), expected) / 3


def test_even_channels_get_no_extra_op(tmp_path):
    torch.manual_seed(0)
    assert not quantized(Block(0), torch.randn(64, 16, 32), tmp_path / "m.mnn")[1]


@pytest.mark.parametrize("trained", [False, True])
def test_inputs_in_unlike_units(trained, tmp_path):
    torch.manual_seed(0)
    network, units = (
        nn.Sequential(nn.Linear(8, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 4)),
        torch.logspace(-2, 2, 8),
    )
    network[0].weight.data /= units
    data, test = (torch.randn(520, 8) * units).split(512)
    model, _ = quantized(network, data, path := tmp_path / "m.mnn")
    if trained:
        learn_scales(model)
        optimiser = torch.optim.SGD(model.parameters(), 1e-6)
        model(data[:1]).square().sum().backward()
        optimiser.step()
        assert mnn_torch.save(model, path).output_error == 0
    assert distance(actual := in_mnn(path, model, test), in_torch(model, test)) < 2e-3
    assert distance(actual, in_torch(network, test)) < 0.06


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, WIDTH, 1), nn.ReLU(), nn.Conv2d(WIDTH, 64, 1))
        self.layers[2].bias.data[0] = 100

    def forward(self, x):
        y = self.layers(x)
        return y, y[:, 1:].tanh()


def test_an_output_keeps_its_name_and_its_numbers(tmp_path):
    torch.manual_seed(0)
    network, (data, test) = Head().eval(), torch.randn(36, 3, 4, 4).split(32)
    mnn_torch.save(network, path := tmp_path / "float.mnn", (data[:1],), output_names=["raw", "scores"])
    net = open_model(path).net
    path.write_bytes(write(replace(net, oplists=[replace(op, name="") for op in net.oplists])))
    model, scales = quantized(source := mnn_torch.load(path), data, path := tmp_path / "m.mnn")
    assert (
        source.state_dict().keys() < model.state_dict().keys()
    )  # Layers are then named after their results.
    assert len(scales) == 1 and [spec.name for spec in model.output_specs] == ["raw", "scores"]
    assert distance(in_mnn(path, model, test), in_torch(network, test)) < 0.06
