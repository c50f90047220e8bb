"""Convolution, pooling and normalisation, and the ways their weights are stored."""

import numpy as np
from numpy.typing import NDArray

from .record import (
    EMPTY,
    ByteEnum,
    Extent,
    FloatArray,
    Int8,
    Int8Array,
    IntArray,
    Ints,
    Table,
    UInt32,
    float32,
)
from .tensors import Attribute, DataType


class PadMode(ByteEnum):
    CAFFE, VALID, SAME = range(3)


class SparseAlgo(ByteEnum):
    RANDOM, SIMD_OC = range(2)


class ScaleStorageType(ByteEnum):
    FP32, FP16 = range(2)


class QuantizeAlgo(ByteEnum):
    DEFAULT, OVERFLOW_AWARE, WINOGRAD_AWARE = range(3)


class PoolType(ByteEnum):
    MAXPOOL, AVEPOOL = range(2)


class PoolPadType(ByteEnum):
    CAFFE, VALID, SAME = range(3)


class AvgPoolCountType(ByteEnum):
    DEFAULT, INCLUDE_PADDING, EXCLUDE_PADDING = range(3)


class Convolution2DCommon(Table):
    pad_x: int = 0
    pad_y: int = 0
    kernel_x: int = 1
    kernel_y: int = 1
    stride_x: int = 1
    stride_y: int = 1
    dilate_x: int = 1
    dilate_y: int = 1
    pad_mode: PadMode = PadMode.CAFFE
    group: int = 1
    output_count: int = 0
    input_count: int = 0
    relu: bool = False
    relu6: bool = False
    pads: Ints = ()
    out_pads: Ints = ()
    has_output_shape: bool = False


class SparseCommon(Table):
    method: SparseAlgo = SparseAlgo.RANDOM
    args: list[Attribute] = EMPTY


class IDSTQuan(Table):
    buffer: Int8Array = EMPTY
    alpha: FloatArray = EMPTY
    type: int = 0
    use_int32: bool = False
    quant_scale: float = 0.0
    scale_in: float = 0.0
    scale_out: float = 0.0
    a_max_or_bits: int = 0
    a_min: int = 0
    read_type: int = 0
    has_scale_int: bool = False
    shape_int32: bool = False
    weight_size: UInt32 = 0
    index: NDArray[np.uint32] = EMPTY
    alpha_fp16: NDArray[np.uint16] = EMPTY
    scale_storage: ScaleStorageType = ScaleStorageType.FP32


class QuantizedFloatParam(Table):
    weight: Int8Array = EMPTY
    bias: IntArray = EMPTY
    scale: FloatArray = EMPTY
    tensor_scale: FloatArray = EMPTY
    method: QuantizeAlgo = QuantizeAlgo.DEFAULT
    nbits: int = 8
    zero_point: Int8 = 0
    output_zero_point: Int8 = 0
    clamp_min: Int8 = -128
    clamp_max: Int8 = 127
    winograd_attr: IntArray = EMPTY
    output_data_type: DataType = DataType.DT_INT8
    floatzeros: FloatArray = EMPTY


class Convolution2D(Table):
    common: Convolution2DCommon | None = None
    weight: FloatArray = EMPTY
    bias: FloatArray = EMPTY
    quan_parameter: IDSTQuan | None = None
    symmetric_quan: QuantizedFloatParam | None = None
    sparse_parameter: SparseCommon | None = None
    external: Extent = ()


class Convolution3DCommon(Table):
    dilates: Ints = ()
    strides: Ints = ()
    kernels: Ints = ()
    pads: Ints = ()
    pad_mode: PadMode = PadMode.CAFFE
    input_count: int = 0
    output_count: int = 0
    relu: bool = False
    relu6: bool = False
    group: int = 1
    out_pads: Ints = ()
    has_output_shape: bool = False


class Convolution3D(Table):
    common: Convolution3DCommon | None = None
    weight: FloatArray = EMPTY
    bias: FloatArray = EMPTY
    external: Extent = ()


class InnerProduct(Table):
    output_count: int = 0
    bias_term: int = 0
    weight_size: int = 0
    weight: FloatArray = EMPTY
    bias: FloatArray = EMPTY
    axis: int = 0
    transpose: bool = False
    quan_parameter: IDSTQuan | None = None


class Pool(Table):
    pad_x: int = 0
    pad_y: int = 0
    is_global: bool = False
    kernel_x: int = 0
    kernel_y: int = 0
    stride_x: int = 0
    stride_y: int = 0
    type: PoolType = PoolType.MAXPOOL
    pad_type: PoolPadType = PoolPadType.CAFFE
    data_type: DataType = DataType.DT_FLOAT
    ceil_model: bool = True
    pads: Ints = ()
    count_type: AvgPoolCountType = AvgPoolCountType.DEFAULT


class Pool3D(Table):
    strides: Ints = ()
    kernels: Ints = ()
    pads: Ints = ()
    type: PoolType = PoolType.MAXPOOL
    pad_type: PoolPadType = PoolPadType.CAFFE
    is_global: bool = False


class Scale(Table):
    channels: int = 0
    scale_data: FloatArray = EMPTY
    bias_data: FloatArray = EMPTY
    external: Extent = ()


class BatchNorm(Table):
    channels: int = 0
    slope_data: FloatArray = EMPTY
    mean_data: FloatArray = EMPTY
    var_data: FloatArray = EMPTY
    bias_data: FloatArray = EMPTY
    adata: FloatArray = EMPTY
    bdata: FloatArray = EMPTY
    epsilon: float = float32(0.001)


class LayerNorm(Table):
    axis: Ints = ()
    epsilon: float = 0.0
    gamma: FloatArray = EMPTY
    beta: FloatArray = EMPTY
    group: int = 1
    external: Extent = ()
    use_rms_norm: bool = False


class GroupNorm(Table):
    axis: int = 0
    epsilon: float = 0.0
    gamma: FloatArray = EMPTY
    beta: FloatArray = EMPTY
    group: int = 1
    b_swish: int = 0
    external: Extent = ()


class LRN(Table):
    region_type: int = 0
    local_size: int = 0
    alpha: float = 0.0
    beta: float = 0.0
    bias: float = 1.0


class Normalize(Table):
    across_spatial: int = 0
    channel_shared: int = 0
    eps: float = 0.0
    scale: FloatArray = EMPTY
