"""``export_onnx`` and ``mnn-torch export``: ONNX Runtime must give what MNN gives, by the same names."""

import itertools

import onnx
import onnxruntime
import pytest
import torch

import mnn_torch
import mnn_torch.data
from mnn_torch import MNNError, data
from mnn_torch.cli import main
from mnn_torch.extend import lowers
from mnn_torch.format.schema import OpType
from mnn_torch.importer import registry
from mnn_torch.ops.quantized.convolution import Int8Conv2d
from mnn_torch.ops.quantized.rounding import Grid
from tests.model.test_batches import ALONG_TIME, ASSUMING_ONE, IMAGE, VECTOR, converted, singles
from tests.model.test_model import HOSTILE, chain, plugin_file
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.graphs import Graph
from tests.support.subgraphs import unary

pytestmark = pytest.mark.slow


def run(path, inputs):
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {port.name: x for port, x in zip(session.get_outputs(), results, strict=True)}


def test_free_sizes_are_right_at_other_sizes(tmp_path, capfd):
    model, path = mnn_torch.load(data.UPSCALER, dtype=torch.float64).train(), tmp_path / "model.onnx"
    report = mnn_torch.export_onnx(model, path, progress=False)
    assert capfd.readouterr() == ("", "")
    assert report.inputs == {"image": ("batch", 3, "height", "width")}
    assert model.training and all(x.dtype == torch.float64 and x.requires_grad for x in model.parameters())
    assert list(tmp_path.iterdir()) == [path]
    onnx.checker.check_model(path, full_check=True)
    assert b"mnn_torch/" not in path.read_bytes()
    for shape in ((1, 3, 1, 1), (3, 3, 7, 30), (1, 3, 101, 4)):
        inputs = {"image": torch.rand(shape)}
        assert_matches(run(path, inputs), oracle.run(data.UPSCALER, inputs), 1e-5)


def test_every_name_is_kept(tmp_path):
    outputs = [*HOSTILE, "conv2d", "val_0", "conv2d.weight"]
    file, path = chain(outputs, input_name="self"), tmp_path / "model.onnx"
    report = mnn_torch.export_onnx(mnn_torch.load(file, outputs=outputs), path)
    assert "\x1b" not in str(report)
    inputs = {"self": torch.rand(1, 3, 5, 6)}
    actual = run(path, inputs)
    assert list(actual) == outputs
    assert_matches(actual, oracle.run(file, inputs, outputs), 1e-5)


def test_outputs_that_are_inputs_constants_or_each_other(tmp_path):
    graph, path = Graph(), tmp_path / "model.onnx"
    x, _ = graph.input("x", (2,)), graph.input("unused", (3,), dtype="int32")
    y = unary(graph, "NEG", x)
    outputs = [x, graph.op(OpType.Identity, None, x), y, graph.op(OpType.Identity, None, y), graph.const([7])]
    model = mnn_torch.load(graph.file(*outputs))
    mnn_torch.export_onnx(model, path)
    inputs = {"x": torch.tensor([1.0, 2]), "unused": torch.ones(3).int()}
    actual = run(path, {spec.name: inputs[spec.name] for spec in model.input_specs})
    expected = [[1, 2], [1, 2], [-1, -2], [-1, -2], [7]]
    assert {name: x.tolist() for name, x in actual.items()} == dict(zip(outputs, expected, strict=True))


@pytest.mark.parametrize("name", ["boxes", "global-mean"])
def test_a_graph_exported_for_one_sample_takes_any_number(name, tmp_path):
    network, file = converted(ASSUMING_ONE[name][1], [IMAGE], tmp_path)
    mnn_torch.export_onnx(mnn_torch.load(file), path := tmp_path / "out.onnx", free_batch=True)
    x = torch.rand(3, *IMAGE)
    assert_matches(run(path, {"x0": x}), singles(network, x), 1e-5)
    assert_matches(run(path, {"x0": x[:1]}), network(x[:1]), 1e-5)


