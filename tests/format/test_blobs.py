"""Constants to and from arrays."""

from dataclasses import replace

import numpy as np
import pytest

from mnn_torch.format import MNNError, write
from mnn_torch.format import schema as s
from mnn_torch.format.weights import blob_array, make_blob, reencode_blob, storage
from tests.format.models import constant_net, floats
from tests.support import oracle

C4 = s.DataFormat.NC4HW4


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shape", [(), (5,), (2, 5), (2, 5, 3), (2, 5, 3, 2), (3, 8, 1, 2)], ids=str)
@pytest.mark.parametrize("layout", [s.DataFormat.NCHW, C4], ids=lambda layout: layout.name)
def test_mnn_sees_the_same_constant(layout, shape, dtype):
    array = floats(*shape).astype(dtype)
    blob = make_blob(array, layout)
    y = oracle.run(write(constant_net(blob)), {"x": np.zeros(1, np.float32)})["y"]
    np.testing.assert_array_equal(y.ravel(), array.ravel())
    np.testing.assert_array_equal(blob_array(blob), array.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        ("DT_INT64", {"int64s": [2**63 - 1, -(2**40)]}, np.int32([2**31 - 1, -(2**31)])),
        ("DT_INT64", {"int32s": [1, 2]}, np.int32([1, 2])),
        ("DT_BOOL", {"uint8s": [0, 7]}, np.int32([0, 1])),
        ("DT_DOUBLE", {"float32s": [1, 2]}, np.float32([1, 2])),
        ("DT_BFLOAT16", {"uint8s": [0x80, 0x3F, 0x20, 0xC0]}, np.float32([1, -2.5])),
        ("DT_QUINT8", {"uint8s": [0, 255, 9]}, np.uint8([0, 255])),
        ("DT_INT8", {"int8s": [-128, 127]}, np.int8([-128, 127])),
    ],
)
def test_types_narrow_to_those_of_the_runtime(kind, fields, expected):
    blob = s.Blob(dims=(2,), data_type=s.DataType[kind], **fields)
    np.testing.assert_array_equal(blob_array(blob), expected, strict=True)
    np.testing.assert_array_equal(blob_array(make_blob(expected)), expected, strict=True)


def test_empty_constant():
    assert blob_array(s.Blob(dims=(2, 0), data_format=C4)).shape == (2, 0)


def test_last_padding_may_be_missing():
    blob = s.Blob(dims=(1, 3, 1, 1), data_format=C4, float32s=[1, 2, 3])
    assert blob_array(blob).ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "name", "step"), [("DT_HALF", "fp16", 2**-11), ("DT_BFLOAT16", "bfloat16", 2**-8)]
)
def test_reencoding_keeps_the_type(kind, name, step):
    blob = replace(make_blob(np.ones((2, 3), np.float16), C4), data_type=s.DataType[kind])
    assert reencode_blob(blob, blob_array(blob)) is blob
    new = reencode_blob(blob, floats(2, 3))
    assert (storage(s.Op(main=new)), new.data_format) == (name, C4)
    np.testing.assert_allclose(blob_array(new), floats(2, 3), rtol=step)


@pytest.mark.parametrize(
    ("blob", "cause"),
    [
        (s.Blob(dims=(2, 3), float32s=floats(5)), "needs 6 values, but stores 5"),
        (s.Blob(dims=(2**15, 2**15)), "but stores 0"),
        (s.Blob(dims=(0, *[2**31 - 1] * 3)), "impossible shape"),
        (s.Blob(dims=(1,) * 100, float32s=[1]), "impossible shape"),
        (s.Blob(data_type=s.DataType.DT_STRING, strings=["a"]), "DT_STRING"),
    ],
)
def test_bad_constant_is_refused(blob, cause):
    with pytest.raises(MNNError, match=cause):
        blob_array(blob)
