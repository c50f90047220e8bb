"""A torch model that uses the core ops goes to ONNX, through MNN's converter, and gives the same in MNN."""

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch import ops
from tests.ops.image.samples import image_in, pixels
from tests.support import oracle
from tests.support.checks import assert_matches
from tests.support.test_tracing import Branches, random_scale

pytestmark = pytest.mark.slow

EXPORTERS = {
    "dynamo": {"dynamo": True, "opset_version": 18, "external_data": False, "verbose": False},
    "tracing": {},
}
each_exporter = pytest.mark.parametrize("exporter", EXPORTERS)


@torch.no_grad()
def check(module, inputs, folder, tolerance, **options):
    """Trace at the first input, and compare at all of them."""
    names = [f"y{i}" for i in range(len(module.branches))]
    path = oracle.convert_torch(
        module.eval(), {"x": inputs[0]}, folder / "m.mnn", output_names=names, **options
    )
    for x in inputs:
        assert_matches(oracle.run(path, {"x": x}, names), module(x), tolerance)
    return path


@each_exporter
def test_a_network_of_every_core_op(exporter, tmp_path):
    """Convolutions between them make MNN hand each one packed channels."""
    network = nn.Sequential(
        ops.ImageProcess((6, 8), source_format="BGR", mean=127.5, normal=1 / 32, output_layout="NCHW"),
        *(nn.Conv2d(3, 8, 1), random_scale(), nn.Tanh(), ops.Resize(1.5, 2)),
        *(nn.Conv2d(8, 12, 1), ops.DepthToSpace(2)),
        *(nn.Conv2d(3, 5, 1), ops.SpaceToBatchND([2, 2], [[2, 2], [2, 2]])),
        *(nn.Conv2d(5, 6, 3), ops.BatchToSpaceND([2, 2], [[0, 0], [1, 1]])),
        *(nn.Conv2d(6, 3, 1), ops.SpaceToDepth(2)),
        *(nn.Conv2d(12, 5, 1), ops.Interp((7, 9), coordinates="half_pixel")),
    )
    for layer in network:
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight)
    x = pixels(2, 14, 20, 3)
    path = check(Branches(network), [x, pixels(2, 14, 20, 3, seed=1)], tmp_path, 1e-5, **EXPORTERS[exporter])
    assert_matches(mnn_torch.load(path)(x), network(x), 1e-5)


def process(**options):
    return ops.ImageProcess((6, 9), mean=127.5, normal=1 / 128, **options)


def test_image_process(tmp_path):
    branches = Branches(
        process(filter="nearest", dest_format="GRAY", matrix="center_crop"),
        process(matrix="letterbox", wrap="zero", padding_value=114),
        process(matrix=[[1.1, 0.3, 2], [-0.2, 0.9, 3], [0, 0, 1]]),
    )
    check(branches, [pixels(2, 19, 20, 3)], tmp_path, 0)


def test_image_process_of_a_camera_frame(tmp_path):
    frame = image_in("YUV_NV21", 12, 10).view(1, 18, 10, 1)
    check(Branches(process(source_format="YUV_NV21")), [frame], tmp_path, 0)


def test_image_process_with_free_source_sizes(tmp_path):
    free = (dict.fromkeys(range(3), torch.export.Dim.DYNAMIC),)
    inputs = [pixels(2, 14, 20, 3), pixels(3, 31, 17, 3)]
    check(Branches(process()), inputs, tmp_path, 0, dynamic_shapes=free, **EXPORTERS["dynamo"])
