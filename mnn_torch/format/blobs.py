"""Constant tensors to and from arrays."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from .encode import to_half
from .errors import MNNError
from .schema import Blob, DataFormat, DataType

_INT32 = np.iinfo(np.int32)
_MAX_RANK = 32


def blob_array(blob: Blob) -> np.ndarray:
    """The constant as MNN holds it at run time: float32, int32, uint8 or int8, with NC4HW4 unpacked.

    Half, bfloat16 and double become float32, bool becomes int32, and int64 saturates to int32.
    The result may be a read-only view of the file.

    >>> blob_array(make_blob(np.array([[2**40, -3]])))
    array([[2147483647,         -3]], dtype=int32)
    """
    # MNN takes any dim below 1 to mean an empty tensor.
    dims = tuple(max(dim, 0) for dim in blob.dims)
    if len(dims) > _MAX_RANK or math.prod(dim or 1 for dim in dims) > _INT32.max**2 // 4:
        raise MNNError(f"a constant of rank {len(dims)} has an impossible shape")
    values, count = _values(blob), math.prod(dims)
    packed = blob.data_format == DataFormat.NC4HW4 and len(dims) > 1 and count > 0
    padding = -dims[1] % 4 if packed else 0
    if packed:
        # The last pixel's padding is never read, so it may be missing.
        count = count // dims[1] * (dims[1] + padding) - padding
    if values.size < count:
        raise MNNError(f"a constant of shape {dims} needs {count:,} values, but stores {values.size:,}")
    if not packed:
        return values[:count].reshape(dims)
    batch, channels = dims[:2]
    tiles = np.pad(values[:count], (0, padding)).reshape((channels + padding) // 4, batch, -1, 4)
    planes = tiles.transpose(1, 0, 3, 2).reshape(batch, channels + padding, -1)
    return np.ascontiguousarray(planes[:, :channels]).reshape(dims)


def make_blob(array: ArrayLike, data_format: DataFormat = DataFormat.NCHW) -> Blob:
    """The inverse of :func:`blob_array`. float16 is stored as half, and other types as MNN runs them."""
    values = np.asarray(array)
    blob = Blob(dims=values.shape, data_format=data_format)
    if data_format == DataFormat.NC4HW4 and values.ndim > 1 and values.size:
        batch, channels = values.shape[:2]
        planes = np.pad(values.reshape(batch, channels, -1), ((0, 0), (0, -channels % 4), (0, 0)))
        values = planes.reshape(batch, -1, 4, planes.shape[2]).transpose(1, 0, 3, 2)
    values = values.reshape(-1)
    if values.dtype == np.float16:
        return replace(blob, data_type=DataType.DT_HALF, uint8s=np.ascontiguousarray(values).view(np.uint8))
    if values.dtype == np.uint8:
        return replace(blob, data_type=DataType.DT_UINT8, uint8s=values)
    if values.dtype == np.int8:
        return replace(blob, data_type=DataType.DT_INT8, int8s=values)
    if values.dtype.kind in "biu":
        return replace(blob, data_type=DataType.DT_INT32, int32s=_saturate(values))
    if values.dtype.kind != "f":
        raise TypeError(f"a constant holds real numbers, got {values.dtype}")
    return replace(blob, float32s=values.astype(np.float32, copy=False))


def reencode_blob(blob: Blob, array: ArrayLike) -> Blob:
    """A blob that holds ``array`` with the layout and the element type of ``blob``."""
    before = blob_array(blob)
    values = np.asarray(array, before.dtype)
    if np.array_equal(before, values, equal_nan=True):
        return blob
    if blob.data_type == DataType.DT_HALF:
        return make_blob(to_half(values).reshape(values.shape), blob.data_format)
    new = make_blob(values, blob.data_format)
    if blob.data_type != DataType.DT_BFLOAT16:
        return new
    word = new.float32s.view(np.uint32)
    nearest = np.where(np.isnan(new.float32s), 0x7FC0, (word + 0x7FFF + (word >> 16 & 1)) >> 16)
    return replace(blob, dims=new.dims, uint8s=nearest.astype("<u2").view(np.uint8))


def _values(blob: Blob) -> np.ndarray:
    match blob.data_type:
        case DataType.DT_FLOAT | DataType.DT_DOUBLE:
            return np.asarray(blob.float32s, np.float32).reshape(-1)
        case DataType.DT_HALF:
            return _words(blob).view("<f2").astype(np.float32)
        case DataType.DT_BFLOAT16:
            return (_words(blob).astype(np.uint32) << 16).view(np.float32)
        case DataType.DT_INT32 | DataType.DT_QINT32:
            return np.asarray(blob.int32s, np.int32).reshape(-1)
        case DataType.DT_INT64:
            return _saturate(np.ravel(blob.int64s if len(blob.int64s) else blob.int32s))
        case DataType.DT_BOOL:
            fields: list[np.ndarray] = [blob.int32s, blob.uint8s, blob.int8s]
            return (np.ravel(max(fields, key=len)) != 0).astype(np.int32)
        case DataType.DT_UINT8 | DataType.DT_QUINT8:
            return np.asarray(blob.uint8s, np.uint8).reshape(-1)
        case DataType.DT_INT8 | DataType.DT_QINT8:
            return np.asarray(blob.int8s, np.int8).reshape(-1)
    raise MNNError(f"constants of type {DataType(blob.data_type).name} are not supported")


def _words(blob: Blob) -> np.ndarray:
    data = np.ascontiguousarray(blob.uint8s, np.uint8)
    return data[: data.size // 2 * 2].view("<u2")


def _saturate(values: np.ndarray) -> np.ndarray:
    if not np.can_cast(values.dtype, np.int32):
        values = np.clip(values, _INT32.min if values.dtype.kind == "i" else 0, _INT32.max)
    return values.astype(np.int32, copy=False)
