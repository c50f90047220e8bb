"""Core ML through ``torch.export``. Set MNN_TORCH_COREML=1 to run; it needs the extra ``coreml``.

Only macOS runs the converted program. Elsewhere only its shapes are checked.
"""

import os
import sys

import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch import data, ops
from tests.support import corpus
from tests.support.checks import as_tuple, assert_matches

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("MNN_TORCH_COREML") != "1", reason="MNN_TORCH_COREML is not 1"),
]
MODULES = {
    "Scale": lambda: ops.Scale(8),
    "Resize": lambda: ops.Resize(1.5, 2),
    "Interp-nearest": lambda: ops.Interp(scale=2, mode="nearest"),
    "Interp-half-pixel": lambda: ops.Interp((7, 9), coordinates="half_pixel"),
    "DepthToSpace-DCR": lambda: ops.DepthToSpace(2),
    "DepthToSpace-CRD": lambda: ops.DepthToSpace(2, mode="CRD"),
    "SpaceToDepth": lambda: ops.SpaceToDepth(2),
    "SpaceToBatchND": lambda: ops.SpaceToBatchND([2, 2], [[1, 1], [0, 2]]),
    "BatchToSpaceND": lambda: ops.BatchToSpaceND([2, 2], [[1, 0], [1, 2]]),
}


@torch.no_grad()
def check(module, inputs):
    import coremltools

    program = torch.export.export(module.eval(), inputs).run_decompositions({})
    converted = coremltools.convert(
        program,
        minimum_deployment_target=coremltools.target.iOS16,
        compute_precision=coremltools.precision.FLOAT32,
    )
    expected, ports = as_tuple(module(*inputs)), converted.get_spec().description
    assert [tuple(port.type.multiArrayType.shape) for port in ports.output] == [x.shape for x in expected]
    if sys.platform == "darwin":
        actual = converted.predict(
            {port.name: x.numpy() for port, x in zip(ports.input, inputs, strict=True)}
        )
        assert_matches([actual[port.name] for port in ports.output], expected, 1e-4)


@pytest.mark.parametrize("name", MODULES)
def test_core_op_converts(name):
    module = MODULES[name]()
    for weight in module.parameters():
        nn.init.uniform_(weight)
    check(module, (torch.rand(4, 8, 6, 10),))


def test_the_embedded_model_converts():
    check(mnn_torch.load(data.UPSCALER), (torch.rand(1, 3, 32, 48),))


@corpus.each_model(
    where=lambda m: m["name"] in ("ultraface-rfb320", "mp-blazeface-tflite", "deeplabv3-tflite-2024")
)
def test_published_model_converts(name):
    model = mnn_torch.load(corpus.path(name))
    check(model, model.example_inputs())
