"""Our operators arrive in the file as MNN's own, or in a form that MNN gets right."""

import pytest
import torch
from torch.export import Dim

import mnn_torch
from mnn_torch import ops
from tests.saving.tracing.saved import assert_matches, in_mnn, op_types, write_unchecked

_PLUMBING = {"ConvertTensor", "Permute", "Reshape"}


def _scale(layout):
    layer = ops.Scale(12, layout=layout)
    layer.weight.data.normal_()
    layer.bias.data.normal_()
    return layer


MODULES = {
    "Scale": _scale,
    "Resize": lambda layout: ops.Resize(1.5, 0.7, layout=layout),
    "Interp": lambda layout: ops.Interp((9, 13), mode="bicubic", coordinates="half_pixel", layout=layout),
    "Interp scale": lambda layout: ops.Interp(
        scale=1.3, keep_scale=True, coordinates="half_pixel", layout=layout
    ),
    "Interp nearest": lambda layout: ops.Interp(scale=2, mode="nearest_round", layout=layout),
    "DepthToSpace": lambda layout: ops.DepthToSpace(2, layout=layout),
    "SpaceToDepth": lambda layout: ops.SpaceToDepth(2, mode="CRD", layout=layout),
    "SpaceToBatchND": lambda layout: ops.SpaceToBatchND([2, 2], [[2, 0], [2, 2]], layout=layout),
    "SpaceToBatchND Padding": lambda layout: ops.SpaceToBatchND([2, 2], [[1, 1], [0, 2]], layout=layout),
    "BatchToSpaceND": lambda layout: ops.BatchToSpaceND([2, 1], [[0, 1], [0, 2]], layout=layout),
    "BatchToSpaceND StridedSlice": lambda layout: ops.BatchToSpaceND([2, 2], [[1, 0], [3, 1]], layout=layout),
}


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", MODULES)
def test_arrives_as_itself(name, layout, tmp_path):
    module, free = MODULES[name](layout), layout == "NCHW"
    inputs = [(ops.convert_tensor(torch.rand(4, 12, *size), "NCHW", layout),) for size in ((6, 8), (10, 14))]
    path = write_unchecked(
        module, tmp_path / "m.mnn", inputs[0], ({2: Dim.AUTO, 3: Dim.AUTO},) if free else None
    )
    for given in inputs[: 1 + free]:
        assert_matches(module, path, given, 1e-5)
    wanted, found = {word for word in name.split() if word[0].isupper()}, op_types(path).keys() - _PLUMBING
    assert wanted <= found if free else wanted == found


@pytest.mark.parametrize(
    "options",
    [
        {"source_format": "BGR", "output_layout": "NCHW"},
        {"matrix": "letterbox", "wrap": "zero", "padding_value": 114, "dtype": torch.uint8},
        {"matrix": "center_crop", "filter": "nearest", "source_format": "RGBA", "dest_format": "GRAY"},
        {"layout": "NCHW", "dest_format": "BGR"},
        {"source_format": "YUV_NV21"},
        {"source_format": "YUV_I420", "matrix": "letterbox", "wrap": "zero"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_image_process_is_small_and_within_a_level(options, tmp_path):
    module, source = ops.ImageProcess((224, 224), **options), options.get("source_format", "RGB")
    shape = (1080, 1280, 1) if "YUV" in source else (720, 1280, len(source))
    frames = torch.randint(256, (2, 1, *shape), dtype=torch.uint8)
    frames = frames.movedim(-1, 2) if "layout" in options else frames
    report = mnn_torch.save(module, tmp_path / "m.mnn", (frames[0],))
    (levels,) = in_mnn(tmp_path / "m.mnn", (frames[1],))
    assert (levels.float() - module(frames[1]).float()).abs().max() <= 1
    assert report.size < 50_000
    assert mnn_torch.load(report.path).input_specs[0].layout == options.get("layout", "NHWC")


@pytest.mark.parametrize(
    "matrix", ["stretch", [[0.9, 0.3, 1], [-0.3, 0.9, 4]]], ids=["free size", "rotation"]
)
def test_image_process_in_general(matrix, tmp_path):
    module = ops.ImageProcess((6, 7), matrix=matrix)
    frames = [torch.randint(256, (1, *size, 3), dtype=torch.uint8) for size in ((20, 30), (33, 17))]
    path = write_unchecked(module, tmp_path / "m.mnn", (frames[0],), ({1: Dim.AUTO, 2: Dim.AUTO},))
    assert (in_mnn(path, (frames[1],))[0] - module(frames[1])).abs().max() <= 1


@pytest.mark.filterwarnings("error")
def test_a_dilated_convolution_needs_no_conditions(tmp_path):
    split = ops.SpaceToBatchND([2, 2], [[2, 2], [2, 2]])
    module = torch.nn.Sequential(
        split, torch.nn.Conv2d(3, 6, 3), ops.BatchToSpaceND([2, 2]), ops.SpaceToDepth(2)
    )
    shapes = ({2: 4 * Dim("rows"), 3: 4 * Dim("columns")},)
    report = mnn_torch.save(module, tmp_path / "m.mnn", (torch.rand(1, 3, 8, 12),), dynamic_shapes=shapes)
    assert report.conditions == ()
    assert_matches(module, report.path, (torch.rand(1, 3, 20, 16),))
