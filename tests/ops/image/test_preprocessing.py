"""The helpers against OpenCV and torch's own resize, and mapping points and boxes back."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mnn_torch import ops
from tests.ops.image import runtime
from tests.ops.image.samples import assert_same, pixels
from tests.support import oracle

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
SIZES = [((48, 64), (24, 16)), ((37, 53), (61, 80)), ((120, 75), (32, 45)), ((30, 30), (40, 20))]


def levels(actual, expected):
    """The largest difference between normalised (H, W, 3) images, in grey levels."""
    return (np.abs(np.asarray(actual) - (np.asarray(expected) / 255 - MEAN) / STD) * STD * 255).max()


@pytest.mark.parametrize(("source", "size"), SIZES)
@pytest.mark.parametrize(("interpolation", "allowed"), [("bilinear", 1), ("nearest", 0)])
def test_opencv(source, size, interpolation, allowed):
    cv2 = pytest.importorskip("cv2")
    image, flag = pixels(*source, 3), cv2.INTER_LINEAR if interpolation == "bilinear" else cv2.INTER_NEAREST
    options = {"interpolation": interpolation, "scale": 1 / 255, "mean": MEAN, "std": STD}
    setup = ops.Preprocessing.from_opencv(source, size, dest_format="RGB", **options)
    expected = cv2.cvtColor(cv2.resize(image.numpy(), size[::-1], interpolation=flag), cv2.COLOR_BGR2RGB)
    assert levels(setup.module()(image), expected) < allowed + 1e-3


@pytest.mark.parametrize(("source", "size"), [((90, 160), (36, 64)), ((160, 88), (64, 35))])
def test_opencv_letterbox(source, size):
    cv2 = pytest.importorskip("cv2")
    image, (top, left) = pixels(*source, 3), [(64 - length) // 2 for length in size]
    borders = (top, 64 - size[0] - top, left, 64 - size[1] - left)
    resized = cv2.resize(image.numpy(), size[::-1])
    expected = cv2.copyMakeBorder(resized, *borders, cv2.BORDER_CONSTANT, value=(114, 114, 114))
    setup = ops.Preprocessing.from_opencv(source, size, crop=64, padding_value=114)
    assert np.abs(setup.module()(image).numpy() - expected).max() <= 1


@pytest.mark.parametrize(
    ("source", "resized", "corner"), [((50, 75), (32, 48), (2, 10)), ((47, 20), (75, 32), (24, 2))]
)
@pytest.mark.parametrize(
    ("interpolation", "allowed"), [("bilinear", 0.51), ("nearest", 0), ("nearest-exact", 0)]
)
def test_torchvision(source, resized, corner, interpolation, allowed):
    """``Resize(32, antialias=False)`` is this call, and ``CenterCrop(28)`` starts at ``corner``."""
    image, (top, left) = pixels(*source, 3), corner
    expected = F.interpolate(image.permute(2, 0, 1)[None].double(), resized, mode=interpolation)
    expected = expected[0, :, top : top + 28, left : left + 28].permute(1, 2, 0)
    setup = ops.Preprocessing.from_torchvision(
        source, 32, crop=28, interpolation=interpolation, mean=MEAN, std=STD
    )
    assert levels(setup.module()(image).permute(1, 2, 0), expected) < allowed + 1e-3


@pytest.mark.parametrize("options", [{"filter": "nearest"}, {"wrap": "zero", "padding_value": 114}])
def test_printed_python_sets_mnn_up_as_the_module(options):
    process = ops.ImageProcess(
        (20, 21), source_format="BGR", matrix="letterbox", mean=MEAN, normal=STD, **options
    )
    image, text = pixels(31, 57, 3), ops.Preprocessing.from_module(process, (31, 57)).python()
    assert_same(
        process(image), torch.from_numpy(oracle.call(runtime.convert_with, text, image.numpy(), (20, 21)))
    )


def test_printed_cpp_holds_the_settings():
    setup = ops.Preprocessing.from_opencv((480, 640), (224, 224), dest_format="RGB", mean=MEAN, std=STD)
    text = setup.cpp()
    numbers = np.array(re.findall(r"(-?\d[\d.]*(?:e-?\d+)?)f", text), np.float32)
    assert np.array_equal(numbers, np.array([*setup.mean, *setup.normal, *setup.matrix], np.float32))
    assert re.findall(r"= MNN::CV::(\w+);", text) == ["BGR", "RGB", "BILINEAR", "CLAMP_TO_EDGE"]


@pytest.mark.parametrize(
    ("name", "box"),
    [("letterbox", [0, 24, 64, 40]), ("center_crop", [-96, 0, 160, 64]), ("stretch", [0, 0, 64, 64])],
)
def test_named_matrices_place_the_picture(name, box):
    matrix = ops.ImageProcess((64, 64), matrix=name).matrix_for((50, 200))
    assert ops.map_boxes(torch.tensor(box), matrix).tolist() == [0, 0, 200, 50]


def test_points_and_boxes_map_as_in_opencv():
    cv2 = pytest.importorskip("cv2")
    matrices, boxes = torch.eye(3) + torch.randn(2, 3, 3) * 0.1, torch.rand(2, 5, 4)
    corners = boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].view(2, 5, 4, 2)
    pairs = zip(corners.numpy(), matrices.numpy(), strict=True)
    expected = torch.tensor(np.stack([cv2.perspectiveTransform(points, m) for points, m in pairs]))
    torch.testing.assert_close(ops.map_points(corners, matrices), expected)
    torch.testing.assert_close(
        ops.map_boxes(boxes, matrices), torch.cat([expected.amin(2), expected.amax(2)], 2)
    )
    assert ops.map_boxes(boxes[0, :0], matrices[0]).shape == (0, 4)


def test_bad_arguments():
    with pytest.raises(ValueError, match="interpolation must be one of"):
        ops.Preprocessing.from_torchvision((9, 9), 4, interpolation="bicubic")
    with pytest.raises(ValueError, match="must not be zero"):
        ops.Preprocessing.from_opencv((9, 9), (4, 4), std=0)
    with pytest.raises(ValueError, match=r"boxes must be \(..., 4\)"):
        ops.map_boxes(torch.zeros(3, 5), torch.eye(3))
    with pytest.raises(ValueError, match="2 matrices need as many samples"):
        ops.map_points(torch.zeros(3, 2), torch.zeros(2, 3, 3))
