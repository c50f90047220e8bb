"""Published classifiers get a head of another width, which trains and which MNN then runs."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format import open_model, schema
from mnn_torch.format.schema import OpType
from mnn_torch.format.weights import storage
from tests.cases.case import floats
from tests.importer.quantized.records import cast, common, integer_bias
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


SIBLINGS = {
    "ultraface-slim320-int8-admm": ([f"convint8_{n}" for n in (232, 278, 318, 350)], (1, 4420, 5)),
    "mp-blazeface-tflite": (["classificator_8", "classificator_16"], (1, 896, 5)),
    "wechat-qr-detect-caffe": ([f"cls{n}_conv" for n in range(1, 6)], None),
}


@corpus.each_model(where=lambda entry: entry["name"] in SIBLINGS)
def test_a_published_detector_lists_its_heads_and_takes_new_ones(name, tmp_path):
    torch.manual_seed(0)
    model, inputs, (layers, shape) = mnn_torch.load(corpus.path(name)), corpus.inputs(name), SIBLINGS[name]
    with pytest.raises(mnn_torch.MNNError, match=re.escape(f"layer={layers}: width")):
        mnn_torch.replace_head(model, 5)
    mnn_torch.replace_head(model, 5, layer=layers)
    mnn_torch.save(model, tmp_path / "m.mnn")
    results = model(*map(torch.tensor, inputs.values()))
    assert results[1].shape == shape if shape else results[..., 0].max() > 1
    assert_matches(results, oracle.run(tmp_path / "m.mnn", inputs), 3e-4)


@pytest.mark.parametrize("assigned", [False, True])
def test_a_cast_with_equal_scales_for_the_old_channels_fits_more(assigned, tmp_path):
    graph = Graph()
    y = graph.op(OpType.FloatToInt8, cast(90.0), graph.input("x", X.shape, "NC4HW4"))
    y = graph.op(OpType.ConvInt8, integer_bias(common(3, 2, 1)), y, name="head")
    model = mnn_torch.load(graph.file(graph.op(OpType.Int8ToFloat, cast(0.5, 0.5), y)))
    if assigned:
        model.head = mnn_torch.replace_head(copy.deepcopy(model), 9)
    else:
        mnn_torch.replace_head(model, 9)
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert model(X)[:, 2:].any()
    assert_mnn_agrees(model, tmp_path / "m.mnn")


def one_by_one(graph, width):
    table = schema.Convolution2D(common=common(3, width, 1), weight=floats(3 * width), bias=floats(width))
    return graph.op(OpType.Convolution, table, graph.input("x", X.shape, "NC4HW4"), name="head")


@pytest.mark.parametrize("assigned", [False, True])
@pytest.mark.parametrize("kind", [OpType.Sigmoid, OpType.TanH, OpType.ReLU6, OpType.ELU])
def test_any_activation_may_come_before_the_reshape(kind, assigned, tmp_path):
    graph = Graph()
    y = graph.op(OpType.Pooling, schema.Pool(is_global=True), graph.input("x", X.shape, "NC4HW4"))
    table = schema.Convolution2D(common=common(3, 5, 1), weight=floats(15), bias=floats(5))
    y = graph.op(OpType.Convolution, table, y, name="head")
    y = graph.op(kind, schema.ELU(alpha=1.0) if kind == OpType.ELU else None, y)
    model = mnn_torch.load(graph.file(graph.op(OpType.Reshape, schema.Reshape(dims=(1, 5)), y)))
    if assigned:
        model.head = nn.Conv2d(3, 8, 1)
    else:
        mnn_torch.replace_head(model, 8)
    assert model(X).shape == mnn_torch.summary(model).outputs[0].shape == (1, 8)
    assert mnn_torch.summary(model).flops == 2 * 3 * 8
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_mnn_agrees(model, tmp_path / "m.mnn", 3e-4)


def test_tensorflows_slices_follow_the_classes(tmp_path):
    """Each box has an objectness, three classes and two offsets."""
    graph = Graph()
    to_nhwc = schema.TensorConvertInfo(source=schema.DataFormat.NC4HW4, dest=schema.DataFormat.NHWC)
    y = graph.op(OpType.ConvertTensor, to_nhwc, one_by_one(graph, 12))
    y = graph.op(OpType.Reshape, None, y, graph.const([1, -1, 6], "NHWC"))

    def part(start, stop, **masks):
        bounds = (graph.const(x, "NHWC") for x in ([0, start], [0, stop], [1, 1]))
        return graph.op(OpType.StridedSlice, schema.StridedSliceParam(ellipsis_mask=1, **masks), y, *bounds)

    offsets = graph.op(OpType.SliceTf, None, y, graph.const([0, 0, 4]), graph.const([-1, -1, 2]))
    last = graph.op(OpType.GatherV2, None, y, graph.const(5), graph.const(2))
    scores = graph.op(OpType.Sigmoid, None, part(1, -2))
    model = mnn_torch.load(graph.file(scores, part(0, 1, shrink_axis_mask=2), offsets, last))
    before = model(X)
    assert len(mnn_torch.replace_head(model, 10).weight) == 20
    assert model(X)[0].shape == (1, 144, 7)
    assert_matches(model(X)[1:], before[1:], 1e-6)
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_mnn_agrees(model, tmp_path / "m.mnn", 3e-4)


def test_a_pickle_of_the_first_release_takes_a_new_head(tmp_path):
    model = torch.load(Path(__file__).parents[1] / "stored/0.1.0/model.pt", weights_only=False)
    keys, x = model.state_dict().keys(), torch.rand(1, 3, 8, 12)
    mnn_torch.replace_head(model, 6)
    assert (model(x).shape, model.state_dict().keys()) == ((1, 6), keys)
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_matches(model(x), oracle.run(tmp_path / "m.mnn", {"x": x}), 1e-4)
