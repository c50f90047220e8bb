"""A model that starts or ends at inner tensors is saved as the graph that it computes."""

import numpy as np
import pytest
import torch

import mnn_torch
from mnn_torch.comparing.reference import run_in_mnn
from mnn_torch.format import open_model
from mnn_torch.format.schema import BinaryOp, OpType, Slice, TensorDescribe, TensorQuantInfo
from tests.importer.learning.nets import after_a_layer, conv, noise, training
from tests.saving.steps import X, assert_mnn_agrees, tune
from tests.support import corpus, oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import binary, unary


def chained(source, names, inputs, folder, **options):
    """MNN's outputs from the two files that splitting ``source`` at the tensors ``names`` gives."""
    front, back = mnn_torch.load(source, outputs=names), mnn_torch.load(source, inputs=names, **options)
    assert front.state_dict().keys() | back.state_dict().keys() == mnn_torch.load(source).state_dict().keys()
    for name, model in {"front": front, "back": back}.items():
        mnn_torch.save(model, folder / name)
        assert mnn_torch.load(folder / name).state_dict().keys() == model.state_dict().keys()
    if all(spec.dtype != torch.int8 for spec in front.output_specs):
        return oracle.run(folder / "back", oracle.run(folder / "front", inputs))
    # MNN's Python binding passes no int8, so casts are put around the two files.
    given, first, second = (
        {name: torch.tensor(x) for name, x in inputs.items()},
        *(open_model(folder / x).net for x in ("front", "back")),
    )
    codes = {name: x.to(torch.int8) for name, x in run_in_mnn(oracle, first, given, [names], [names]).items()}
    return run_in_mnn(oracle, second, codes, second.output_name, ())


def test_a_part_is_saved_without_the_rest(classifier, tmp_path):
    whole = mnn_torch.load(classifier())
    name = whole.layers[2].outputs[0].name
    part = tune(mnn_torch.load(classifier(), outputs=name))
    mnn_torch.save(part, path := tmp_path / "m.mnn")
    assert_mnn_agrees(part, path)
    assert len(open_model(path).net.oplists) == 4
    assert [spec.name for spec in mnn_torch.load(path).output_specs] == [name]


def test_a_part_with_a_new_head_replaces_its_source(tmp_path):
    graph, x = after_a_layer(4, (8, 9))
    middle = conv(graph, x, noise(5, 4, 1, 1), name="middle")
    (path := tmp_path / "m.mnn").write_bytes(graph.file(conv(graph, middle, noise(2, 5, 1, 1), name="last")))
    mnn_torch.replace_head(part := mnn_torch.load(path, outputs=middle), 7)
    mnn_torch.save(part, path)
    assert part(X).shape == (1, 7, 8, 9)
    assert_mnn_agrees(part, path)


@pytest.mark.parametrize(
    "flags", [(), ("--weightQuantBits", "4"), ("--saveExternalData",), ("--saveStaticModel",)], ids=str
)
def test_two_pieces_chain_in_mnn_wherever_the_cut_is(flags, classifier, tmp_path):
    source = classifier(*flags)
    expected, done = oracle.run(source, {"x": X}), 0
    for layer in mnn_torch.load(source).layers[: -1 : 1 if flags in ((), ("--saveStaticModel",)) else 4]:
        try:
            actual = None if layer.folded else chained(source, layer.outputs[0].name, {"x": X}, tmp_path)
        except mnn_torch.MNNError as error:  # An earlier tensor, or its shape, is read past the cut.
            assert "the outputs also need" in str(error)
            continue
        if actual:
            assert_matches(actual, expected, 1e-6)
            done += 1
    assert done >= (2 if flags else 8)


def branching():
    graph, x = after_a_layer(4, (8, 9))
    left, right = graph.op(OpType.Slice, Slice(axis=1, slice_points=(2,)), x, outputs=2, name="halves")
    left = conv(graph, left, noise(2, 2, 1, 1), name="a.b")
    y = conv(
        graph, binary(graph, "SUB", left, graph.const(noise(2, 1, 1))), noise(2, 2, 1, 1, seed=1), name="a/b"
    )
    return graph.file(binary(graph, "ADD", y, right)), left, right


def test_a_cut_through_two_branches(tmp_path):
    file, left, right = branching()
    assert_matches(chained(file, [right, left], {"x": X}, tmp_path), oracle.run(file, {"x": X}), 1e-6)
    for back in (mnn_torch.load(file, inputs=[right, left]), mnn_torch.load(tmp_path / "back")):
        assert [spec.name for spec in back.input_specs] == [right, left]
        # The second layer keeps its number, and a bias at the cut is not the mean of an input.
        assert len(training(back)) == 3
        assert "a_b_1.weight" in training(back)
    front, x = mnn_torch.load(file, outputs=[right, left]), torch.rand(3, 3, 4, 5)
    assert_matches(back(*front(x)), mnn_torch.load(file)(x), 1e-6)


