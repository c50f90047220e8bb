"""A converted network has the gradients of the torch model that it came from."""

import pytest
import torch
from torch import nn

import mnn_torch
from tests.support import oracle
from tests.support.checks import assert_matches


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(12), nn.MultiheadAttention(12, 3, batch_first=True)

    def forward(self, x):
        y = self.norm(x)
        return x + self.mix(y, y, y, need_weights=False)[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def cnn():
    layers = nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 6, 3, groups=6)
    return nn.Sequential(*layers, nn.PReLU(6), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5))


def deconvolution():
    layers = nn.ConvTranspose2d(3, 5, 4, 2, 1), nn.Tanh(), nn.ConvTranspose2d(5, 5, 3, 2, groups=5)
    return nn.Sequential(*layers)


def layer_norm():
    return nn.Sequential(nn.Linear(7, 9), nn.LayerNorm(9), nn.Tanh(), nn.Linear(9, 4))


NETWORKS = {
    "cnn": (cnn, (2, 3, 10, 12)),
    "deconvolution": (deconvolution, (2, 3, 4, 5)),
    "layer-norm": (layer_norm, (2, 3, 7)),
    "attention": (Attention, (2, 5, 12)),
    "lstm": (Recurrent, (2, 4, 5)),
}


def backward(module, x):
    """The input's gradient. Those of the parameters are left on them."""
    y = module(x := x.clone().requires_grad_())
    y.backward(torch.linspace(-1, 2, y.numel()).view_as(y))
    return x.grad


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


@pytest.mark.slow
@pytest.mark.parametrize("kind", NETWORKS)
def test_gradients_are_the_sources(kind, tmp_path):
    build, shape = NETWORKS[kind]
    source, x = build().eval(), torch.randn(shape)
    # The converter transposes, splits and reorders weights, so each is given a value to be known by.
    values = torch.linspace(-0.5, 0.6, len(flat(source.parameters())))
    nn.utils.vector_to_parameters(values[torch.randperm(len(values))], source.parameters())
    if kind == "lstm":  # The file holds the sum of the two biases.
        source.lstm.bias_hh_l0.requires_grad_(False).zero_()
    model = mnn_torch.load(oracle.convert_torch(source, {"x": x}, tmp_path / "m.mnn"))

    assert_matches(backward(model, x), backward(source, x), 1e-4)
    weights, gradients = flat(model.parameters()), flat(weight.grad for weight in model.parameters())
    for name, weight in source.named_parameters():
        if weight.requires_grad:
            same = (weight.flatten()[:, None] - weights).abs() < 1e-6
            assert same.sum(1).eq(1).all(), name
            assert_matches(gradients[same.int().argmax(1)], weight.grad.flatten(), 1e-4)
