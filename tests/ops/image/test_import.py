"""What the importer warns of and refuses."""

import warnings

import pytest

import mnn_torch
from mnn_torch.format.schema import DataType
from tests.cases.image import SCALE, by_op, pixels, table


def load(p):
    return by_op("", p, pixels(1, 8, 11, 3)).model()


@pytest.mark.parametrize("fields", [{"matrix": SCALE}, {"padding_value": 3}])
def test_settings_that_the_runtime_ignores_warn(fields):
    with pytest.warns(UserWarning, match="MNN 3.6.1 ignores both"):
        load(table("BGR", "RGB", 3, **fields))


def test_an_identity_matrix_does_not_warn():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        load(table("BGR", "RGB", 3))


@pytest.mark.parametrize(
    ("p", "message"),
    [
        (table("BGR", "RGB", 3, draw=True), "draw mode"),
        (table("BGR", "RGB", 3, shape=()), "shape of 4 numbers"),
        (table("BGR", "RGB", 3, shape=(1, 3, 0, 4)), "size must be a positive"),
        (table("BGR", "RGB", 3, shape=(1, 3, 2**30, 2**20)), "past the limit"),
        (table("BGR", "RGB", 3, output_type=DataType.DT_INT32), "float or uint8 output"),
        (table("BGR", "RGB", 2), "RGB has 3 channels"),
        (table("HSV", "RGB", 3), "source_format must be one of"),
        (table("RGBA", "RGB", 3), r"must be \(N, H, W, 4\)"),
    ],
)
def test_refusals(p, message):
    with pytest.raises(mnn_torch.MNNError, match=message):
        load(p)
