"""What generated source looks like, and what its owner can do with it."""

import ast
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import mnn_torch
from mnn_torch import MNNError, cli, data, ops, to_source
from mnn_torch.editing.source.layers import stock_equal
from mnn_torch.format import schema as s
from mnn_torch.format.schema import OpType
from mnn_torch.graph.annotations import Annotation
from tests.cases import control
from tests.cases.case import floats
from tests.editing.source.folders import assert_lints, opened, rewritten
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import binary

X = torch.from_numpy(floats(1, 3, 8, 8))


def conv(g, x, name, inputs, outputs):
    common = s.Convolution2DCommon(input_count=inputs, output_count=outputs, relu=True)
    weight = floats(outputs * inputs, seed=len(g.ops))
    return g.op(
        OpType.Convolution, s.Convolution2D(common=common, weight=weight, bias=floats(outputs)), x, name=name
    )


def residual_network(pattern="net/stage{}/unit{}/{}"):
    g = Graph()
    x = g.input("image", X.shape, "NC4HW4")
    for stage, unit in itertools.product((1, 2), (1, 2)):
        y = conv(g, x, pattern.format(stage, unit, "expand"), 3, 4 * stage)
        x = binary(g, "ADD", x, conv(g, y, pattern.format(stage, unit, "project"), 4 * stage, 3))
    return g.file(g.op(OpType.TanH, None, x, name="scores"))


@pytest.mark.parametrize(
    "pattern",
    ["net/stage{}/unit{}/{}", "/stage{}/unit{}/{}/Conv_output_0", "stage{}.unit{}.{}", "stage{}_unit{}_{}"],
)
def test_blocks_follow_the_names_and_share_classes(pattern, tmp_path):
    file = residual_network(pattern)
    net, source = rewritten(mnn_torch.load(file), tmp_path)
    assert type(net.stage2.unit1.expand) is nn.Conv2d and net.stage2.unit1.expand.out_channels == 8
    assert [x.name for x in ast.parse(source).body if isinstance(x, ast.ClassDef)] == ["Unit", "Stage", "Net"]
    assert "mnn_torch" not in source
    assert_matches(net(X), oracle.run(file, {"image": X}), 1e-5)


def test_scopes_that_interleave_stay_flat(tmp_path):
    g = Graph()
    x = g.input("x", X.shape, "NC4HW4")
    for name in ("a/first", "b/second", "a/third", "b/fourth"):
        x = conv(g, x, name, 3, 3)
    net, _ = rewritten(mnn_torch.load(g.file()), tmp_path)
    assert list(net.state_dict())[::2] == ["first.weight", "second.weight", "third.weight", "fourth.weight"]
    assert_matches(net(X), oracle.run(g.file(), {"x": X}), 1e-5)


NAMES = [
    '"""\nraise SystemExit',
    "a'); raise SystemExit #\\",
    "模型/层",
    "self",
    "class/def/None",
    "torch",
    "forward/training",
    "x",
    "ops",
    "a b " * 90,
    "\x1b[2J\u202e{0}",
    "__init__",
    "nn/F/max",
]


@pytest.mark.parametrize("shift", range(0, len(NAMES), 2))
def test_names_stay_text(shift, tmp_path):
    first, *names = NAMES[shift:] + NAMES[:shift]
    g = Graph()
    chain = [g.input(first, X.shape, "NC4HW4")]
    for name in names:
        chain.append(conv(g, chain[-1], name, 3, 3))
    model = mnn_torch.load(g.file(*chain[1:]))
    net, source = rewritten(model, tmp_path)
    assert source.isascii() and (net.input_names, net.output_names) == ((first,), tuple(names))
    assert_matches(net(X), model(X), 1e-6)
    assert_lints(tmp_path)


def test_branches_and_loops_are_pythons_own(tmp_path):
    (case,) = (case for case in control.CASES if case.label == "nested")
    net, source = rewritten(case.model(), tmp_path)
    kinds = set(map(type, ast.walk(ast.parse(source))))
    assert ast.For in kinds and kinds & {ast.If, ast.IfExp}
    assert not any(type(part).__module__.startswith("mnn_torch") for part in net.modules())
    assert_matches(net(*case.inputs()), case.expected(), 1e-5)


def test_a_graph_for_one_sample_does_not_mix_a_batch(tmp_path):
    g = Graph()
    x, y = g.input("x", X.shape), g.input("y", X.shape)
    mean = g.op(OpType.Reduction, s.ReductionParam(operation=s.ReductionType.MEAN), x)
    file = g.file(binary(g, "SUB", y, mean), mean)
    net, _ = rewritten(mnn_torch.load(file), tmp_path)
    batch = torch.cat([X, X + 1, 3 * X])
    singles = [oracle.run(file, {"x": x[None], "y": X}).values() for x in batch]
    expected = [np.concatenate(np.atleast_1d(*parts)) for parts in zip(*singles, strict=True)]
    assert_matches(net(batch, X), expected, 1e-5)
    assert_lints(tmp_path)


