"""Rounding pointwise layers with no data, to what noise shows of their inputs."""

import pytest
import torch
from torch import nn

import mnn_torch
from tests.quantizing.networks import distance, in_mnn, in_torch, pictures
from tests.support import oracle


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Its channels have unlike means, as after folding batch norms."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = nn.Sequential(
            nn.Conv2d(3, 48, 3), nn.ReLU(), nn.Conv2d(48, 48, 1), nn.ReLU(), nn.Conv2d(48, 16, 1)
        )
        for layer in network[0], network[2]:
            nn.init.normal_(layer.bias)
    path = tmp_path_factory.mktemp("moments") / "float.mnn"
    return network.eval(), oracle.convert_torch(network, {"x": pictures(1)}, path)


def test_pointwise_layers_lose_half_of_what_hqq_does(converted, tmp_path):
    (network, source), x = converted, pictures(4)
    theirs = oracle.convert(source, tmp_path / "hqq.mnn", "--weightQuantBits", "4", "--hqq", framework="MNN")
    mnn_torch.save(model := mnn_torch.load(source), ours := tmp_path / "ours.mnn", weights=4)
    errors = [distance(in_mnn(path, model, x), in_torch(network, x)) for path in (ours, theirs)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("width", [8, 1280])
def test_narrow_and_wide_layers_lose_less_than_hqq(width, tmp_path):
    torch.manual_seed(0)
    network, x = nn.Sequential(nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, 64, 1)).eval(), pictures(4)
    source = oracle.convert_torch(network, {"x": x[:1]}, tmp_path / "float.mnn")
    theirs = oracle.convert(source, tmp_path / "hqq.mnn", "--weightQuantBits", "4", "--hqq", framework="MNN")
    mnn_torch.save(model := mnn_torch.load(source), ours := tmp_path / "ours.mnn", weights=4)
    errors = [distance(in_mnn(path, model, x), in_torch(network, x)) for path in (ours, theirs)]
    assert errors[0] < 0.75 * errors[1]


def test_the_file_depends_on_the_weights_alone(converted, tmp_path):
    model = mnn_torch.load(converted[1])
    mnn_torch.save(model, tmp_path / "a.mnn", weights=4)
    state = torch.get_rng_state()
    mnn_torch.save(model.double().train(), tmp_path / "b.mnn", (pictures(1).double(),), weights=4)
    assert (tmp_path / "a.mnn").read_bytes() == (tmp_path / "b.mnn").read_bytes()
    assert torch.equal(state, torch.get_rng_state())
    assert not any(layer._forward_pre_hooks for layer in model.modules())


def test_a_weight_that_is_not_finite_is_refused(converted, tmp_path):
    model = mnn_torch.load(converted[1])
    [x for x in model.parameters() if x.ndim == 4][-1].data[0, 0] = torch.nan
    with pytest.raises(mnn_torch.MNNError, match="its weights hold NaN"):
        mnn_torch.save(model, tmp_path / "a.mnn", weights=4)
