"""Tables keep their keys and do not train, and what only resembles one does."""

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format.schema import MatMul, OpType, Scale
from mnn_torch.importer.learning import tables
from tests.importer.learning.nets import after_a_layer, conv, noise, stepped, training
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import binary

STEM = {"stem.weight", "stem.bias"}
TRIANGLE = np.array([0.25, 0.75, 0.75, 0.25])
ANGLES = 2 * np.pi * np.outer(np.arange(17), np.arange(32)) / 32
FREQUENCIES = 10000.0 ** -(np.arange(16) / 16)
POSITIONS = np.outer(np.arange(40), FREQUENCIES)
MEL = np.maximum(
    0, 1 - np.abs(np.arange(33) - np.geomspace(2, 28, 10)[:, None]) / np.geomspace(1.1, 4.7, 10)[:, None]
)
CENTRES = (np.stack(np.meshgrid(np.arange(19), np.arange(19)), -1).reshape(-1, 2).repeat(3, 0) + 0.5) / 19

KERNELS = {
    "bins": (np.arange(16).reshape(1, 16, 1, 1), {}),
    "ones": (np.ones((3, 1, 2, 2)), {"kind": OpType.DeconvolutionDepthwise, "group": 3}),
    "bilinear": (np.einsum("ab,i,j->abij", np.eye(3), TRIANGLE, TRIANGLE), {"kind": OpType.Deconvolution}),
    "sobel": (np.array([[1, 0, -1], [2, 0, -2], [1, 0, -1]]) * np.ones((1, 3, 1, 1)), {}),
    "shuffle": (np.eye(3)[[2, 0, 1], :, None, None], {}),
    "fourier": ((np.concatenate([np.cos(ANGLES), -np.sin(ANGLES)]) * np.hanning(33)[:32])[:, None, None], {}),
    "mel": (MEL[:, :, None, None], {}),
}
CONSTANTS = {
    "hann": np.hanning(33)[:32],
    "povey": np.hanning(400) ** 0.85,
    "kaiser": np.kaiser(51, 8.6),
    "rotary": FREQUENCIES,
    "short rotary": FREQUENCIES[::4],
    "doubled rotary": np.tile(FREQUENCIES, 2),
    "positions": np.stack([np.sin(POSITIONS), np.cos(POSITIONS)], -1).reshape(40, 32),
    "anchors": CENTRES,
    "variances": np.array([0.1, 0.1, 0.2, 0.2]),
}


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("name", KERNELS)
def test_a_fixed_kernel(name, bits, tmp_path):
    weight, options = KERNELS[name]
    graph, x = after_a_layer(weight.shape[1] * options.get("group", 1), (5, 33))
    model = mnn_torch.load(graph.file(conv(graph, x, weight, name="table", **options)))
    if bits:  # As the converter leaves it, with no mark on it.
        model.source.fixed = None
        mnn_torch.save(model, tmp_path / "m.mnn", weights=bits)
        model = mnn_torch.load(tmp_path / "m.mnn")
    assert training(model) == STEM
    assert model.state_dict().keys() == STEM | {"table.weight", "table.bias"}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_fixed_constant(name):
    graph, x = after_a_layer(size=np.atleast_2d(CONSTANTS[name]).shape)
    model = mnn_torch.load(graph.file(binary(graph, "MUL", x, graph.const(CONSTANTS[name], name="Const7"))))
    assert training(model) == STEM
    assert "Const7" in model.state_dict()


@pytest.mark.parametrize("table", [np.arange(8.0), MEL.T], ids=["bins", "mel"])
def test_a_fixed_matrix(table):
    graph, x = after_a_layer(size=(2, len(table)))
    model = mnn_torch.load(
        graph.file(graph.op(OpType.MatMul, MatMul(), x, graph.const(table, name="Const7")))
    )
    assert training(model) == STEM
    assert "Const7" in model.state_dict()


MEAN, DEVIATION = noise(1, 3, 1, 1), 1 + np.abs(noise(1, 3, 1, 1, seed=1))
IMAGENET = np.reshape([0.485, 0.456, 0.406], (3, 1, 1)), np.reshape([0.229, 0.224, 0.225], (3, 1, 1))


