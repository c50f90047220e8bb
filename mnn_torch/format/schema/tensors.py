"""Element types, constants and free-form attributes."""

import numpy as np
from numpy.typing import NDArray

from .record import (
    EMPTY,
    ByteEnum,
    Extent,
    FloatArray,
    Floats,
    Int8Array,
    IntArray,
    Ints,
    Key,
    OpenEnum,
    Table,
    UInt8Array,
)


class NetSource(ByteEnum):
    CAFFE, TENSORFLOW, TFLITE, ONNX, TORCH = range(5)


class DataType(OpenEnum):
    DT_INVALID, DT_FLOAT, DT_DOUBLE, DT_INT32, DT_UINT8, DT_INT16, DT_INT8, DT_STRING = range(8)
    DT_COMPLEX64, DT_INT64, DT_BOOL, DT_QINT8, DT_QUINT8, DT_QINT32, DT_BFLOAT16 = range(8, 15)
    DT_QINT16, DT_QUINT16, DT_UINT16, DT_COMPLEX128, DT_HALF, DT_RESOURCE, DT_VARIANT = range(15, 22)


class DataFormat(ByteEnum):
    NCHW, NHWC, NC4HW4, NHWC4, UNKNOWN = range(5)


class Blob(Table):
    dims: Ints = ()
    data_format: DataFormat = DataFormat.NCHW
    data_type: DataType = DataType.DT_FLOAT
    uint8s: UInt8Array = EMPTY
    int8s: Int8Array = EMPTY
    int32s: IntArray = EMPTY
    int64s: NDArray[np.int64] = EMPTY
    float32s: FloatArray = EMPTY
    strings: list[str] = EMPTY
    external: Extent = ()


class Input(Table):
    dims: Ints = ()
    dtype: DataType = DataType.DT_FLOAT
    dformat: DataFormat = DataFormat.NC4HW4


class TensorQuantInfo(Table):
    scale: float = 0.0
    zero: float = 0.0
    min: float = -128.0
    max: float = 127.0
    type: DataType = DataType.DT_INVALID


class ListValue(Table):
    s: list[str] = EMPTY
    i: Ints = ()
    f: Floats = ()
    b: tuple[bool, ...] = ()
    type: tuple[DataType, ...] = ()


class Attribute(Table):
    s: str = ""
    i: int = 0
    b: bool = False
    key: Key = ""
    type: DataType = DataType.DT_INVALID
    f: float = 0.0
    tensor: Blob | None = None
    list: ListValue | None = None
    func: "NamedAttrList | None" = None


class NamedAttrList(Table):
    name: str = ""
    attr: list[Attribute] = EMPTY


class Plugin(Table):
    type: str = ""
    attr: list[Attribute] = EMPTY


class Extra(Table):
    type: str = ""
    engine: str = ""
    info: Int8Array = EMPTY
    attr: list[Attribute] = EMPTY
    vector: bool = False
