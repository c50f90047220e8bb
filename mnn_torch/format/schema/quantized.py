"""Ops on quantised activations, most of them TensorFlow's uint8 family."""

from .arithmetic import EltwiseType
from .layers import Convolution2DCommon, PoolPadType, QuantizedFloatParam
from .record import EMPTY, ByteEnum, Floats, IntArray, Ints, Table, UInt8Array
from .tensors import DataType


class FusedActivation(ByteEnum):
    kTfLiteActNone, kTfLiteActRelu, kTfLiteActRelu1, kTfLiteActRelu6 = range(4)
    kTfLiteActTanh, kTfLiteActSignBit, kTfLiteActSigmoid = range(4, 7)


class ModeFormat(ByteEnum):
    TENSORFLOW, TFLITE = range(2)


class QuantizeMode(ByteEnum):
    MIN_COMBINED, MIN_FIRST, SCALED = range(3)


class QuantizeRoundMode(ByteEnum):
    HALF_AWAY_FROM_ZERO, HALF_TO_EVEN = range(2)


class EltwiseInt8(Table):
    type: EltwiseType = EltwiseType.PROD
    input_quan0: QuantizedFloatParam | None = None
    input_quan1: QuantizedFloatParam | None = None
    output_quan: QuantizedFloatParam | None = None


class QuantizedParam(Table):
    zero_point: int = 0
    scale: float = 0.0


class QuantizeV2(Table):
    type: DataType = DataType.DT_INVALID
    mode: QuantizeMode = QuantizeMode.MIN_COMBINED
    round_mode: QuantizeRoundMode = QuantizeRoundMode.HALF_AWAY_FROM_ZERO


class QuantizeMaxMin(Table):
    t: DataType = DataType.DT_INVALID


class Dequantize(Table):
    input_quantized_param: QuantizedParam | None = None
    mode: QuantizeMode = QuantizeMode.MIN_COMBINED
    model_format: ModeFormat = ModeFormat.TENSORFLOW
    type: DataType = DataType.DT_INVALID


class Requantize(Table):
    pass


class RequantizationRange(Table):
    pass


class TfQuantizedConv2D(Table):
    bias: IntArray = EMPTY
    biasflag: bool = False
    common: Convolution2DCommon | None = None
    weight: UInt8Array = EMPTY
    activation_type: FusedActivation = FusedActivation.kTfLiteActNone
    multiplier: int = 0
    out_max: int = 0
    out_min: int = 0
    shift: int = 0
    bias_quantized_param: QuantizedParam | None = None
    depth_multiplier: int = 0
    filter_quantized_param: QuantizedParam | None = None
    input_quantized_param: QuantizedParam | None = None
    model_format: ModeFormat = ModeFormat.TENSORFLOW
    output_quantized_param: QuantizedParam | None = None


class _QuantizedPool(Table):
    kernel_x: int = 0
    kernel_y: int = 0
    model_format: ModeFormat = ModeFormat.TENSORFLOW
    output_activation_max: int = 0
    output_activation_min: int = 0
    pad_type: PoolPadType = PoolPadType.CAFFE
    pad_x: int = 0
    pad_y: int = 0
    stride_x: int = 0
    stride_y: int = 0
    type: DataType = DataType.DT_INVALID


class QuantizedAvgPool(_QuantizedPool):
    pass


class QuantizedMaxPool(_QuantizedPool):
    pass


class QuantizedAdd(Table):
    activation_type: FusedActivation = FusedActivation.kTfLiteActNone
    input1_quantized_param: QuantizedParam | None = None
    input2_quantized_param: QuantizedParam | None = None
    output_quantized_param: QuantizedParam | None = None


class QuantizedBiasAdd(Table):
    bias: IntArray = EMPTY
    input_type: DataType = DataType.DT_INVALID
    max: int = 0
    min: int = 0
    output_type: DataType = DataType.DT_INVALID


class QuantizedConcat(Table):
    activation_type: FusedActivation = FusedActivation.kTfLiteActNone
    axis: int = 0
    input_scale: Floats = ()
    input_zero_point: Ints = ()
    output_quantized_param: QuantizedParam | None = None


class QuantizedLogistic(Table):
    input_quantized_param: QuantizedParam | None = None
    output_quantized_param: QuantizedParam | None = None


class QuantizedMatMul(Table):
    transpose_a: bool = False
    transpose_b: bool = False


class QuantizedRelu(Table):
    type: DataType = DataType.DT_INVALID


class QuantizedRelu6(Table):
    type: DataType = DataType.DT_INVALID


class QuantizedReshape(Table):
    dims: Ints = ()
    model_format: ModeFormat = ModeFormat.TENSORFLOW


class QuantizedSoftmax(Table):
    beta: float = 0.0
    input_scale: float = 0.0
