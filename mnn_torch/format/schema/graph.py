"""The network, its ops and its control flow."""

from dataclasses import dataclass
from typing import Annotated, Any

from .op_type import OpType
from .record import EMPTY, ByteEnum, Int8Array, Ints, Table
from .tensors import Blob, DataFormat, NetSource, TensorQuantInfo

# Op.main names its table by position here, counting from 1.
PARAMETER_NAMES = """
    QuantizedAdd ArgMax AsString Axis BatchNorm BinaryOp Blob CastParam Convolution2D Crop
    CropAndResize Dequantize DetectionOutput Eltwise ExpandDims Fill Flatten Gather GatherV2 InnerProduct
    Input Interp LRN LSTM MatMul NonMaxSuppressionV2 Normalize PackParam Permute Plugin
    Pool PRelu PriorBox Proposal QuantizedAvgPool QuantizedBiasAdd QuantizedConcat QuantizedLogistic
    QuantizedMatMul QuantizedMaxPool QuantizedRelu QuantizedRelu6 QuantizedReshape QuantizedSoftmax
    QuantizeMaxMin QuantizeV2 Range Rank ReduceJoin ReductionParam
    Relu Relu6 RequantizationRange Requantize Reshape Resize RoiParameters Scale Selu Size
    Slice SliceTf SpaceBatch SqueezeParam StridedSliceParam TensorConvertInfo TfQuantizedConv2D TopKV2
    Transpose UnaryOp MomentsParam RNNParam BatchMatMulParam QuantizedFloatParam DepthSpaceParam
    EltwiseInt8 ReverseSequenceParam Extra Pool3D Convolution3D
    ELU DetectionPostProcessParam OneHotParam PadParam WhileParam IfParam RandomUniform LayerNorm
    TensorArray LSTMBlockCell GridSample LoopParam ImageProcessParam CumSum GroupNorm FmhaV2Param
    FmhcaParam AttentionParam StftParam LinearAttentionParam ShapeParam RoPEParam FusedLinearParam
""".split()  # noqa: SIM905


@dataclass
class UnknownParameter:
    """A parameter table that MNN 3.6.1 does not define. Its fields are not read, so it cannot be written."""

    number: int


class ForwardType(ByteEnum):
    CPU, METAL, CUDA, OPENCL, AUTO, NNAPI, OPENGLES, VULKAN = range(8)


class Usage(ByteEnum):
    INFERENCE, TRAIN, INFERENCE_STATIC = range(3)


class Op(Table):
    input_indexes: Ints = ()
    main: Annotated[Any, "union"] = None
    name: str = ""
    output_indexes: Ints = ()
    type: OpType = OpType.AbsVal
    default_dimention_format: DataFormat = DataFormat.NHWC
    external_path: str = ""


class View(Table):
    offset: int = 0
    stride: Ints = ()


class Region(Table):
    src: View | None = None
    dst: View | None = None
    size: Ints = ()
    origin: int = 0


class TensorDescribe(Table):
    blob: Blob | None = None
    index: int = 0
    name: str = ""
    regions: list[Region] = EMPTY
    quant_info: TensorQuantInfo | None = None


class RegionCommand(Table):
    op: Op | None = None
    steps: Ints = ()
    size: Ints = ()
    indexes: Ints = ()
    view: list[View] = EMPTY
    fuse: int = -1
    iter_indexes: Ints = ()


class LoopParam(Table):
    tensor_number: int = 0
    output_indexes: Ints = ()
    input_indexes: Ints = ()
    extra_tensor_infos: list[TensorDescribe] = EMPTY
    parallel: bool = True
    loop_number: int = 0
    commands: list[RegionCommand] = EMPTY
    init_command: list[RegionCommand] = EMPTY


class StringVec(Table):
    data: list[str] = EMPTY


class WhileParam(Table):
    cond_graph: str = ""
    body_graph: str = ""
    aliases_inputs: list[StringVec] = EMPTY
    aliases_outputs: list[str] = EMPTY
    aliases_updates: list[StringVec] = EMPTY


class IfParam(Table):
    then_graph: str = ""
    else_graph: str = ""
    aliases_inputs: list[StringVec] = EMPTY
    aliases_outputs: list[StringVec] = EMPTY


class SubGraphProto(Table):
    name: str = ""
    inputs: Ints = ()
    outputs: Ints = ()
    tensors: list[str] = EMPTY
    nodes: list[Op] = EMPTY
    extra_tensor_describe: list[TensorDescribe] = EMPTY


class ExtraInfo(Table):
    buffer: Int8Array = EMPTY
    name: str = ""
    version: str = ""


class Net(Table):
    biz_code: str = ""
    extra_tensor_describe: list[TensorDescribe] = EMPTY
    extra_info: ExtraInfo | None = None
    oplists: list[Op] = EMPTY
    output_name: list[str] = EMPTY
    prefer_forward_type: ForwardType = ForwardType.CPU
    source_type: NetSource = NetSource.CAFFE
    tensor_name: list[str] = EMPTY
    tensor_number: int = 0
    usage: Usage = Usage.INFERENCE
    subgraphs: list[SubGraphProto] = EMPTY
    mnn_uuid: str = ""
