"""A layer that the converter copied for each use is one parameter."""

import copy
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import mnn_torch
from mnn_torch import cli
from tests.importer.learning.nets import after_a_layer, conv, noise, stepped
from tests.support import oracle
from tests.support.checks import assert_matches

X, WEIGHT = torch.tensor(noise(1, 3, 5, 6)), noise(3, 3, 1, 1)


def twice(first=WEIGHT, second=None):
    graph, x = after_a_layer()
    for name, weight in zip("ab", (first, first if second is None else second), strict=True):
        x = conv(graph, x, weight, noise(3), name)
    return graph.file(x)


class Repeats(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv2d(3, 3, 3, padding=1), nn.LayerNorm(6), nn.Linear(6, 6)
        self.clones = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(2))
        self.clones[1].load_state_dict(self.clones[0].state_dict())
        nn.init.uniform_(self.norm.weight)
        nn.init.uniform_(self.norm.bias)

    def forward(self, x):
        for clone in self.clones:
            x = clone(self.linear(self.norm(self.conv(x))).tanh()).tanh()
        return x


def test_training_follows_the_source_model(tmp_path):
    network, path = Repeats(), tmp_path / "m.mnn"
    model = mnn_torch.load(oracle.convert_torch(network, {"x": X}, path))
    count = sum(x.numel() for x in network.parameters())
    summary = mnn_torch.summary(model)
    assert summary.parameters == sum(x.numel() for x in model.parameters()) == count
    assert len(summary.shared) == repr(summary).count(" shared") == 3
    assert_matches(stepped(model, X)(X), stepped(network, X)(X), 1e-4)
    mnn_torch.save(model, path)
    assert_matches(oracle.run(path, {"x": X}), network(X), 1e-4)
    for other in (mnn_torch.load(path), copy.deepcopy(model).double(), pickle.loads(pickle.dumps(model))):
        assert sum(x.numel() for x in other.parameters()) == count


def test_one_layer_that_a_list_holds_twice(tmp_path):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh())] * 3)

        def forward(self, x):
            return nn.Sequential(*self.layers)(x)

    model = mnn_torch.load(oracle.convert_torch(Stack(), {"x": X}, tmp_path / "m.mnn"))
    assert (len(model.state_dict()), len(list(model.parameters()))) == (6, 2)


def test_layers_that_start_from_zeros_stay_apart():
    model = mnn_torch.load(twice(np.zeros((3, 3, 1, 1))))
    assert model.a.weight is not model.b.weight


def test_a_checkpoint_whose_copies_differ_loads_whole():
    model, drifted = mnn_torch.load(twice()), twice(second=noise(3, 3, 1, 1, seed=5))
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert model.a.weight is model.b.weight
    with pytest.warns(UserWarning, match="'b.weight' and 0 more"):
        model.load_state_dict(mnn_torch.load(drifted).state_dict())
    assert model.a.bias is model.b.bias
    assert_matches(model(X), oracle.run(drifted, {"x": X}), 1e-5)


@pytest.mark.filterwarnings("ignore:the checkpoint's copies")
def test_pack_keeps_copies_that_differ(tmp_path):
    source, tensors, packed = (str(tmp_path / name) for name in ("a.mnn", "w.safetensors", "b.mnn"))
    (tmp_path / "a.mnn").write_bytes(twice())
    assert cli.main(["weights", source, tensors]) == 0
    save_file(load_file(tensors) | {"b.weight": torch.tensor(other := noise(3, 3, 1, 1, seed=5))}, tensors)
    assert cli.main(["pack", source, tensors, packed]) == 0
    assert_matches(oracle.run(packed, {"x": X}), oracle.run(twice(second=other), {"x": X}), 0)
