"""The search for scales that needs no data."""

import numpy as np
import pytest

import mnn_torch
from mnn_torch.format import MNNError
from mnn_torch.format.schema import Convolution2D, Convolution2DCommon
from mnn_torch.format.weights import conv_weight, encode_conv
from tests.importer.quantized.networks import Residual, seeded
from tests.quantizing.networks import distance, in_mnn, in_torch, pictures
from tests.support import oracle


def stored(weight, bits, **options):
    size = {"kernel_y": weight.shape[2], "kernel_x": weight.shape[3]}
    layer = Convolution2D(common=Convolution2DCommon(output_count=len(weight), **size))
    return conv_weight(encode_conv(layer, weight, bits, **options)).reshape(weight.shape)


def test_four_bits_are_closer_than_the_converters_hqq(tmp_path):
    network, x = seeded(Residual), pictures(4)
    source = oracle.convert_torch(network, {"x": x[:1]}, tmp_path / "float.mnn")
    theirs = oracle.convert(source, tmp_path / "hqq.mnn", "--weightQuantBits", "4", "--hqq", framework="MNN")
    mnn_torch.save(model := mnn_torch.load(source), ours := tmp_path / "ours.mnn", weights=4)
    errors = [distance(in_mnn(path, model, x), in_torch(network, x)) for path in (ours, theirs)]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("shape", [(6, 64, 1, 1), (6, 1, 3, 3), (6, 3, 5, 2), (6, 1, 1, 1), (6, 1, 11, 11)])
@pytest.mark.parametrize("bits", [2, 4, 7])
def test_errors_cancel_and_weights_on_a_grid_stay(shape, bits):
    weight = np.random.default_rng(0).laplace(size=shape).astype(np.float32)
    weight[0], weight[1] = 0, 0.3
    found = stored(weight, bits, search=True)
    np.testing.assert_allclose(found.mean((1, 2, 3)), weight.mean((1, 2, 3)), atol=1e-5)
    np.testing.assert_allclose(found[:2], weight[:2], atol=1e-7)
    on_grid = stored(weight, bits)
    np.testing.assert_allclose(stored(on_grid, bits, search=True), on_grid, atol=1e-5)


def test_weights_that_are_not_finite_are_refused():
    with pytest.raises(MNNError, match="NaN or infinite"):
        stored(np.full((2, 4, 1, 1), np.inf, np.float32), 4, search=True)
