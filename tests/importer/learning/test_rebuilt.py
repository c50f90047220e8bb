"""Weights that a file rebuilds from integers are parameters."""

import numpy as np
import pytest
import torch

import mnn_torch
from mnn_torch.format import open_model, read
from mnn_torch.format.schema import LSTM, DataFormat, MatMul, OpType, Permute, Reshape, SqueezeParam
from tests.importer.learning.nets import codes, dequantised, embedding, noise, stepped, to_float, training
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import binary

Q, STEP, LOW = codes(6, 4), np.abs(noise(1, 4)) / 100, noise(1, 4, seed=2)
X, IDS = torch.tensor(noise(1, 6)), torch.tensor([[3, 0, 9, 3, 5]], dtype=torch.int32)
each_form = pytest.mark.parametrize("form", ["Int8ToFloat", "Cast", "scale per row"])
each_storage = pytest.mark.parametrize("weights", [None, "original", "fp16"])


def product(step=STEP, low=LOW):
    graph = Graph()
    x = graph.input("x", (1, 6))
    return graph.file(graph.op(OpType.MatMul, MatMul(), x, dequantised(graph, Q, step, low), name="y"))


def assert_saves(model, x, path, weights):
    report = mnn_torch.save(model, path, x, weights=weights)
    (found,), expected = oracle.run(path, {"x": x}).values(), model(x).detach().numpy()
    assert np.abs(found - expected).max() / np.abs(expected).max() == pytest.approx(
        report.output_error, abs=1e-5
    )
    assert report.output_error <= {None: 0, "fp16": 2e-3, "original": 0.02}[weights]
    assert mnn_torch.load(path).state_dict().keys() == model.state_dict().keys()
    return report


@each_storage
def test_a_rebuilt_matrix_trains_and_is_saved(weights, tmp_path):
    model = mnn_torch.load(product())
    assert training(model) == model.state_dict().keys() == {"w"}
    assert_matches(model(X), oracle.run(product(), {"x": X}), 1e-6)
    mnn_torch.save(model, path := tmp_path / "m.mnn")
    assert open_model(path).net == read(product())
    assert_saves(stepped(model, X), X, path, weights)
    assert any(op.type == OpType.Cast for op in open_model(path).net.oplists) == (weights == "original")


@each_storage
def test_blocks_that_are_transposed_and_reshaped_on_the_way(weights, tmp_path):
    graph = Graph()
    x, q = graph.input("x", (1, 6)), graph.const(codes(4, 6, dtype=np.uint8))
    w = binary(
        graph, "SUB", graph.op(OpType.Permute, Permute(dims=(1, 0)), to_float(graph, q)), graph.const(128.0)
    )
    w = graph.op(OpType.Reshape, Reshape(dims=(2, 3, 4), dim_type=DataFormat.NCHW), w)
    scales = graph.op(
        OpType.Unsqueeze, SqueezeParam(squeeze_dims=(1,)), graph.const(0.01 + np.abs(noise(2, 4)) / 100)
    )
    w = graph.op(
        OpType.Reshape, Reshape(dims=(6, 4), dim_type=DataFormat.NCHW), binary(graph, "MUL", w, scales)
    )
    model = mnn_torch.load(file := graph.file(graph.op(OpType.MatMul, MatMul(), x, w)))
    assert [weight.shape for weight in model.parameters()] == [(2, 3, 4)]
    assert_matches(model(X), oracle.run(file, {"x": X}), 1e-6)
    assert_saves(stepped(model, X), X, tmp_path / "m.mnn", weights)


def test_the_weights_of_a_recurrent_layer_train():
    graph = Graph()
    x = graph.input("x", (5, 2, 3))
    w, r = (dequantised(graph, codes(1, 16, n), [[[0.0027]]], [[[-0.35]]]) for n in (3, 4))
    zeros, bias = graph.const(np.zeros((1, 2, 4))), graph.const(noise(1, 16))
    file = graph.file(graph.op(OpType.LSTM, LSTM(output_count=4), x, w, r, bias, zeros, zeros, outputs=3)[0])
    model, x = mnn_torch.load(file), torch.tensor(noise(5, 2, 3))
    assert_matches(model(x), oracle.run(file, {"x": x}), 1e-4)
    assert sorted(weight.grad.count_nonzero() for weight in stepped(model, x).parameters()) == [16, 48, 64]


def test_a_checkpoint_with_trained_scales_gives_the_weight_that_they_made():
    model, step, low = mnn_torch.load(product()), STEP * 1.5, LOW - 0.25
    model.load_state_dict({"step": torch.tensor(step), "low": torch.tensor(low)})
    assert_matches(model(X), oracle.run(product(step, low), {"x": X}), 1e-6)


@each_form
@each_storage
def test_a_quantised_embedding_trains_and_is_saved(form, weights, tmp_path):
    file, table = embedding(form)
    model = mnn_torch.load(file)
    assert training(model) == model.state_dict().keys() == {"table"}
    assert_matches(model(IDS), table[IDS], 0)
    assert stepped(model, IDS).table.grad.any(1).nonzero().flatten().tolist() == [0, 3, 5, 9]
    assert_saves(model, IDS, tmp_path / "m.mnn", weights)


def test_compare_says_why_mnn_is_wrong_about_an_embedding():
    result = mnn_torch.compare(embedding("Int8ToFloat")[0], {"x": IDS})
    assert "wider blocks of channels" in repr(result)


def test_a_table_that_is_also_the_head_is_one_parameter(tmp_path):
    graph = Graph()
    ids, q, scale = (
        graph.input("x", (1, 5), dtype="int32"),
        graph.const(codes(10, 4), name="q"),
        graph.const(0.0123457),
    )
    rows, table = (
        binary(graph, "MUL", to_float(graph, x), scale) for x in (graph.op(OpType.GatherV2, None, q, ids), q)
    )
    model = mnn_torch.load(graph.file(graph.op(OpType.MatMul, MatMul(transpose_b=True), rows, table)))
    assert training(model) == {"q"}
    assert_saves(stepped(model, IDS), IDS, tmp_path / "m.mnn", None)


@pytest.mark.parametrize(("values", "factor"), [(np.tri(6, dtype=np.uint8), -1e4), (np.arange(6), 0.37)])
def test_a_mask_and_a_ramp_are_no_weights(values, factor):
    graph = Graph()
    rebuilt = binary(graph, "MUL", to_float(graph, graph.const(values)), graph.const(factor))
    assert not mnn_torch.load(
        graph.file(binary(graph, "ADD", graph.input("x", (6, 6)), rebuilt))
    ).state_dict()
