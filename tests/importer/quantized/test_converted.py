"""Models that MNN's own tools quantise or convert."""

import numpy as np
import pytest
import torch
from torch import nn

import mnn_torch
from mnn_torch.format import read
from mnn_torch.format.schema import OpType
from mnn_torch.ops.quantized.convolution import Int8Conv2d
from mnn_torch.ops.quantized.winograd import WinogradInt8Conv2d
from tests.cases.case import floats, ints
from tests.importer.quantized import networks, tflite
from tests.support import oracle
from tests.support.checks import assert_matches

pytestmark = pytest.mark.slow


def both(path, x):
    model = mnn_torch.load(path)
    return model, model(torch.tensor(x)), oracle.run(path, {model.input_specs[0].name: x})


@pytest.mark.parametrize("method", ["KL", "EMA"])
def test_quantised_network(method, tmp_path):
    path = networks.quantize(networks.seeded(networks.Network), tmp_path, 16, method)
    kinds = {op.type.name for op in read(path.read_bytes()).oplists}
    assert kinds >= {"BinaryOp", "Concat", "Pooling", "Interp", "Softmax", "PReLU", "UnaryOp"}
    for count, size in ((1, 16), (2, 24)):
        model, actual, expected = both(path, networks.images(count, size))
        assert_matches(actual, expected, 1e-6)
    assert sum(isinstance(layer, Int8Conv2d) for layer in model.modules()) == 6


class Wide(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Conv2d(3, width, 1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1))


@pytest.mark.parametrize(("width", "size", "unit"), [(128, 8, 2), (64, 30, 4)])
def test_winograd(width, size, unit, tmp_path):
    path = networks.quantize(networks.seeded(Wide, width), tmp_path, size, "EMA")
    model, actual, expected = both(path, networks.images(1, size))
    (layer,) = (layer for layer in model.modules() if isinstance(layer, WinogradInt8Conv2d))
    assert layer.unit == (unit, unit)
    # The last transform adds in another order than MNN's, which tips a few values over a half.
    steps = ((actual.detach() - torch.tensor(*expected.values())) / layer.output_grid.scale).round().abs()
    assert steps.max() <= 1
    assert steps.mean() < 1e-3
    actual.square().sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_onnx_qdq(tmp_path):
    path = networks.through_qdq(networks.seeded(networks.Residual), tmp_path, 16)
    assert_matches(*both(path, networks.images(1, 16))[1:], 1e-5)


def tflite_network(dtype, x):
    """Convolutions, a residual sum, pooling and a softmax. Zero points are given for uint8."""
    model, signed = tflite.Model(), dtype == np.int8
    shift = -128 * signed

    def op(name, options, inputs, shape, scale, zero):
        return model.op(name, options, inputs, np.zeros(shape, dtype), scale, zero + shift)

    def convolve(name, table, x, source, shape, output, *grid, **fields):
        axis = 3 if shape[0] == 1 else 0
        scale = floats(8, low=0.002, high=0.004) if signed else 0.003
        codes = ints(*shape, low=1 + shift, high=256 + shift, dtype=dtype)
        weight = model.tensor(codes, scale, 128 + shift, True, axis)
        bias = model.tensor(ints(8, low=-2000, high=2000), scale * source, stored=True)
        return op(name, (table, {"strideW": 1, "strideH": 1} | fields), [x, weight, bias], output, *grid)

    image = (1, 6, 6, 8)
    x = op("QUANTIZE", None, [model.input(x)], x.shape, 0.008, 125) if signed else model.input(x, 0.008, 125)
    x = convolve(
        "CONV_2D", "Conv2DOptions", x, 0.008, (8, 3, 3, 3), image, 0.01, 0, fusedActivationFunction=1
    )
    if signed:
        options = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
        y = convolve(*options, x, 0.01, (1, 3, 3, 8), image, 0.015, 120, depthMultiplier=1)
    else:  # The converter crashes on a uint8 depthwise layer.
        y = convolve("CONV_2D", "Conv2DOptions", x, 0.01, (8, 1, 1, 8), image, 0.015, 120)
    x = op("ADD", ("AddOptions", {}), [x, y], image, 0.02, 90)
    window = {"padding": 1, "strideW": 2, "strideH": 2, "filterWidth": 2, "filterHeight": 2}
    x = op("AVERAGE_POOL_2D", ("Pool2DOptions", window), [x], (1, 3, 3, 8), 0.02, 90)
    x = op("SOFTMAX", ("SoftmaxOptions", {"beta": 1.0}), [x], (1, 3, 3, 8), 1 / 256, 0)
    if signed:
        model.op("DEQUANTIZE", None, [x], np.zeros((1, 3, 3, 8), np.float32))
    return model


def converted(source, folder):
    (folder / "model.tflite").write_bytes(source.file())
    return oracle.convert(folder / "model.tflite", folder / "model.mnn", framework="TFLITE")


def test_tflite_int8(tmp_path):
    x = floats(1, 6, 6, 3)
    source = tflite_network(np.int8, x)
    _, actual, expected = both(converted(source, tmp_path), x)
    assert_matches(actual, expected, 1e-6)
    np.testing.assert_allclose(actual.detach(), source.run(), rtol=0, atol=2 / 256)


def test_tflite_uint8(tmp_path):
    x = ints(1, 6, 6, 3, low=0, high=256, dtype=np.uint8)
    source = tflite_network(np.uint8, x)
    path = converted(source, tmp_path)
    assert OpType.TfQuantizedConv2D in {op.type for op in read(path.read_bytes()).oplists}
    actual = mnn_torch.load(path)(torch.tensor(x))
    assert actual.dtype == torch.uint8
    np.testing.assert_allclose(actual.int(), source.run().astype(int), rtol=0, atol=1)
