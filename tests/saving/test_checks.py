"""What a save checks before it replaces anything, and on which inputs."""

import math

import numpy as np
import pytest
import torch

import mnn_torch
from mnn_torch.format import write
from mnn_torch.format.schema import CastParam, DataType, OpType
from mnn_torch.saving import packing
from tests.importer.learning.nets import after_a_layer, conv, noise
from tests.saving.steps import X, assert_mnn_agrees, layer_named, tune
from tests.saving.test_save import conv_storages
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import binary


def speech(speeds):
    """A speed of 1 gives one frame, and a random one millions."""
    graph = Graph()
    slowness = binary(graph, "SUB", graph.const(1.0), graph.input("speed", (speeds,)))
    length = binary(graph, "POW", graph.const(1e9), binary(graph, "MUL", slowness, graph.const(1.5)))
    length = graph.op(OpType.Cast, CastParam(dst_t=DataType.DT_INT32), length)
    shape = binary(graph, "MUL", length, graph.const([1, 1]))
    frames = graph.op(OpType.Fill, None, shape, graph.const(1.0))
    return graph.file(binary(graph, "MUL", frames, graph.const(noise(3, 1, 1), name="voice")))


def test_a_lone_setting_is_tried_as_one(tmp_path):
    report = mnn_torch.save(mnn_torch.load(speech(1)), tmp_path / "m.mnn", weights="fp16")
    assert report.output_error == pytest.approx(report.rounded[0].error)


def test_random_inputs_that_do_not_suit_leave_the_error_unmeasured(tmp_path):
    model, path = mnn_torch.load(speech(2)), tmp_path / "m.mnn"
    report = mnn_torch.save(model, path, weights="fp16")
    assert math.isnan(report.output_error)
    assert "pass inputs=" in repr(report)
    speed = torch.full((2,), 0.95)
    assert 0 < mnn_torch.save(model, path, {"speed": speed}, weights="fp16").output_error < 1e-3
    assert_matches(oracle.run(path, {"speed": speed}), model(speed), 1e-3)
    with pytest.raises(mnn_torch.MNNError, match="does not run on these inputs"):
        mnn_torch.save(model, path, (X,))


def test_the_bytes_themselves_are_checked(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "write_view", lambda net: write(net)[:-40])
    with pytest.raises(mnn_torch.MNNError, match=r"not saved.*(truncated|corrupt)"):
        mnn_torch.save(mnn_torch.load(classifier()), tmp_path / "m.mnn")
    assert not list(tmp_path.iterdir())


def test_a_mask_keeps_its_infinities_but_gets_no_more(tmp_path):
    graph, x = after_a_layer(size=(8, 9))
    mask = graph.const(np.where(np.arange(9) < 2, -np.inf, noise(9)), name="mask")
    graph.ops[-1].type = OpType.TrainableParam
    model = mnn_torch.load(graph.file(binary(graph, "MAXIMUM", x, mask)))
    mnn_torch.save(tune(model), tmp_path / "m.mnn")
    assert_mnn_agrees(model, tmp_path / "m.mnn")
    model.mask.data[5] = torch.inf
    with pytest.raises(mnn_torch.MNNError, match=r"'mask'.*infinity"):
        mnn_torch.save(model, tmp_path / "m.mnn")


def test_a_storage_for_each_layer(classifier, tmp_path):
    model = mnn_torch.load(classifier())
    mnn_torch.save(model, tmp_path / "m.mnn", weights={"": 4, layer_named(model, "stem")[0]: "fp16"})
    assert conv_storages(tmp_path / "m.mnn") == ["fp16", "int4", "int4", "int4"]
    with pytest.raises(ValueError, match="no such layer"):
        mnn_torch.save(model, tmp_path / "m.mnn", weights={"steam": 4})


def test_other_names_for_inputs_and_outputs(classifier, tmp_path):
    model, path = mnn_torch.load(classifier(), input_shapes={"x": X.shape}), tmp_path / "m.mnn"
    mnn_torch.save(model, path, input_names=["image"], output_names=["scores"])
    assert_matches(oracle.run(path, {"image": X})["scores"], model(X), 1e-5)
    assert mnn_torch.load(path).state_dict().keys() == model.state_dict().keys()
    for names, message in [(["a", "b"], "must be 1 names"), (["x"], "taken by another tensor")]:
        with pytest.raises(ValueError, match=message):
            mnn_torch.save(model, path, output_names=names)


def test_large_layers_are_checked_one_at_a_time(tmp_path):
    graph, x = after_a_layer(256, (8, 9))
    model = mnn_torch.load(graph.file(conv(graph, x, noise(256, 256, 1, 1), name="wide")))
    report = mnn_torch.save(model, path := tmp_path / "m.mnn", X, weights=4)
    (found,), expected = oracle.run(path, {"x": X}).values(), model(X).detach().numpy()
    assert report.output_error == pytest.approx(np.abs(found - expected).max() / np.abs(expected).max(), 1e-3)
    assert [weight.name for weight in report.rounded] == ["stem.weight", "wide.weight"]
