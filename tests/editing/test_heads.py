"""Published classifiers get a head of another width, which trains and which MNN then runs."""

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format import open_model, schema
from mnn_torch.format.schema import OpType
from mnn_torch.format.weights import storage
from tests.cases.case import floats
from tests.importer.quantized.records import common
from tests.saving.steps import X, assert_mnn_agrees, head_of, layer_named, tune
from tests.support import corpus, oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph

PLAIN = ("hyperlpr-platecls-fp16", "mnist8-fp16", "peppa-kps-wq", "zqcnn-onet-dw")
WITH_FOLLOWERS = ("mobilefacenet", "mobilenetv2-int8-quantinfo", "mobilenetv2-pruned-int8-ops")


def tuned_and_saved(name, model, path):
    """The last output in torch and in MNN."""
    inputs = corpus.inputs(name)
    (x,) = map(torch.tensor, inputs.values())
    report = mnn_torch.save(tune(model, [torch.cat([x, x / 2])], steps=1, rate=1e-5), path)
    key = model.output_specs[-1].name
    actual = model.run(dict.fromkeys(inputs, x))[key]
    assert actual.shape[1] == 7
    return report, actual, oracle.run(path, inputs)[key]


@corpus.each_model(where=lambda entry: entry["name"] in PLAIN)
def test_a_stock_layer_as_the_head(name, tmp_path):
    model = mnn_torch.load(corpus.path(name))
    old = getattr(model, head_of(model))
    new = nn.Linear(old.in_features, 7) if isinstance(old, nn.Linear) else nn.Conv2d(old.in_channels, 7, 1)
    setattr(model, head_of(model), new)
    assert_matches(*tuned_and_saved(name, model, tmp_path / "m.mnn")[1:], 3e-4)


@pytest.mark.slow
@corpus.each_model(where=lambda entry: entry["name"] in WITH_FOLLOWERS)
def test_a_head_with_numbers_for_each_class_after_it(name, tmp_path):
    model = mnn_torch.load(corpus.path(name))
    head = mnn_torch.replace_head(model, 7)
    assert model.output_specs[0].shape[1:] == (7,)
    _, actual, expected = tuned_and_saved(name, model, tmp_path / "m.mnn")
    assert head.weight.grad.any()
    assert len(actual.unique()) > 2
    assert_matches(actual, expected, 3e-4)
    if "int8" in name:
        layers = [op for op in open_model(tmp_path / "m.mnn").net.oplists if hasattr(op.main, "common")]
        assert {storage(op)[:4] for op in layers} == {"int8"}


def test_reshapes_that_name_the_width_follow_it(tmp_path):
    graph = Graph()
    table = schema.Convolution2D(common=common(3, 5, 1), weight=floats(15), bias=floats(5))
    y = graph.op(OpType.Pooling, schema.Pool(is_global=True), graph.input("x", X.shape, "NC4HW4"))
    y = graph.op(OpType.ReLU, schema.Relu(), graph.op(OpType.Convolution, table, y, name="head"))
    y = graph.op(OpType.ConvertTensor, schema.TensorConvertInfo(dest=schema.DataFormat.NHWC), y)
    y = graph.op(OpType.Squeeze, schema.SqueezeParam(squeeze_dims=(1, 2)), y)
    y = graph.op(OpType.Softmax, schema.Axis(axis=1), graph.op(OpType.Reshape, None, y, graph.const([1, 5])))
    model = mnn_torch.load(graph.file(graph.op(OpType.Reshape, schema.Reshape(dims=(-1, 5)), y)))
    mnn_torch.replace_head(model, 8)
    assert model(torch.cat([X, X])).shape == (2, 8)
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_mnn_agrees(model, tmp_path / "m.mnn")


@pytest.mark.parametrize(
    ("start", "message"), [("stem", "needs its old width"), ("depthwise", "has groups"), ("norm", "has no")]
)
def test_a_layer_that_cannot_be_a_head_is_left_alone(start, message, classifier):
    model = mnn_torch.load(classifier())
    before = model(X)
    with pytest.raises(mnn_torch.MNNError, match=message):
        mnn_torch.replace_head(model, 3, layer=layer_named(model, start)[0])
    assert torch.equal(model(X), before)


def test_a_parameter_that_no_longer_fits_is_named(classifier, tmp_path):
    model = mnn_torch.load(classifier())
    model.shift = nn.Parameter(torch.ones(4))
    with pytest.raises(mnn_torch.MNNError, match="width in 'shift'"):
        mnn_torch.save(model, tmp_path / "m.mnn")