def test_edits_frozen_weights_and_ties_carry_over(tmp_path):
    model = mnn_torch.load(residual_network())
    model.net_stage1_unit2_expand.weight = model.net_stage1_unit1_expand.weight
    model.net_stage1_unit1_project.bias.requires_grad = False
    model.net_stage2_unit2_project = nn.Sequential(
        nn.Conv2d(8, 3, 3, padding="same"), nn.BatchNorm2d(3), nn.Dropout(0.2)
    ).eval()
    model.net_stage2_unit2_project[1].running_mean += 1
    net, _ = rewritten(model.double(), tmp_path)
    assert net.stage1.unit2.expand.weight is net.stage1.unit1.expand.weight
    assert [name for name, x in net.named_parameters() if not x.requires_grad] == [
        "stage1.unit1.project.bias"
    ]
    assert_matches(net(X), model.float()(X), 1e-5)


def test_what_source_cannot_hold_is_refused(tmp_path):
    class Local(nn.Identity):
        pass

    edits = {
        "forward hook": lambda model: model.scores.register_forward_hook(lambda *_: X),
        "'Local' cannot be imported": lambda model: setattr(model, "scores", Local()),
        "ParametrizedConv2d": lambda model: nn.utils.parametrizations.weight_norm(
            model.net_stage1_unit1_expand
        ),
    }
    for message, edit in edits.items():
        edit(model := mnn_torch.load(residual_network()))
        with pytest.raises(MNNError, match=message):
            to_source(model, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_edited_or_trained_files_are_not_overwritten(tmp_path):
    model = mnn_torch.load(data.UPSCALER)
    to_source(mnn_torch.load(residual_network()), tmp_path)
    path = to_source(model, tmp_path)
    path.write_text(edited := path.read_text() + "# Mine.\n")
    with pytest.raises(MNNError, match=r"model\.py is not as"):
        to_source(model, tmp_path)
    assert path.read_text() == edited
    save_file(opened(path).state_dict(), tmp_path / "weights.safetensors")
    path.unlink()
    with pytest.raises(MNNError, match=r"weights\.safetensors is not as"):
        to_source(model, tmp_path)


@pytest.mark.slow
def test_edited_source_goes_back_to_mnn(tmp_path):
    file = residual_network()
    path = to_source(mnn_torch.load(file), tmp_path)
    path.write_text(path.read_text().replace("nn.Tanh()", "nn.Sigmoid()"))
    net = opened(path)
    mnn_torch.save(
        net, tmp_path / "new.mnn", (X,), input_names=net.input_names, output_names=net.output_names
    )
    before = oracle.run(file, {"image": X}, [mnn_torch.load(file).layers[-1].inputs[0]])
    expected = torch.from_numpy(*before.values()).sigmoid()
    assert_matches(oracle.run(tmp_path / "new.mnn", {"image": X})["scores"], expected, 1e-3)


def test_a_stock_pool_stands_in_only_where_it_is_equal():
    replaced = 0
    for kernel, stride, before, after, rounding in itertools.product(
        (1, 2, 3, 4), (1, 2, 3), (0, 1), (0, 1), ("floor", "ceil", "same")
    ):
        axes = [ops.PoolAxis(kernel, stride, before, before + after, rounding)] * 2
        for ours in (ops.MaxPool(axes), ops.AvgPool(axes), ops.AvgPool(axes, count_padding=True)):
            stock = stock_equal(ours, Annotation(shape=(1, 1, 8, 8), dtype=torch.float32))
            replaced += stock is not ours
            for size in (4, 5, 6) if stock is not ours else ():
                x = torch.from_numpy(floats(1, 1, size, size + 3))
                torch.testing.assert_close(stock(x), ours(x))
    assert replaced > 100


def test_a_model_pickled_by_the_first_release(tmp_path):
    model = torch.load(Path(__file__).parents[2] / "stored/0.1.0/model.pt", weights_only=False)
    assert_matches(rewritten(model, tmp_path)[0](X), model(X), 1e-5)


def test_the_command(tmp_path):
    assert cli.main(["source", str(data.UPSCALER), str(tmp_path / "new" / "folder")]) == 0
    net = opened(tmp_path / "new/folder/model.py")
    assert_matches(net(X), oracle.run(data.UPSCALER, {"image": X}), 1e-5)


@pytest.mark.parametrize("batching", ["auto", "samples", "graph"])
def test_an_ambiguous_first_axis_is_read_as_the_import_reads_it(batching, tmp_path):
    g = Graph()
    file = g.file(g.op(OpType.Softmax, s.Axis(axis=0), g.input("x", (1, 4))))
    net, _ = rewritten(mnn_torch.load(file, batching=batching), tmp_path)
    x = torch.from_numpy(floats(3, 4))
    if batching == "auto":
        with pytest.raises(ValueError, match="samples or steps"):
            net(x)
    else:
        assert_matches(net(x), x.softmax(0) if batching == "graph" else torch.ones(3, 4), 1e-6)
    assert_lints(tmp_path)


def test_no_variable_hides_an_imported_module(tmp_path):
    g = Graph()
    x = g.input("x", (1, 2, -1, -1))
    y = g.op(
        OpType.SpaceToBatchND, None, x, g.input("blocks", (2,), dtype="int32"), g.const([[0, 0], [0, 0]])
    )
    spectrum = g.op(OpType.Stft, s.StftParam(), g.input("spectrum", (1, 8)), g.const(2), g.const(np.ones(4)))
    model = mnn_torch.load(g.file(y, spectrum), batching="graph")
    inputs = X[:, :2], torch.tensor([2, 2]), X[0, 0, :1]
    assert_matches(rewritten(model, tmp_path)[0](*inputs), model(*inputs), 0)
