"""What ``load`` gives: names, outputs, parameters and messages."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch import InputError, MNNError, data
from mnn_torch.extend import attributes, lowers
from mnn_torch.format import read
from mnn_torch.format.schema import (
    Attribute,
    BinaryOp,
    Convolution2D,
    Convolution2DCommon,
    OpType,
    Plugin,
    Reshape,
    Scale,
)
from mnn_torch.format.schema import BinaryOpOperation as Binary
from mnn_torch.graph import names
from mnn_torch.importer import registry
from tests.cases.case import floats
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph

HOSTILE = [
    "x'); import os; ('",
    "class",
    "forward",
    "training",
    "1",
    "卷积",
    "a.b",
    "a/b",
    "a_b",
    "\x1b[2J",
    "torch",
]


def conv(graph, x, name=None, inputs=3, outputs=3, seed=0):
    common = Convolution2DCommon(input_count=inputs, output_count=outputs)
    table = Convolution2D(
        common=common, weight=floats(inputs * outputs, seed=seed), bias=floats(outputs, seed=seed)
    )
    return graph.op(OpType.Convolution, table, x, name=name)


def add(graph, x, y):
    return graph.op(OpType.BinaryOp, BinaryOp(op_type=Binary.ADD), x, y)


def chain(layer_names, input_name="image", layout="NC4HW4", shape=(1, 3, 5, 6)):
    graph = Graph()
    x = graph.input(input_name, shape, layout)
    for seed, name in enumerate(layer_names):
        x = conv(graph, x, name, seed=seed)
    return graph.file()


def test_path_bytes_and_file_give_one_model_in_eval_mode():
    content = data.UPSCALER.read_bytes()
    models = [
        mnn_torch.load(source) for source in (data.UPSCALER, str(data.UPSCALER), content, io.BytesIO(content))
    ]
    (x,) = models[0].example_inputs()
    expected = oracle.run(content, {"image": x})
    for model in models:
        assert not model.training
        assert_matches(model(x), expected, 1e-5)


def test_specs_mark_free_dimensions():
    model = mnn_torch.load(data.UPSCALER)
    assert model.input_specs == (("image", (1, 3, -1, -1), torch.float32, "NCHW"),)
    assert model.output_specs == (("upscaled", (1, 3, -1, -1), torch.float32, "NCHW"),)


def test_names_stay_data():
    file = chain(HOSTILE, input_name="self")
    model = mnn_torch.load(file)
    assert [layer.name for layer in model.layers] == HOSTILE
    assert all(isinstance(getattr(model, layer.identifier), nn.Conv2d) for layer in model.layers)
    assert len(list(model.children())) == len(HOSTILE)
    assert model.code.isascii()
    x = torch.rand(1, 3, 5, 6)
    assert_matches(model.run({"self": x}), oracle.run(file, {"self": x}), 1e-5)


def test_no_layer_can_take_an_attribute_of_the_model():
    model = mnn_torch.load(chain(["only"]))
    public = {name for name in dir(model) if not name.startswith("_")} - {"only"}
    assert [name for name in public if names.Names().mint(name, "layer") == name] == []


def test_any_tensor_is_an_output_and_layers_keep_their_keys():
    file = chain(["a/b", "a.b", "last"])
    model, x = mnn_torch.load(file, outputs=["a.b", "a/b"]), torch.rand(1, 3, 5, 6)
    assert_matches(model(x), oracle.run(file, {"image": x}, ["a.b", "a/b"]), 1e-5)
    assert list(model.state_dict()) == list(mnn_torch.load(file).state_dict())[:4]


def test_a_layers_name_stands_for_its_result():
    graph, x = Graph(), torch.rand(1, 3, 5, 6)
    y = conv(graph, conv(graph, graph.input("image", x.shape, "NC4HW4"), "result"), "last")
    graph.ops[1].name = "layer"
    model, names = mnn_torch.load(graph.file(y), outputs=["layer", "last"]), ["result", "last"]
    assert [spec.name for spec in model.output_specs] == names
    assert_matches(model(x), oracle.run(graph.file(y), {"image": x}, names), 1e-5)


def test_a_mistyped_output_gets_suggestions():
    with pytest.raises(MNNError, match=r"no tensor is named 'conv_5'; did you mean 'conv5'"):
        mnn_torch.load(chain(["conv5", "other"]), outputs=["conv_5"])


def test_learned_constants_are_parameters_and_tables_are_not():
    graph = Graph()
    x = graph.input("x", (2, 6))
    x = add(graph, x, graph.const(floats(6), name="bias"))
    x = add(graph, x, graph.const(np.arange(6.0), name="grid"))
    x = add(graph, x, graph.const(0.3, name="scalar"))
    graph.op(OpType.Reshape, Reshape(), x, graph.const([3, 4], name="shape"))
    assert list(mnn_torch.load(graph.file()).state_dict()) == ["bias"]


def test_training_leaves_the_callers_bytes_alone():
    file = bytearray(chain(["conv"]))
    before = bytes(file)
    with torch.no_grad():
        mnn_torch.load(file).conv.weight.zero_()
    assert file == before


def test_a_constant_output_is_the_callers_to_change():
    graph = Graph()
    graph.input("x", (1,))
    model = mnn_torch.load(graph.file(graph.const([1, 2, 3])))
    model(torch.zeros(1)).zero_()
    assert model(torch.zeros(1)).tolist() == [1, 2, 3]


def test_an_op_may_write_the_tensor_that_it_reads():
    net = read(chain(["first", "second"]))
    net.oplists[2].output_indexes, net.output_name = (1,), ["first"]
    x = torch.rand(1, 3, 5, 6)
    expected = oracle.run(chain(["first", "second"]), {"image": x})
    assert_matches(mnn_torch.load(mnn_torch.format.write(net))(x), expected, 1e-5)


def plugin_file():
    graph = Graph()
    x = graph.input("x", (2,))
    for kind in ("Gain", "Gain"):
        x = graph.op(OpType.Plugin, Plugin(type=kind, attr=[Attribute(key="by", f=1.5)]), x)
    return graph, x


def test_unsupported_ops_are_listed_together():
    graph, x = plugin_file()
    graph.op(OpType.StringSplit, None, x, name="words")
    with pytest.raises(MNNError) as raised:
        mnn_torch.load(graph.file())
    assert (
        str(raised.value)
        == "<bytes>: unsupported ops: Plugin(Gain) x2 (e.g. 'plugin1'), StringSplit x1 (e.g. 'words')"
    )
    assert mnn_torch.load(graph.file(), outputs="x")(torch.ones(2)).tolist() == [1, 1]


def test_a_user_can_lower_a_plugin(monkeypatch):
    monkeypatch.setattr(registry, "LOWERINGS", dict(registry.LOWERINGS))

    @lowers("Gain")
    def gain(b, p, x):
        return b.call(torch.mul, x, attributes(p)["by"])

    assert mnn_torch.load(plugin_file()[0].file())(torch.ones(2)).tolist() == [2.25, 2.25]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), r"expected 1 inputs \('image' \[1, 3, 5, 6\]\), got 0"),
        ((torch.rand(1, 3, 5, 6),) * 2, "expected 1 inputs .* got 2"),
        ((torch.rand(3, 5, 6),), "must have rank 4"),
        ((torch.rand(1, 3, 5, 6).byte(),), "must have dtype torch.float32, got torch.uint8"),
        ((np.zeros((1, 3, 5, 6)),), "must be a torch.Tensor, got ndarray"),
        ((torch.rand(1, 2, 5, 6),), r"must have 3 channels on axis 1, got \[1, 2, 5, 6\]"),
        (
            (torch.rand(1, 5, 6, 3),),
            r"its layout is NCHW and this looks like NHWC, so pass x.permute\(0, 3, 1, 2\)",
        ),
    ],
)
def test_wrong_inputs_say_what_was_expected(inputs, message, capfd):
    with pytest.raises(InputError, match=message):
        mnn_torch.load(chain(["conv"]))(*inputs)
    assert capfd.readouterr().err == ""


def test_run_names_the_inputs_that_it_wants():
    with pytest.raises(InputError, match=r"expected the inputs 'image' .* got 'img'"):
        mnn_torch.load(chain(["conv"])).run({"img": torch.rand(1, 3, 5, 6)})


def test_an_input_with_no_stored_shape_takes_images():
    file, x = chain(["conv"], shape=()), torch.rand(1, 3, 5, 6)
    assert_matches(mnn_torch.load(file)(x), oracle.run(file, {"image": x}), 1e-5)


def test_input_shapes_replace_wrong_ones():
    file, x = chain(["conv"], shape=(1, 2, 5, 6)), torch.rand(1, 3, 5, 6)
    with pytest.raises(MNNError, match="input_shapes="):
        mnn_torch.load(file)
    model = mnn_torch.load(file, input_shapes={"image": (1, 3, 4, 4)})
    assert_matches(model(x), oracle.run(file, {"image": x}), 1e-5)


@pytest.mark.parametrize("shape", [[2**14, 2**14], [2**30, 2**30], [1] * 10])
def test_a_huge_constant_is_refused(shape):
    graph = Graph()
    add(graph, graph.input("x", (1,)), graph.op(OpType.Fill, None, graph.const(shape), graph.const(1.0)))
    with pytest.raises(MNNError, match="past the limit"):
        mnn_torch.load(graph.file())


@pytest.mark.slow
def test_loading_leaves_the_slow_imports_alone(tmp_path):
    graph = Graph()
    table = Scale(channels=2, scale_data=np.float32([2, 3]), bias_data=np.float32([0, 1]))
    (path := tmp_path / "m.mnn").write_bytes(
        graph.file(graph.op(OpType.Scale, table, graph.input("x", (1, 2, 3, 3))))
    )
    code = "import sys, mnn_torch; mnn_torch.load(sys.argv[1]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, path], check=True, capture_output=True, text=True)
    assert not {"sympy", "torch._dynamo", "llvmlite", "PIL", "rich", "safetensors"} & {*done.stdout.split()}


@pytest.mark.slow
def test_loading_needs_no_mnn():
    code = "import sys; sys.modules['MNN'] = None; from mnn_torch import data, load; m = load(data.UPSCALER)"
    subprocess.run([sys.executable, "-c", f"{code}; assert m(*m.example_inputs()).shape[1] == 3"], check=True)