def test_a_cut_names_what_else_it_needs_and_may_take_the_files_input():
    file, left, right = branching()
    with pytest.raises(mnn_torch.MNNError, match=f"the outputs also need '{right}'"):
        mnn_torch.load(file, inputs=left)
    with pytest.raises(mnn_torch.MNNError, match="did you mean 'halves"):
        mnn_torch.load(file, inputs="halfs:0")
    given = torch.rand(1, 2, 8, 9)
    expected = mnn_torch.load(file, inputs="halves")(given, mnn_torch.load(file, outputs=right)(X))
    assert_matches(mnn_torch.load(file, inputs=["x", "halves:0"])(X, given), expected, 1e-6)


def test_a_part_keeps_an_input_that_it_does_not_read(tmp_path):
    graph = Graph()
    y = unary(graph, "ABS", graph.input("x", (3,)))
    model = mnn_torch.load(graph.file(binary(graph, "ADD", y, graph.input("other", (3,)))), outputs=y)
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert mnn_torch.load(tmp_path / "m.mnn").input_specs == model.input_specs
    assert_matches(oracle.run(tmp_path / "m.mnn", {"x": noise(3), "other": noise(3)}), np.abs(noise(3)), 0)


def test_a_piece_is_compared_with_mnn():
    file, left, right = branching()
    result = mnn_torch.compare(mnn_torch.load(file, inputs=[left, right]))
    assert "diverges" not in repr(result)
    assert "Convolution" in repr(result)


def test_a_cut_behind_an_unsupported_op(tmp_path):
    graph = Graph()
    gap = graph.op(OpType.StringSplit, None, graph.input("x", (1, 3)), name="gap")
    file = graph.file(unary(graph, "TANH", gap))
    with pytest.raises(mnn_torch.MNNError, match="shape of 'gap' is unknown"):
        mnn_torch.load(file, inputs="gap")
    mnn_torch.save(mnn_torch.load(file, inputs="gap", input_shapes={"gap": (1, 4)}), tmp_path / "m.mnn")
    assert_matches(oracle.run(tmp_path / "m.mnn", {"gap": noise(1, 4)}), np.tanh(noise(1, 4)), 1e-4)


def swallowing(activation=None):
    """As the converter leaves it: the layer keeps its name, and its result has the activation's."""
    graph, x = after_a_layer(size=(8, 9))
    y = conv(graph, x, 5 * noise(2, 3, 1, 1), name="after", **{activation: True} if activation else {})
    graph.ops[-2].name = "layer"
    return graph, y


@pytest.mark.parametrize("activation", ["relu", "relu6"])
def test_a_name_that_an_activation_swallowed_is_the_value_before_it(activation, tmp_path):
    plain, fused = (graph.file(y) for graph, y in (swallowing(), swallowing(activation)))
    model = mnn_torch.load(fused, outputs=["layer", "after"])
    assert [spec.name for spec in model.output_specs] == ["layer", "after"]
    assert_matches(
        model(X), [oracle.run(file, {"x": X}, ["after"])["after"] for file in (plain, fused)], 1e-5
    )
    assert_matches(chained(fused, "layer", {"x": X}, tmp_path), oracle.run(fused, {"x": X}), 1e-6)


def test_a_sum_that_swallowed_its_relu():
    graph = Graph()
    x = graph.input("x", (2,))
    y = graph.op(OpType.BinaryOp, BinaryOp(activation_type=1), x, x, name="after")
    graph.ops[-1].name = "sum"
    assert mnn_torch.load(graph.file(y), outputs="sum")(torch.tensor([-1.0, 2.0])).tolist() == [-2, 4]


def test_an_int8_layer_has_no_value_before_its_activation():
    graph, y = swallowing("relu")
    grid = TensorDescribe(index=graph.tensors.index("after"), quant_info=TensorQuantInfo(scale=0.1))
    with pytest.raises(mnn_torch.MNNError, match=r"'layer' cannot be parted.*after that is 'after'"):
        mnn_torch.load(graph.file(y, extra_tensor_describe=[grid]), outputs="layer")


@pytest.mark.slow
@corpus.each_model(where=lambda x: x["name"].startswith(("mobilenetv2", "mobilefacenet", "ultraface-slim")))
def test_a_published_model_is_split(name, tmp_path):
    layers = mnn_torch.summary(corpus.path(name)).layers
    cut = (
        [layer for layer in layers if "Conv" in layer.type and layer.type != "ConvertTensor"][1]
        .outputs[0]
        .name
    )
    assert_matches(
        chained(corpus.path(name), cut, corpus.inputs(name), tmp_path), corpus.mnn_outputs(name), 1e-6
    )
