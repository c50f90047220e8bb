"""Saving and describing a model take work in proportion to it, and no second copy of its weights."""

import cProfile
import tracemalloc
from dataclasses import replace

import pytest
import torch

import mnn_torch
from mnn_torch.format import open_model
from mnn_torch.format.schema import IfParam, OpType, StringVec, TensorDescribe, TensorQuantInfo
from mnn_torch.format.weights import encode_conv
from mnn_torch.saving.packing import pack
from mnn_torch.saving.verify import reopened
from tests.importer.learning.nets import conv, noise
from tests.support.graphs import Graph
from tests.support.subgraphs import binary, subgraph


def layers(count, width=2, bits=8, annotated=False):
    graph = Graph()
    x = graph.input("x", (1, width, 1, 1))
    for i in range(count):
        x = conv(graph, x, noise(width, width, 1, 1, seed=i) / width, name=f"layer{i}")
        p = encode_conv(graph.ops[-2].main, graph.ops[-2].main.weight, bits, symmetric=True)
        scales = {"scale_in": 0.1, "scale_out": 0.1} if annotated else {}
        graph.ops[-2].main = replace(p, quan_parameter=replace(p.quan_parameter, **scales))
    grids = [
        TensorDescribe(index=i, quant_info=TensorQuantInfo(scale=0.1)) for i in range(len(graph.tensors))
    ]
    return graph.file(x, extra_tensor_describe=grids if annotated else [])


def scalars(count):
    graph = Graph()
    x = graph.input("x", (1, 2))
    return graph.file(
        *(x := binary(graph, "MUL", x, graph.const([0.9], name=f"{i}.gain")) for i in range(count))
    )


def branches(count):
    graph = Graph()
    x, condition = graph.input("x", (1, 2)), graph.input("condition", (), dtype="int32")
    for i in range(count):
        (y,) = subgraph(
            graph,
            f"g{i}",
            {"x": "float32"},
            lambda g, i=i: [binary(g, "ADD", "x", g.const(noise(2, seed=i)))],
        )
        table = IfParam(
            then_graph=f"g{i}",
            else_graph=f"g{i}",
            aliases_inputs=[StringVec(data=[]), StringVec(data=["x"])],
            aliases_outputs=[StringVec(data=[y, y])],
        )
        x = graph.op(OpType.If, table, condition, x)
    return graph.file(x)


def counts(function, *args):
    with cProfile.Profile() as profile:
        function(*args)
    return {entry.code: entry.callcount for entry in profile.getstats()}


@pytest.mark.parametrize(
    "build", [lambda n: layers(n, annotated=True), scalars, branches], ids=["int8", "scalars", "branches"]
)
def test_no_function_is_called_more_than_in_proportion(build, tmp_path):
    def job(file):
        mnn_torch.summary(file)
        mnn_torch.save(mnn_torch.load(file), tmp_path / "m.mnn")

    small, large = build(5), build(40)
    job(small)
    few, many = counts(job, small), counts(job, large)
    assert not {code: count for code, count in many.items() if count > 12 * few.get(code, 0) + 400}


def test_a_save_holds_no_second_copy_of_the_weights(tmp_path):
    file = layers(12, 512, bits=4)
    model = mnn_torch.load(file)
    size = sum(weight.nbytes for weight in model.parameters())
    saved = reopened(model, pack(open_model(file).net, None).opened(), set())
    assert sum(weight.untyped_storage().nbytes() for weight in saved.parameters()) < size / 100
    tracemalloc.start()  # It sees NumPy's arrays, from which every parameter is made.
    mnn_torch.save(model, tmp_path / "m.mnn", torch.ones(1, 512, 1, 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 2
