"""What kind of work each op does: the one table that passes, batching, int8 and editing consult."""

from enum import Flag, auto

from ..format.schema import OpType


class Trait(Flag):
    NONE = 0

    ELEMENTWISE = auto()
    """Each result comes from the same position of its inputs, once they are broadcast."""
    BROADCASTS = auto()
    """It is elementwise over several inputs."""
    KEEPS_WIDTH = auto()
    """It computes a result with as many channels as its first input, in the same order."""
    BATCH_FIRST = auto()
    """It takes axis 0 as the batch, and treats each sample alone."""
    BY_CHANNEL = auto()
    """Each result comes from one element and the numbers of its channel."""
    SHOWN_BY_SIZE = auto()
    """It treats each position on an axis alone, unless the size of that axis changes."""

    MOVES = auto()
    """It only copies elements, or fills with a constant."""
    VIEW = auto()
    """MNN runs it as a view of its input, which is copied only where a kernel needs it."""
    RESHAPES = auto()
    """Every element keeps its place in flat order."""
    JOINS = auto()
    """It copies from all of its inputs, and not only from the first."""
    SELECTS = auto()
    """It takes a part of its first input."""

    CONVOLVES = auto()
    DEPTHWISE = auto()
    """It has one group for each channel, whatever its table says."""
    TRANSPOSED = auto()
    """It applies its filters once for each input pixel, and not for each output pixel."""

    SHARES_GRID = auto()
    """It computes, yet MNN hands an int8 grid from its input to its output or back."""
    SHAPE_ONLY = auto()
    """MNN reads the shapes of its inputs and none of their elements."""
    STORED = auto()
    """Its result is in the file."""
    RANDOM = auto()


_SIZED = Trait.SHOWN_BY_SIZE
_POINTWISE = Trait.ELEMENTWISE | Trait.KEEPS_WIDTH | _SIZED
_VIEW = Trait.MOVES | Trait.VIEW
_PER_CHANNEL = Trait.BATCH_FIRST | Trait.KEEPS_WIDTH
_CONVOLUTION = Trait.CONVOLVES | Trait.BATCH_FIRST

_ROWS = {
    _POINTWISE: """UnaryOp Sigmoid TanH ELU Selu Threshold Cast CastLike FloatToInt8 Int8ToFloat Dequantize
        QuantizedLogistic""",
    _POINTWISE | Trait.SHARES_GRID: "ReLU ReLU6",
    _POINTWISE | Trait.BROADCASTS: "BinaryOp Eltwise Select EltwiseInt8 QuantizedAdd",
    _POINTWISE | Trait.SHAPE_ONLY: "ZerosLike",
    Trait.KEEPS_WIDTH: "Softmax QuantizedSoftmax LayerNorm CumSum CumProd ZeroGrad",
    _PER_CHANNEL | Trait.BY_CHANNEL: "Scale PReLU BatchNorm",
    _PER_CHANNEL: """InstanceNorm GroupNorm Normalize LRN Interp3D GridSample PoolInt8
        QuantizedAvgPool QuantizedMaxPool""",
    _PER_CHANNEL | Trait.SHARES_GRID: "Pooling Pooling3D Interp Resize",
    Trait.BATCH_FIRST: "InnerProduct Dilation2D ImageProcess CosineSimilarity",
    _CONVOLUTION: "Convolution Convolution3D ConvInt8 TfQuantizedConv2D",
    _CONVOLUTION | Trait.DEPTHWISE: "ConvolutionDepthwise DepthwiseConvInt8 QuantizedDepthwiseConv2D",
    _CONVOLUTION | Trait.TRANSPOSED: "Deconvolution ConvTranspose3D",
    _CONVOLUTION | Trait.TRANSPOSED | Trait.DEPTHWISE: "DeconvolutionDepthwise",
    _VIEW | _SIZED | Trait.RESHAPES: "Reshape QuantizedReshape Flatten Squeeze Unsqueeze ExpandDims",
    _VIEW | _SIZED | Trait.RESHAPES | Trait.JOINS: "Identity",
    _VIEW | _SIZED | Trait.JOINS: "Concat Pack",
    _VIEW | _SIZED | Trait.SELECTS: "Slice SliceTf StridedSlice Unpack",
    _VIEW | _SIZED: "ConvertTensor Permute Transpose Tile BroadcastTo Padding",
    _VIEW | Trait.BATCH_FIRST: "Crop DepthToSpace SpaceToDepth",
    _VIEW | Trait.JOINS: "Raster",
    _VIEW: "BatchToSpaceND SpaceToBatchND Im2Col Reverse ReverseSequence",
    Trait.MOVES | _SIZED | Trait.SELECTS: "Gather GatherV2",
    Trait.MOVES: "GatherND GatherElements",
    _SIZED: "Input Fill OneHot Reduction MatMul BatchMatMul ArgMax ArgMin",
    Trait.SHARES_GRID: "CropAndResize ROIPooling",
    Trait.SHAPE_ONLY: "Shape Size Rank PriorBox",
    Trait.STORED: "Const TrainableParam",
    Trait.RANDOM: "RandomUniform RandomNormal",
    Trait.NONE: """Attention RoPE LinearAttention If While MoE LSTM RNN RNNSequenceGRU LSTMBlockCell
        TensorArray TensorArraySize TensorArrayRead TensorArrayWrite TensorArrayInsert TensorArrayErase
        TensorArrayGather TensorArrayScatter TensorArraySplit TensorArrayConcat
        MatrixBandPart EyeLike Det Svd Col2Im Conv2DBackPropFilter PoolGrad SpatialProduct
        DetectionOutput DetectionPostProcess Proposal NonMaxSuppressionV2 ROIAlign
        LinSpace Range ScatterNd ScatterElements Where Unique SetDiff1D UnravelIndex
        Moments Segment Histogram TopKV2 Stft DynamicQuant QuantizedConcat""",
}

TRAITS: dict[str, Trait] = {name: row for row, names in _ROWS.items() for name in names.split()}
"""By the name of the op type. Every op that can be imported has a row."""


def has(kind: OpType | str, trait: Trait) -> bool:
    """Whether an op type has ``trait`` or, given several joined by ``|``, any of them.

    An op that a plug-in registers has none, which is always safe.

    >>> has(OpType.TanH, Trait.ELEMENTWISE), has("Softmax", Trait.ELEMENTWISE | Trait.MOVES)
    (True, False)
    """
    # An import asks several times for each op, and a flag's own operators take ten calls.
    return bool(TRAITS.get(getattr(kind, "_name_", kind), Trait.NONE)._value_ & trait._value_)  # type: ignore[arg-type]
