"""Int8 layers that are given Winograd's method, in the real MNN."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mnn_torch
from mnn_torch.format import open_model
from mnn_torch.quantizing import learn_scales, report, winograd
from tests.support import oracle

from .networks import conv, distance, in_mnn, in_torch, pictures

DATA, TEST = (F.interpolate(x, size=16, mode="bilinear") for x in (pictures(32), pictures(4, seed=1)))


class Branches(nn.Module):
    """Errors in one 3x3 layer reach the output whole, and those in the other hardly do."""

    def __init__(self):
        super().__init__()
        self.stem, self.loud, self.quiet = conv(3, 64, 3), conv(64, 64, 3), conv(64, 64, 3)
        self.ballast = nn.Sequential(nn.AdaptiveAvgPool2d(1), conv(64, 6000), nn.ReLU(), conv(6000, 64))

    def forward(self, x):
        x = F.relu(self.stem(x))
        return self.loud(x) + 0.01 * self.quiet(x) + 0.01 * self.ballast(x)


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return Branches().eval()


def quantized(network, path, **options):
    model = mnn_torch.quantize(network, DATA.split(1), progress=False, **options)
    assert mnn_torch.save(model, path).size == report(model).size
    return model


def tiled(path):
    forms = {op.name: getattr(op.main, "symmetric_quan", None) for op in open_model(path).net.oplists}
    return {name for name, form in forms.items() if form and len(form.winograd_attr)}


def test_only_a_layer_that_can_bear_it_is_tiled(network, tmp_path):
    model = quantized(network, path := tmp_path / "m.mnn")
    direct = quantized(network, other := tmp_path / "direct.mnn", winograd=False)
    assert (tiled(path), tiled(other)) == ({"quiet"}, set())
    assert path.stat().st_size < 1.025 * other.stat().st_size
    actual, expected = in_mnn(path, model, TEST), in_torch(network, TEST)
    assert distance(actual, in_torch(model, TEST)) < 2e-3
    assert distance(actual, expected) < 1.1 * distance(in_mnn(other, direct, TEST), expected)
    quantized(network, path, max_size=other.stat().st_size)
    assert not tiled(path)


@pytest.mark.parametrize("unit", [2, 4])
def test_a_tiled_layer_is_within_a_step_of_mnn_and_errs_as_estimated(unit, tmp_path, monkeypatch):
    torch.manual_seed(0)
    network, found = nn.Sequential(conv(3, 128, 3), nn.ReLU(), conv(128, 128, 3)).eval(), []
    monkeypatch.setattr(winograd, "_UNITS", (unit,))
    monkeypatch.setattr(
        "mnn_torch.quantizing.quantizer.choose_methods",
        lambda *given: found.extend(winograd._methods(*given[:-1])) or found,
    )
    free = [dict.fromkeys((0, 2, 3), torch.export.Dim.AUTO)]
    mnn_torch.save(network, path := tmp_path / "m.mnn", (DATA[:2],), input_names=["x"], dynamic_shapes=free)
    source = mnn_torch.load(path, input_shapes={"x": (1, 3, 16, 16)})
    direct = quantized(source, other := tmp_path / "direct.mnn", winograd=False)
    model = quantized(source, path)
    (method,) = found
    added = distance(in_mnn(path, model, TEST), in_mnn(other, direct, TEST))
    assert 0.5 < added / method.harm**0.5 < 2
    step = model.get_submodule(method.site.name).output_grid.scale
    for x in TEST[:1], TEST[:3, :, :13, :10]:
        (y,) = oracle.run(path, {"x": x}).values()
        assert (torch.from_numpy(y) - model(x)).abs().max() < 1.01 * step


def test_it_is_pickled_trained_and_saved_as_it_is(network, tmp_path):
    model = pickle.loads(pickle.dumps(quantized(network, path := tmp_path / "m.mnn")))
    learn_scales(model)
    optimiser, before = torch.optim.Adam(model.parameters(), 1e-3), model.quiet.weight.clone()
    model(DATA[:1]).square().mean().backward()
    optimiser.step()
    assert not torch.equal(before, model.quiet.weight)
    assert mnn_torch.save(model, path).output_error == 0
    assert tiled(path) == {"quiet"}
    assert distance(in_mnn(path, model, TEST), in_torch(model, TEST)) < 2e-3
