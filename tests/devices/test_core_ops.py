"""The five core ops as bare modules on a second device, forward and backward."""

import copy

import pytest
import torch
from torch import nn

from mnn_torch import ops
from tests.support.checks import assert_matches
from tests.support.devices import forward_and_backward

TURN = torch.tensor([[1.1317, 0.3141, -1.2718], [-0.2303, 0.8761, 1.1932], [0.011, -0.017, 1.0]])
MODULES = [
    ops.Scale.from_batchnorm(nn.BatchNorm2d(8)),
    ops.Resize(1.7, 0.6),
    *(
        ops.Interp((12, 20), mode=mode, coordinates="half_pixel")
        for mode in ("nearest", "bilinear", "bicubic")
    ),
    ops.DepthToSpace(2),
    ops.SpaceToDepth(2),
    ops.SpaceToBatchND([2, 3], [[0, 2], [1, 1]]),
    ops.BatchToSpaceND([2, 2], [[1, 0], [0, 1]]),
]
SETUPS = {
    "stretch": {"source_format": "BGR", "mean": 100, "normal": 0.02},
    "letterbox": {"matrix": "letterbox", "wrap": "zero", "padding_value": 9, "output_layout": "NCHW"},
    "turn": {"matrix": TURN, "filter": "nearest", "dest_format": "HSV", "dtype": torch.uint8},
    "learned": {"matrix": nn.Parameter(TURN), "wrap": "zero"},
    "alpha": {"source_format": "RGBA", "filter": "nearest", "wrap": "zero"},
    "camera": {"source_format": "YUV_NV12", "matrix": "center_crop"},
}


@pytest.mark.parametrize("storage", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("module", MODULES, ids=lambda module: type(module).__name__)
def test_values_and_gradients_are_the_cpus(module, storage, device):
    x = torch.rand(4, 8, 6, 10).contiguous(memory_format=storage)
    actual = forward_and_backward(copy.deepcopy(module).to(device), [x.to(device)])
    for got, wanted in zip(actual, forward_and_backward(module, [x]), strict=True):
        assert_matches(got, wanted, 1e-5)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("name", SETUPS)
def test_image_process_gives_the_cpus_levels(name, dtype, device):
    """Large enough for some levels to lie near a tie."""
    process = ops.ImageProcess((150, 210), **copy.deepcopy(SETUPS[name]))
    x = torch.randint(256, (2, 192, 334, {"camera": 1, "alpha": 4}.get(name, 3))).to(dtype)
    expected, expected_gradients = forward_and_backward(process, [x])
    actual, gradients = forward_and_backward(process.to(device), [x.to(device)])
    assert_matches(actual, expected, 0)
    assert_matches(gradients, expected_gradients, 1e-3)


def test_a_list_of_pictures_with_a_matrix_each(device):
    images = [torch.randint(256, (*size, 3), dtype=torch.uint8) for size in ((20, 31), (44, 9))]
    process, matrices = ops.ImageProcess((12, 15)), torch.stack([TURN, TURN.inverse()])
    assert_matches(process([x.to(device) for x in images], matrices), process(images, matrices), 0)
