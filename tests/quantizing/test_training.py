"""Training a quantised model in an ordinary loop, measured in MNN."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch import MNNError, quantize
from mnn_torch.format import open_model
from mnn_torch.importer.quantized.plan import annotations
from mnn_torch.quantizing import keep_rounded, learn_scales
from tests.model.training.test_digits import digits, fit  # noqa: F401
from tests.support import oracle

from .networks import Mobile, Shuffled, Traps, distance, in_mnn, in_torch, pictures

DATA, TEST = pictures(16), pictures(4, seed=1)


def train(model, parameters, wanted, steps, rate):
    optimiser = torch.optim.Adam(parameters, rate)
    for _ in range(steps):
        optimiser.zero_grad()
        F.mse_loss(model(DATA), wanted).backward()
        optimiser.step()


def storages(path):
    return {layer.storage for layer in mnn_torch.load(path).layers if "onvolution" in layer.type}


@pytest.mark.parametrize("reloaded", [False, True], ids=["as returned", "from its file"])
def test_trained_weights_keep_their_bits(reloaded, converted, tmp_path):
    model = quantize(
        mnn_torch.load(converted(Shuffled)[1]), DATA, weights=3, activations=None, progress=False
    )
    size = mnn_torch.save(model, path := tmp_path / "model.mnn").size
    if reloaded:
        keep_rounded(model := mnn_torch.load(path))
    before = copy.deepcopy(mnn_torch.load(path).state_dict())
    train(model, model.parameters(), torch.zeros_like(model(DATA)), 8, 0.02)
    outcome = mnn_torch.save(model, path)
    assert (outcome.rounded, outcome.size, storages(path)) == ((), size, {"int3"})
    assert distance(in_mnn(path, model, TEST), in_torch(model, TEST)) < 1e-5
    after = mnn_torch.load(path).state_dict()
    assert not any(torch.equal(before[key], after[key]) for key in before if key.endswith("_Conv.bias"))
    assert sum(not torch.equal(before[key], after[key]) for key in before if key.endswith("weight")) > 5


@pytest.mark.parametrize("kind", [Shuffled, Traps])
def test_learned_scales_are_saved(kind, converted, tmp_path):
    model = quantize(mnn_torch.load(converted(kind)[1]), DATA, progress=False)
    mnn_torch.save(model, path := tmp_path / "model.mnn")
    before, start = annotations(open_model(path).net.extra_tensor_describe), model(DATA).detach()
    assert learn_scales(model) is learn_scales(model)
    assert torch.equal(model(DATA), start)
    train(model, model.parameters(), start * 1.5, 4, 0.01)
    model = pickle.loads(pickle.dumps(model))
    assert mnn_torch.save(model, path).output_error == 0
    after = annotations(open_model(path).net.extra_tensor_describe)
    assert sum(after[tensor].scale != grid.scale for tensor, grid in before.items()) > 0.8 * len(before)
    assert torch.equal(mnn_torch.load(path)(TEST), model(TEST))
    assert distance(in_mnn(path, model, TEST), in_torch(model, TEST)) < 2e-3


def test_scales_alone_learn_ranges_that_calibration_missed(converted, tmp_path):
    network, source = converted(Mobile)
    model = quantize(mnn_torch.load(source), DATA / 4, progress=False)

    def error():
        mnn_torch.save(model, path := tmp_path / "model.mnn")
        return distance(in_mnn(path, model, TEST), in_torch(network, TEST))

    before = error()
    train(model, [learn_scales(model)], network(DATA).detach(), 40, 0.05)
    assert error() < before / 3


def test_a_float_model_has_no_scales_to_learn(converted):
    with pytest.raises(MNNError, match="no int8 activations"):
        learn_scales(mnn_torch.load(converted(Mobile)[1]))


def scattered(images, labels, copies):
    """Each digit several times, somewhere on a larger and noisy page. Clean ones survive even 3 bits."""
    pages = F.pad(images[:, :1], (0, 4, 0, 4), value=-1)
    pages = torch.cat([pages.roll(torch.randint(5, (2,)).tolist(), (2, 3)) for _ in range(copies)])
    return pages + 0.3 * torch.randn_like(pages), labels.repeat(copies)


def accuracies(digits, path):  # noqa: F811
    """In MNN, of a new network in each form: before a training run, and after it."""
    (images, labels), (held, answers) = scattered(*digits[0], 40), scattered(*digits[1], 20)
    stages = [nn.Conv2d(1, 12, 4, 2, 1), nn.Conv2d(12, 16, 3), nn.Conv2d(16, 16, 3), nn.Conv2d(16, 16, 1)]
    layers = [part for x in stages for part in (x, nn.BatchNorm2d(x.out_channels), nn.ReLU())]
    network = nn.Sequential(*layers, nn.Conv2d(16, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    fit(network, images, labels, 1200, 1e-2)

    def accuracy(model, **options):
        mnn_torch.save(model, path, **options)
        (scores,) = oracle.run(path, {"x": held}).values()
        return 100 * (scores.argmax(1) == answers.numpy()).mean()

    free = [{0: torch.export.Dim.AUTO}]
    full = accuracy(network.eval(), inputs=(images[:2],), input_names=["x"], dynamic_shapes=free)
    mnn_torch.save(imported := mnn_torch.load(path), path, weights=3)
    keep_rounded(loaded := mnn_torch.load(path))
    options = {"activations": None, "progress": False}
    three, two = (quantize(imported, images[::200], weights=bits, **options) for bits in (3, 2))

    def before_and_after(start, storage, steps):
        before = accuracy(start)
        fit(start.train(), images, labels, steps, 5e-3)
        trained = accuracy(start)
        assert storages(path) == {storage}
        return before, trained

    runs = (loaded, "int3", 600), (three, "int3", 2000), (two, "int2", 2000)
    found = [before_and_after(*run) for run in runs]
    return [(full, before_and_after(imported, "float32", 2000)[1]), *found]


@pytest.mark.slow
def test_training_wins_back_what_three_bits_lost(digits, tmp_path):  # noqa: F811
    """The figures are means of three networks, since one network's swing by half a point."""
    means = np.mean([accuracies(digits, tmp_path / "digits.mnn") for _ in range(3)], 0)
    for name, (before, after) in zip(("float", "save, 3", "quantize, 3", "quantize, 2"), means, strict=True):
        print(f"{name}: {before:.1f}%, trained {after:.1f}%")
    (full, _), (plain, trained), (fitted, refined), (coarse, recovered) = means
    assert min(fitted, refined, trained) - plain > (full - plain) / 2 > 0.5
    assert refined - fitted > max(full - fitted, 0) / 2
    assert recovered > coarse + 0.5
