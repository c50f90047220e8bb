"""Quantising and training on a second device."""

import pytest
import torch

import mnn_torch
from mnn_torch.checking.metrics import relative_error
from mnn_torch.quantizing import learn_scales

from .models import classifier, images


@pytest.mark.parametrize("options", [{}, {"weights": 6, "activations": None}], ids=["int8", "6-bit"])
def test_quantize_train_and_save(device, exact, options, tmp_path):
    x = images(16)
    model = mnn_torch.quantize(classifier(device), x.split(4), progress=False, **options)
    assert {parameter.device for parameter in model.parameters()} == {device}
    assert relative_error(model(x.to(device)), classifier()(x)) < 0.05
    if not options:
        assert learn_scales(model).device == device
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)
    model(x.to(device)).square().mean().backward()
    optimiser.step()
    mnn_torch.save(model, tmp_path / "small.mnn")
    assert relative_error(model(x.to(device)), mnn_torch.load(tmp_path / "small.mnn")(x)) < 0.02
