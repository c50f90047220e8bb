"""Convolutions and fully connected layers import as stock torch layers, and bad ones are refused."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format.schema import Convolution2D, Eltwise, EltwiseType, OpType, PadMode, PoolType
from tests.cases import convolution, pooling
from tests.cases.case import Case, floats
from tests.cases.convolution import IMAGE, common, table
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph


def layers(model, kind):
    return {name: module for name, module in model.named_modules() if type(module) is kind}


@pytest.fixture(scope="module")
def perceptron(tmp_path_factory):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 5))
    path = tmp_path_factory.mktemp("linear") / "perceptron.mnn"
    return network, oracle.convert_torch(network, {"x": torch.rand(2, 3, 6)}, path)


def test_linear_layers_are_applied_directly(perceptron):
    network, path = perceptron
    model, x = mnn_torch.load(path), torch.rand(2, 7, 6)
    assert_matches(model(x), network(x), 1e-5)
    assert len(layers(model, nn.Linear)) == 2
    assert not any(node.target in (torch.reshape, "size") for node in model.graph.nodes)


def test_a_head_of_another_width_can_be_swapped_in(perceptron):
    network, path = perceptron
    model, head, x = mnn_torch.load(path), nn.Linear(8, 11), torch.rand(2, 3, 6)
    setattr(model, list(layers(model, nn.Linear))[-1], head)
    assert_matches(model(x), head(network[:2](x)), 1e-5)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_layer_type_does_not_depend_on_the_outputs(layout):
    case = Case(OpType.Convolution, convolution.fully_connected(layout), [floats(4, 6)], layout)
    for spec, expected in zip(case.model().output_specs, case.expected(), strict=True):
        model = mnn_torch.load(case.file, outputs=[spec.name])
        assert [layer.weight.shape for layer in layers(model, nn.Linear).values()] == [(5, 6)]
        assert_matches(model(*case.inputs()), expected, 1e-5)


@pytest.mark.parametrize(
    ("op", "kind", "fields", "padding"),
    [
        (OpType.Convolution, nn.Conv2d, {"pads": (1, 2, 1, 2)}, (1, 2)),
        (OpType.Convolution, nn.Conv2d, {"pad_mode": PadMode.SAME, "kernel": (3, 5)}, (1, 2)),
        (
            OpType.Deconvolution,
            nn.ConvTranspose2d,
            {"stride": (2, 2), "pad_y": 1, "out_pads": (1, 1)},
            (1, 0),
        ),
    ],
)
def test_fixed_padding_is_the_layers_own(op, kind, fields, padding):
    case = Case(op, table(**fields), [IMAGE])
    (layer,) = layers(case.model(), kind).values()
    assert layer.padding == padding
    assert_matches(layer(*case.inputs()), case.expected(), 1e-5)
    before = layer.weight.clone()
    layer.reset_parameters()
    assert not torch.equal(layer.weight, before)


@pytest.mark.parametrize("op", [OpType.Convolution, OpType.Deconvolution])
def test_missing_weights_take_their_shape_from_the_input(op):
    case = Case(op, Convolution2D(common=common(output_count=4, group=2)), [IMAGE])
    with pytest.raises(mnn_torch.MNNError, match="has no weights"):
        case.model()
    weight, bias = mnn_torch.load(case.file, missing_weights="random").parameters()
    assert weight.shape == ((4, 3, 3, 2) if op == OpType.Convolution else (6, 2, 3, 2))
    assert bias.shape == (4,)


@pytest.mark.parametrize(
    ("op", "p", "message"),
    [
        (OpType.Convolution, table(stride=(0, 1)), "stride must be positive"),
        (OpType.Convolution, table(group=2), "do not split into 2 groups"),
        (OpType.Convolution, table(inputs=4), "for 4 input channels, got 6"),
        (OpType.Convolution, table(kernel=(9, 9)), "too small"),
        (OpType.Convolution, table(pads=(1, 1, 1)), "four amounts"),
        (OpType.Convolution, table(pad_x=2**30), "past the limit"),
        (OpType.Convolution, replace(table(), bias=floats(3)), "as many biases"),
        (OpType.Convolution, replace(table(), weight=floats(7)), "do not fit"),
        (OpType.Convolution, replace(table(), common=None), "no table of sizes"),
        (OpType.Deconvolution, table(has_output_shape=True), "output's shape"),
        (OpType.Pooling, pooling.table(PoolType.MAXPOOL, stride=(0, 0)), "stride must be positive"),
        (OpType.Pooling, pooling.table(PoolType.MAXPOOL, kernel=(2**30, 2**30)), "past the limit"),
    ],
)
def test_bad_fields_are_refused_at_import(op, p, message):
    with pytest.raises(mnn_torch.MNNError, match=message):
        Case(op, p, [IMAGE]).model()


def test_a_sum_that_lost_its_crop_pairs_pixels_as_mnn_does():
    case = Case(
        OpType.Eltwise, Eltwise(type=EltwiseType.SUM), [floats(2, 3, 4, 5), floats(2, 3, 5, 6)], "NC4HW4"
    )
    with pytest.warns(UserWarning, match="memory order"):
        model = case.model()
    assert_matches(model(*case.inputs()), case.expected(), 1e-6)


@pytest.mark.slow
def test_a_plain_cnn_needs_neither_sympy_nor_dynamo(tmp_path):
    graph = Graph()
    x = graph.op(
        OpType.Convolution,
        table(pad_mode=PadMode.SAME, stride=(2, 1), relu=True),
        graph.input("x", IMAGE.shape),
    )
    x = graph.op(OpType.Pooling, pooling.table(PoolType.MAXPOOL), x)
    x = graph.op(OpType.Pooling, pooling.table(PoolType.AVEPOOL, is_global=True), x)
    path = tmp_path / "cnn.mnn"
    path.write_bytes(graph.file(x))
    script = (
        "import sys, torch; before = set(sys.modules); import mnn_torch; model = mnn_torch.load(sys.argv[1]);"
        "model(*model.example_inputs()); print({'sympy', 'torch._dynamo'} & set(sys.modules) - before)"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "set()"
