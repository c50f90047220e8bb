"""A model on a second device as any module is there: trained, replicated, and given the wrong input."""

import copy
import io
import sys

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.checking.metrics import relative_error
from mnn_torch.data import UPSCALER
from tests.support.checks import assert_matches

from .models import classifier, images


def train(model, x, steps=3, dtype=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    labels, losses = torch.arange(len(x), device=x.device), []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(x.device.type, dtype or torch.bfloat16, enabled=dtype is not None):
            losses.append(nn.functional.cross_entropy(model(x).flatten(1), labels))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach().cpu()


def test_training_follows_the_cpu(device, exact):
    on_cpu, model = classifier(), classifier(device)
    expected = train(on_cpu, images(4))
    assert expected[-1] < expected[0]
    assert_matches(train(model, images(4).to(device)), expected, 1e-4)
    assert_matches(list(model.parameters()), list(on_cpu.parameters()), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_training_under_autocast(device, dtype):
    losses = train(classifier(device), images(4).to(device), dtype=dtype)
    assert_matches(losses, train(classifier(), images(4)), 8 * torch.finfo(dtype).eps)


def test_half_precision_copies_and_pickles(device, exact):
    model, x = mnn_torch.load(UPSCALER, device=device), torch.rand(2, 3, 9, 11)
    expected = mnn_torch.load(UPSCALER)(x)
    assert all(example.device == device for example in model.example_inputs())
    assert relative_error(copy.deepcopy(model).half()(x.to(device).half()), expected) < 1e-2
    torch.save(model, stored := io.BytesIO())
    restored = torch.load(io.BytesIO(stored.getvalue()), "cpu", weights_only=False)
    assert_matches(restored(x), expected, 0)


@pytest.mark.parametrize("batch", [1, 3])
def test_an_input_on_another_device_is_named_as_that(device, batch):
    with pytest.raises(mnn_torch.MNNError, match=f"input 'x' .* is on cpu, but the model is on {device}"):
        classifier(device)(images(batch))
    with pytest.raises(mnn_torch.MNNError, match=f"is on {device}, but the model is on cpu"):
        classifier()(images(batch).to(device))


@pytest.mark.parametrize("on_cpu", [False, True])
def test_replicas_are_independent_and_leave_the_model_whole(device, exact, monkeypatch, on_cpu):
    """Torch copies weights between GPUs with a kernel of CUDA's. Here each replica gets plain copies."""
    device = torch.device("cpu") if on_cpu else device
    monkeypatch.setattr(
        sys.modules["torch.nn.parallel.replicate"],
        "_broadcast_coalesced_reshape",
        lambda tensors, devices, detach=False: [[x.clone() for x in tensors] for _ in devices],
    )
    model, x = classifier(device), images(4).to(device)
    layers, weights, expected = list(model.modules()), dict(model.named_parameters()), model(x)
    gradients = torch.autograd.grad(expected.square().sum(), list(weights.values()))

    first, second = nn.parallel.replicate(model, [0, 1])
    assert list(model.modules()) == layers
    assert list(model.state_dict()) == list(weights)
    assert all(weight is weights[name] for name, weight in model.named_parameters())
    assert len({id(layer) for side in (model, first, second) for layer in side.modules()}) == 3 * len(layers)

    results = torch.cat([first(x[:2]), second(x[2:])])
    assert_matches(results, expected, 1e-5)
    assert_matches(torch.autograd.grad(results.square().sum(), list(weights.values())), gradients, 1e-4)
    with torch.no_grad():
        first.head.weight.zero_()
        assert relative_error(first(x), expected) > 1e-2
        assert_matches([second(x), model(x)], [expected] * 2, 1e-5)
