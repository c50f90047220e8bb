"""The core modules under compile, export and ONNX with free sizes, and on through MNN's converter."""

import shutil
import warnings

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mnn_torch import ops
from mnn_torch.format import read
from mnn_torch.format.schema import OpType
from tests.support import oracle

pytestmark = pytest.mark.slow

FREE = ({0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)
SHAPES = [(2, 8, 12, 18), (3, 8, 10, 90), (1, 8, 50, 30)]


class Packed(nn.Module):
    def forward(self, x):
        return ops.unpack_nc4hw4(ops.pack_nc4hw4(x[:, :6]) + 1, 6)


class Branches(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return tuple(branch(x) for branch in self.branches)


def nhwc(*modules):
    return nn.Sequential(ops.ConvertTensor("NCHW", "NHWC"), *modules)


def random_scale(**options):
    module = ops.Scale(8, **options)
    for parameter in module.parameters():
        nn.init.uniform_(parameter)
    return module


GROUPS = {
    "movement": lambda: [
        random_scale(),
        nhwc(random_scale(layout="NHWC")),
        ops.DepthToSpace(2),
        nhwc(ops.DepthToSpace(2, mode="CRD", layout="NHWC")),
        ops.SpaceToDepth(2),
        nn.Sequential(
            ops.SpaceToBatchND([2, 2], [[1, 1], [3, 1]]), ops.BatchToSpaceND([1, 2], [[1, 0], [1, 2]])
        ),
        Packed(),
    ],
    "bilinear": lambda: [
        ops.Resize(1.3, 0.7),  # No fraction gives these float32 sizes: 90 * 1.3 is 116, but 30 * 1.3 is 39.
        nhwc(ops.Resize(2, 2, layout="NHWC")),
        ops.Interp((7, 31), coordinates="align_corners"),
        ops.Interp(scale=2, coordinates="half_pixel"),
    ],
    "tables": lambda: [
        ops.Interp(scale=2, mode="nearest"),
        ops.Interp((46, 11), mode="nearest"),
        ops.Interp(scale=(1.7, 0.5), mode="nearest_round", coordinates="pytorch_half_pixel", keep_scale=True),
        ops.Interp((17, 9), mode="bicubic", coordinates="half_pixel"),
    ],
}
each_group = pytest.mark.parametrize("group", GROUPS)


def assert_same(actual, expected, tolerance=2e-6):
    assert_close([torch.as_tensor(x) for x in actual], list(expected), rtol=0, atol=tolerance)


@torch.no_grad()
def test_one_compiled_graph_serves_every_size():
    torch.compiler.reset()
    model, graphs = Branches(*GROUPS["bilinear"](), *GROUPS["tables"]()), []
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g)
    for shape in SHAPES[:2]:
        x = torch.rand(shape)
        assert_same(compiled(x), model(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
@torch.no_grad()
def test_the_forms_meant_for_inductor(coordinates):
    torch.compiler.reset()
    model = Branches(*(ops.Interp(scale=(1.5, k), coordinates=coordinates) for k in (2, 3, 8)))
    compiled = torch.compile(model, fullgraph=True, dynamic=False, backend="eager")
    x = torch.rand(2, 8, 5, 301)
    for variant in (x, x.contiguous(memory_format=torch.channels_last)):
        assert_same(compiled(variant), model(x))


@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
@torch.no_grad()
def test_inductor_keeps_the_float32_arithmetic():
    torch.compiler.reset()
    model = Branches(ops.Resize(0.7, 1.5), ops.Interp((46, 301), mode="nearest", coordinates="half_pixel"))
    x = torch.rand(2, 8, 14, 390).contiguous(memory_format=torch.channels_last)
    actual = torch.compile(model, fullgraph=True, dynamic=False)(x)
    assert_same(actual, model(x))
    assert actual[0].is_contiguous(memory_format=torch.channels_last)


@each_group
@torch.no_grad()
def test_onnx_with_free_sizes_runs_in_onnx_runtime_and_mnn(group, tmp_path):
    model, example = Branches(*GROUPS[group]()).eval(), torch.rand(SHAPES[0])
    names, onnx_path = [f"y{i}" for i in range(len(model.branches))], tmp_path / "model.onnx"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": ["x"], "output_names": names, "external_data": False, "verbose": False}
        torch.onnx.export(model, (example,), onnx_path, dynamo=True, dynamic_shapes=FREE, **options)
    session = onnxruntime.InferenceSession(onnx_path)
    converted = oracle.convert(onnx_path, tmp_path / "model.mnn")
    for shape in SHAPES:
        x = torch.rand(shape)
        # ONNX Runtime's Resize arranges the formula for a position differently, which moves its last bit.
        assert_same(session.run(names, {"x": x.numpy()}), model(x), 2e-5)
        assert_same(oracle.run(converted, {"x": x}, names).values(), model(x))
    if group == "bilinear":
        assert sum(op.type == OpType.Interp for op in read(converted.read_bytes()).oplists) == len(names)


@torch.no_grad()
def test_the_tracing_onnx_exporter_reaches_mnn(tmp_path):
    model, x = Branches(*(module for group in GROUPS.values() for module in group())), torch.rand(SHAPES[1])
    names = [f"y{i}" for i in range(len(model.branches))]
    converted = oracle.convert_torch(model, {"x": x}, tmp_path / "model.mnn", output_names=names)
    assert_same(oracle.run(converted, {"x": x}, names).values(), model(x))


@torch.no_grad()
def test_export_keeps_sizes_free():
    model = Branches(*GROUPS["bilinear"]())
    exported = torch.export.export(model, (torch.rand(SHAPES[0]),), dynamic_shapes=FREE).module()
    x = torch.rand(SHAPES[1])
    assert_same(exported(x), model(x))