@pytest.mark.parametrize(
    ("steps", "trains"),
    [
        ([("SUB", MEAN), ("REALDIV", DEVIATION)], False),
        ([("SUB", MEAN), ("MUL", 1 / DEVIATION)], False),
        ([("ADD", -MEAN), ("MUL", 1 / DEVIATION)], False),
        ([("MUL", 1 / 255), ("SUB", IMAGENET[0]), ("MUL", 1 / IMAGENET[1])], False),
        ([("MUL", 1 / 255 / IMAGENET[1]), ("ADD", -IMAGENET[0] / IMAGENET[1])], False),
        ([("SUB", 0.13066047), ("MUL", 3.2456276)], False),
        ([("MUL", DEVIATION), ("ADD", MEAN)], True),
        ([("ADD", noise(1, 3, 5, 6))], True),
    ],
)
def test_only_a_mean_and_a_deviation_are_fixed_on_the_input(steps, trains):
    graph = Graph()
    x = graph.input("x", (1, 3, 5, 6))
    for operation, values in steps:
        x = binary(graph, operation, x, graph.const(values))
    model = mnn_torch.load(graph.file(x))
    assert len(training(model)) == len(steps) * trains
    assert len(model.state_dict()) == sum(np.size(values) > 1 for _, values in steps)


@pytest.mark.parametrize(("scale", "count"), [(1 / IMAGENET[1], 0), (DEVIATION, 2)])
def test_a_scale_on_the_input(scale, count):
    graph = Graph()
    table = Scale(channels=3, scale_data=np.float32(scale).ravel(), bias_data=MEAN.ravel())
    model = mnn_torch.load(
        graph.file(graph.op(OpType.Scale, table, graph.input("x", (1, 3, 2, 2), "NC4HW4")))
    )
    assert len(training(model)) == count


def test_a_conversion_to_grey_is_fixed_and_a_constant_output_has_no_key():
    graph = Graph()
    conv(graph, graph.input("x", (1, 3, 2, 2)), np.reshape([0.299, 0.587, 0.114], (1, 3, 1, 1)))
    graph.const(noise(6, 4), name="boxes")
    model = mnn_torch.load(graph.file())
    assert (len(model.output_specs), training(model)) == (2, set())
    assert list(model.state_dict()) == ["conv.weight", "conv.bias"]


def test_learned_weights_are_not_taken_for_tables():
    generator = np.random.default_rng(0)
    for shape in [(3,), (4,), (6,), (8,), (64,), (1, 16, 1, 1), (8, 8), (16, 1, 3, 3), (4, 32, 1, 3)] * 12:
        x = generator.standard_normal(shape).astype(np.float32)
        pruned, rounded = x * (np.abs(x) > 0.5), np.round(x * 2) / 2
        for values in (x, np.abs(x), 1 + x / 100, *[pruned, rounded] * (x.size >= 64)):
            assert not tables.is_filter(values), values
            assert not tables.is_grid(values), values
    assert not tables.is_filter(np.zeros((4, 4, 3, 3)))
    assert not tables.is_filter(np.pad(noise(4, 4, 1, 1), [(0, 0), (0, 0), (1, 1), (1, 1)]))
    assert not tables.is_table(CONSTANTS["positions"] + noise(40, 32) / 20)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bins = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 1, 1, bias=False)
        self.bins.weight.data = torch.arange(8.0).view(1, 8, 1, 1)
        self.register_buffer("centre", torch.rand(1, 3, 1, 1))
        self.register_buffer("spread", torch.rand(1, 3, 1, 1) + 0.5)

    def forward(self, x):
        return self.bins(self.conv((x - self.centre) / self.spread).softmax(1))


def test_a_converted_detector_trains_its_convolution_alone(tmp_path):
    x = torch.rand(1, 3, 6, 7)
    model = mnn_torch.load(oracle.convert_torch(Detector(), {"x": x}, tmp_path / "m.mnn"))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    after = stepped(model, x).state_dict()
    assert sorted(after[name].numel() for name in after if not after[name].equal(before[name])) == [8, 216]
    summary = mnn_torch.summary(model)
    assert sorted(summary.fixed.values()) == [3, 3, 9]
    assert "9 fixed" in repr(summary)
    assert "239 parameters (15 fixed)" in repr(summary)

    report = mnn_torch.save(model, tmp_path / "m.mnn", weights=2)
    assert [after[weight.name].numel() for weight in report.rounded] == [216]
    mnn_torch.save(model, tmp_path / "m.mnn")
    assert_matches(model(x), oracle.run(tmp_path / "m.mnn", {"x": x}), 1e-5)
