"""What the tests of saving do to a model."""

import torch
from torch import nn

from tests.support import oracle
from tests.support.checks import as_tuple, assert_matches

X = torch.rand(1, 3, 8, 9, generator=torch.Generator().manual_seed(0))


def tune(model, inputs=(X,), steps=3, rate=1e-3):
    optimiser = torch.optim.Adam(model.parameters(), rate)
    for _ in range(steps):
        optimiser.zero_grad()
        sum(y.square().mean() for y in as_tuple(model(*inputs)) if y.requires_grad).backward()
        optimiser.step()
    return model


def assert_mnn_agrees(model, path, tolerance=1e-5):
    assert_matches(model(X), oracle.run(path, {"x": X}), tolerance)


def layer_named(model, start):
    """The name and the module of the layer whose name begins so."""
    return next((name, module) for name, module in model.named_children() if name.startswith(start))


def head_of(model):
    return [name for name, module in model.named_children() if isinstance(module, nn.Linear | nn.Conv2d)][-1]
