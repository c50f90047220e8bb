"""The whole loop on a real task: a quantised classifier of five digits learns all ten."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import mnn_torch
from mnn_torch.format import open_model
from mnn_torch.format.weights import storage
from tests.importer.quantized import networks
from tests.support import oracle

pytestmark = pytest.mark.slow


def fit(model, images, labels, steps, rate):
    optimiser = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for picks in torch.randint(len(images), (steps, 64)):
        optimiser.zero_grad()
        F.cross_entropy(model(images[picks]), labels[picks]).backward()
        optimiser.step()
        schedule.step()


@pytest.fixture(scope="module")
def digits():
    """Images from -1 to 1 with their labels: those to train on, and every fourth held out."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = (pixels.float().view(-1, 1, 8, 8) / 8 - 1).repeat(1, 3, 1, 1)
    held = torch.arange(len(labels)) % 4 == 0
    return (images[~held], labels[~held]), (images[held], labels[held])


def five_digit_classifier(images, labels, kind, folder):
    features = nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    source = nn.Sequential(*features, nn.Flatten(), nn.Linear(512, 5))
    fit(source, images[labels < 5], labels[labels < 5], 100, 3e-3)
    if kind == "int8":
        return networks.quantize(source.eval(), folder, 8, "EMA", samples=images[:32].numpy())
    return oracle.convert_torch(source, {"x": images[:1]}, folder / "m.mnn", "--weightQuantBits", "4")


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_a_new_head_scores_in_mnn_as_in_torch(kind, digits, tmp_path):
    train, (images, labels) = digits
    model = mnn_torch.load(five_digit_classifier(*train, kind, tmp_path))
    assert {layer.storage for layer in model.layers if layer.type == "Convolution"} == {kind}
    mnn_torch.replace_head(model, 10)
    fit(model.train(), *train, 200, 3e-3)
    mnn_torch.save(model, path := tmp_path / "tuned.mnn")

    ours = model(images).argmax(1)
    theirs = torch.tensor([next(iter(oracle.run(path, {"x": x[None]}).values())).argmax() for x in images])
    print(f"{kind}: torch {(ours == labels).sum()}, MNN {(theirs == labels).sum()} of {len(labels)}")
    assert torch.equal(ours, theirs)
    assert (theirs == labels).float().mean() > 0.95
    stored = {storage(op) for op in open_model(path).net.oplists if op.type.name == "Convolution"}
    assert stored == {"int8" if kind == "int8" else "float32"}
