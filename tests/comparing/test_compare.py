"""A clean model passes, a planted fault is found, and the result reads well in each form."""

import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch import cli, data
from mnn_torch.format import open_model, schema, write
from mnn_torch.format.schema import OpType
from mnn_torch.format.weights import conv_weight, encode_conv
from tests.cases.case import floats
from tests.importer.test_corpus import READS_STALE_MEMORY
from tests.support import corpus
from tests.support.graphs import Graph

pytestmark = pytest.mark.usefixtures("one_mnn_process")

X = floats(1, 3, 12, 10, low=0)


def convolutions(model):
    return [name for name, layer in model.named_children() if isinstance(layer, nn.Conv2d)]


def plant(model):
    """Spoil one filter of the middle convolution, and return that layer's name."""
    name = convolutions(model)[len(convolutions(model)) // 2]
    weight = getattr(model, name).weight.data
    weight[weight.flatten(1).norm(dim=1).argmax()] *= -1
    return name


def assert_found(result, name):
    assert not result
    assert [layer.identifier for layer in result.layers if layer.diverged] == [name]
    assert result.first_divergence == result.ranking[0]
    assert result.first_divergence.identifier == name


@pytest.fixture
def faulty(tmp_path):
    """The path of a copy of the upscaler with a fault, and the layer that has it."""
    name = plant(model := mnn_torch.load(data.UPSCALER))
    mnn_torch.save(model, tmp_path / "faulty.mnn")
    return str(tmp_path / "faulty.mnn"), name


@pytest.mark.slow
@corpus.each_model("basic", "advanced", "int8")
def test_published_model_passes_unless_mnn_is_at_fault(name):
    result = mnn_torch.compare(corpus.path(name), corpus.inputs(name))
    assert not result.notes
    if name == READS_STALE_MEMORY:
        assert_found(result, "fc")
        assert "stale memory" in result.first_divergence.cause
    else:
        assert result.passed, result
        assert result.first_divergence is None


@pytest.mark.slow
@corpus.each_model(
    where=lambda entry: entry["name"] in ("ultraface-rfb320", "peppa-kps-wq", "ultraface-slim320-int8-admm")
)
def test_fault_in_a_published_model(name):
    planted = plant(model := mnn_torch.load(corpus.path(name)))
    assert_found(mnn_torch.compare(model, corpus.inputs(name)), planted)


def test_an_error_accumulates_but_belongs_to_one_layer():
    model = mnn_torch.load(data.UPSCALER).train()
    assert mnn_torch.compare(model, X).passed
    name = plant(model)
    assert_found(result := mnn_torch.compare(model, X), name)
    at = result.layers.index(result.first_divergence)
    assert max(layer.accumulated for layer in result.layers[:at]) < 1e-5
    assert result.layers[-1].local < 1e-5 < 1e-3 < result.layers[-1].accumulated
    assert result.layers[-1].accumulated == pytest.approx(result.outputs[0].error, rel=1e-3)
    assert model.training


def test_a_hook_on_a_layer_is_a_fault_of_that_layer():
    model = mnn_torch.load(data.UPSCALER)
    name = convolutions(model)[1]
    getattr(model, name).register_forward_hook(lambda layer, args, y: y * 1.1)
    assert_found(mnn_torch.compare(model, X), name)


def test_a_hook_on_the_model_shows_in_the_outputs():
    model = mnn_torch.load(data.UPSCALER)
    model.register_forward_hook(lambda layer, args, y: y * 1.1)
    result = mnn_torch.compare(model, X)
    assert not result.passed
    assert "no layer does" in repr(result)


def test_a_pickle_names_no_folder_and_still_compares(tmp_path):
    model = mnn_torch.load(shutil.copy(data.UPSCALER, tmp_path / "model.mnn"))
    assert tmp_path.name.encode() not in pickle.dumps(model)
    model = pickle.loads(pickle.dumps(model))
    assert mnn_torch.compare(model, X).passed
    name = plant(model)
    assert [x.identifier for x in mnn_torch.compare(model, X).layers if x.diverged] == [name]


def test_a_tuned_model_agrees_with_its_saved_file(tmp_path):
    plant(model := mnn_torch.load(data.UPSCALER))
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert mnn_torch.compare(model, [torch.tensor(X)], against=tmp_path / "m.mnn").passed


def test_half_precision_gets_a_tolerance_to_match():
    result = mnn_torch.compare(mnn_torch.load(data.UPSCALER, dtype=torch.bfloat16), X)
    assert result.passed
    assert max(layer.local for layer in result.layers) > 1e-3


def test_layers_rank_by_how_coarsely_they_are_quantised():
    net = open_model(data.UPSCALER).net
    ops = [op for op in net.oplists if op.type == OpType.Convolution]
    chosen = {ops[2].name: 2, ops[0].name: 5, ops[1].name: 8}
    for op in ops[:3]:
        op.main = encode_conv(replace(op.main, quan_parameter=None), conv_weight(op.main), chosen[op.name])
    result = mnn_torch.compare(data.UPSCALER, X, against=write(net))
    assert [layer.name for layer in result.ranking[:3]] == list(chosen)
    assert result.ranking[3].damage < 1e-5
    assert "Most damage" in repr(result)


@pytest.mark.slow
def test_a_float_model_against_its_int8_copy(tmp_path):
    from tests.importer.quantized import networks

    path = networks.quantize(networks.seeded(networks.Residual), tmp_path, 16, "KL")
    (x,) = networks.images(1, 16)[None]
    assert mnn_torch.compare(path, x).passed
    result = mnn_torch.compare(tmp_path / "float.mnn", x, against=path)
    damage = [layer.damage for layer in result.layers if "Convolution" in layer.type]
    assert len(damage) == 4
    assert 1e-3 < min(damage) <= max(damage) < 0.3
    assert not result.passed


def test_a_graph_for_one_sample_is_compared_on_each():
    graph = Graph()
    y = graph.op(OpType.Reshape, schema.Reshape(dims=(1, -1)), graph.input("x", (1, 2, 3)))
    result = mnn_torch.compare(graph.file(graph.op(OpType.TanH, None, y)), {"x": floats(3, 2, 3)})
    assert result.passed
    assert "worst of 3" in result.notes[0]


def test_names_stay_text_in_the_terminal_in_html_and_in_the_plot():
    graph, name = Graph(), "<b>$\\x$\x1b[2J"
    table = schema.BinaryOp(op_type=schema.BinaryOpOperation.LESS)
    file = graph.file(graph.op(OpType.BinaryOp, table, graph.input("a", [1]), graph.const([-1.0]), name=name))
    result = mnn_torch.compare(file, np.float32([-2]))
    assert result.first_divergence.name == name
    assert "\x1b" not in repr(result)
    assert "<b>" not in result._repr_html_()
    assert "&lt;b&gt;" in result._repr_html_()
    assert result.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": {"wrong": X}}, "got 'wrong'"),
        ({"inputs": X[0]}, "input"),
        ({"tolerance": -1}, "0 or more"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, mnn_torch.InputError), match=message):
        mnn_torch.compare(data.UPSCALER, **arguments)


def test_command_passes_a_clean_model(capsys):
    assert cli.main(["compare", str(data.UPSCALER), str(data.PHOTO), "--size", "16", "20"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("Passed")


def test_command_reports_a_fault(faulty, tmp_path, capsys):
    arguments = ["compare", str(data.UPSCALER), "--against", faulty[0]]
    assert cli.main([*arguments, "--json", "--plot", str(tmp_path / "errors.png")]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["passed"]
    assert report["first_divergence"]["identifier"] == faulty[1]
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    assert cli.main([*arguments, "--tolerance", "100"]) == 0
    assert cli.main([*arguments[:-1], str(tmp_path / "missing.mnn")]) == 2