def test_a_first_axis_that_is_time_stays_free(tmp_path):
    network, file = converted(ALONG_TIME["softmax"], [VECTOR], tmp_path, free=True)
    mnn_torch.export_onnx(mnn_torch.load(file, batching="graph"), path := tmp_path / "out.onnx")
    x = torch.rand(10, *VECTOR)
    assert_matches(run(path, {"x0": x}), network(x), 1e-5)


def test_data_dependent_lengths_keep_one_sample(tmp_path):
    network, file = converted(lambda m, x: (m.conv(x) > 0).nonzero(), [IMAGE], tmp_path)
    model, path = mnn_torch.load(file), tmp_path / "out.onnx"
    with pytest.raises(MNNError, match="takes no batch"):
        mnn_torch.export_onnx(model, path, free_batch=True)
    assert mnn_torch.export_onnx(model, path).inputs == {"x0": (1, *IMAGE)}
    x = torch.randn(1, *IMAGE)
    assert_matches(run(path, {"x0": x}), network(x), 0)


def halved_when_exported(x):
    return x / 2 if torch.compiler.is_exporting() else x


def test_a_wrong_result_leaves_the_old_file(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "LOWERINGS", dict(registry.LOWERINGS))
    lowers("Gain")(lambda b, p, x: b.call(halved_when_exported, x))
    (path := tmp_path / "model.onnx").write_text("old")
    with pytest.raises(
        MNNError, match=r"ONNX Runtime gives an error of 0.75, over 0.001, in output 'plugin2'"
    ):
        mnn_torch.export_onnx(mnn_torch.load(plugin_file()[0].file()), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_the_command(tmp_path, capsys):
    path = tmp_path / "我的 模型.onnx"
    arguments = ["export", str(data.UPSCALER), str(path)]
    assert main(arguments) == 0
    assert "input 'image' [batch, 3, height, width]" in capsys.readouterr().out
    inputs = {"image": torch.rand(2, 3, 9, 5)}
    assert_matches(run(path, inputs), oracle.run(data.UPSCALER, inputs), 1e-5)
    assert main([*arguments, "--no-free-batch", "--no-free-sizes", "--opset", "21"]) == 0
    (example,) = mnn_torch.load(data.UPSCALER).example_inputs()
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == list(example.shape)
    assert onnx.load(path).opset_import[0].version == 21


@pytest.mark.parametrize("target", ["model.mnn", "missing/out.onnx", "."])
def test_the_command_refuses_a_bad_target(target, tmp_path, capsys):
    (model := tmp_path / "model.mnn").write_bytes(file := chain(["conv"]))
    assert main(["export", str(model), str(tmp_path / target)]) != 0
    assert capsys.readouterr().err.count("\n") == 1
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [file]


def test_any_module(tmp_path):
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.upscaler, self.norm = mnn_torch.load(mnn_torch.data.UPSCALER), torch.nn.BatchNorm2d(3)

        def forward(self, image):
            return {"label": self.norm(self.upscaler(image)).mean((2, 3)).argmax(1)}

    module, shapes = Classifier(), {"image": {0: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO}}
    report = mnn_torch.export_onnx(
        module, tmp_path / "m.onnx", (torch.rand(1, 3, 6, 8),), dynamic_shapes=shapes
    )
    assert (report.inputs, report.outputs) == ({"image": ("size0", 3, 6, "width")}, {"label": ("size0",)})
    assert module.training and len(report.errors) > 1


def test_int8_layers_become_quantised_ops(tmp_path):
    import onnx

    torch.manual_seed(0)
    grids = Grid(0.02), Grid(0.01, -3, -3, 127), Grid(0.005, 5)
    layers = [Int8Conv2d(3, 3, 3, input_grid=a, output_grid=b) for a, b in itertools.pairwise(grids)]
    x = (torch.randint(-100, 100, (1, 3, 9, 9)) * 0.02,)
    report = mnn_torch.export_onnx(torch.nn.Sequential(*layers), tmp_path / "m.onnx", x, free_batch=False)
    kinds = [node.op_type for node in onnx.load(report.path).graph.node]
    assert [kinds.count(kind) for kind in ("QuantizeLinear", "DequantizeLinear", "Conv")] == [3, 7, 2]
    assert max(report.errors.values()) < 0.02
