"""A saved file loads with the module's parameters, whatever their values."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format import open_model, read, write
from mnn_torch.format.schema import Attribute, Extra, ExtraInfo
from mnn_torch.importer.learning.marks import read_marks, with_marks
from tests.importer.learning.nets import after_a_layer, conv, noise, training
from tests.saving.steps import assert_mnn_agrees
from tests.support.subgraphs import binary

VALUES = {
    "zeros": torch.zeros_like,
    "ones": torch.ones_like,
    "halves": lambda x: torch.full_like(x, 0.5),
    "ramp": lambda x: torch.arange(x.numel()).view_as(x),
}


def network():
    """Learned constants of three ranks, two layers, a layer that is used twice, and a fixed table."""
    graph, x = after_a_layer(size=(8, 9))
    for seed, shape in enumerate([(1, 3, 1, 1), (9,), (1,)]):
        x = binary(graph, "ADD", x, graph.const(noise(*shape, seed=seed), name=f"Const{seed}"))
    for name, seed in {"a": 1, "b": 2, "c": 3, "c_1": 3}.items():
        x = conv(graph, x, noise(3, 3, 1, 1, seed=seed), name=name)
    return graph.file(conv(graph, x, np.arange(3).reshape(1, 3, 1, 1), name="bins"))


@pytest.mark.parametrize("values", VALUES)
def test_keys_training_and_sharing_survive(values, tmp_path):
    model, path = mnn_torch.load(network()), tmp_path / "m.mnn"
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(VALUES[values](weight))
    for _ in range(2):
        mnn_torch.save(model, path)
        again = mnn_torch.load(path)
        assert list(again.state_dict()) == list(model.state_dict())
        assert training(again) == training(model)
        assert len(training(again)) == 11
        assert_mnn_agrees(model := again, path)


def test_ordinary_weights_need_no_marks(tmp_path):
    mnn_torch.save(mnn_torch.load(network()).requires_grad_(False), tmp_path / "m.mnn")
    assert open_model(tmp_path / "m.mnn").net == read(network())


def test_a_bias_comes_and_goes(tmp_path):
    model, path = mnn_torch.load(network()), tmp_path / "m.mnn"
    for bias in (False, True):
        model.a = nn.Conv2d(3, 3, 1, bias=bias)
        if bias:
            nn.init.zeros_(model.a.bias)
        mnn_torch.save(model, path)
        assert_mnn_agrees(model, path)
        keys, model = model.state_dict().keys(), mnn_torch.load(path)
        assert model.state_dict().keys() == keys


def test_marks_leave_other_metadata_alone_and_ignore_what_is_damaged():
    def with_metadata(content):
        return replace(
            read(network()), extra_info=ExtraInfo(buffer=np.frombuffer(content, np.int8), version="3")
        )

    marked = with_marks(
        with_metadata(write(Extra(attr=[Attribute(key="owner", s="someone")]))), [("x", "fixed")]
    )
    assert read_marks(read(write(marked))) == {"x": {"fixed"}}
    assert b"someone" in write(marked)
    assert marked.extra_info.version == "3"
    for text in ("[", "[1]", '{"x": 1}', '{"x": [[]]}'):
        assert not read_marks(with_metadata(write(Extra(attr=[Attribute(key="mnn_torch", s=text)]))))
    assert not read_marks(with_metadata(b"\xff" * 9))
