"""The number of each operator."""

from .record import OpenEnum

RETIRED_OPS = {
    57: "QuantizedMatMul",
    59: "QuantizedRelu",
    60: "QuantizedRelu6",
    155: "QuantizeLinear",
    156: "DequantizeLinear",
    262: "Relu6Grad",
    516: "PoolInt8",
}
"""Ops that MNN has dropped. Their numbers have new owners, so they are read as ``OpType(-number)``."""


class OpType(OpenEnum):
    @classmethod
    def _name_of(cls, value: int) -> str:
        return RETIRED_OPS.get(-value) or super()._name_of(value)

    AbsVal, QuantizedAdd, ArgMax, AsString, InstanceNorm, BatchToSpaceND, Copy, BinaryOp = range(8)
    Bnll, Cast, Concat, Const, Convolution, ConvolutionDepthwise, Crop, CropAndResize = range(8, 16)
    ImageProcess, Deconvolution, DeconvolutionDepthwise, Dequantize, DetectionOutput = range(16, 21)
    Dropout, Eltwise, ELU, Unique, Exp, ExpandDims, Fill, Flatten, Im2Col, Gather = range(21, 31)
    GatherV2, Im2Seq, InnerProduct, Input, Interp, Log, LRN, LSTM, MatMul, MoE = range(31, 41)
    NonMaxSuppression, NonMaxSuppressionV2, Normalize, Pack, Padding, Permute, Pooling = range(41, 48)
    Power, PReLU, PriorBox, Proposal, QuantizedAvgPool, QuantizedBiasAdd, QuantizedConcat = range(48, 55)
    QuantizedDepthwiseConv2D, QuantizedLogistic, RasterAndInterpolate, QuantizedMaxPool = range(55, 59)
    Texture, RasterDiff, QuantizedReshape, QuantizedSoftmax, QuantizeMaxMin, QuantizeV2 = range(59, 65)
    Range, Rank, ReduceJoin, Reduction, ReLU, ReLU6, RequantizationRange, Requantize = range(65, 73)
    Reshape, Resize, RNN, ROIPooling, Scale, Selu, Seq2Out, Shape, Sigmoid, Size, Slice = range(73, 84)
    SliceTf, Softmax, SpaceToBatchND, SpatialProduct, Col2Im, Segment, Squeeze = range(84, 91)
    StridedSlice, CastLike, StringSplit, StringToNumber, TanH, TfQuantizedConv2D = range(91, 97)
    Threshold, Tile, TopKV2, Transpose, UnaryOp, Unpack, Where, Moments, RNNSequenceGRU = range(97, 106)
    BatchMatMul, Unsqueeze, CosineSimilarity, DepthToSpace, SpaceToDepth, ReverseSequence = range(106, 112)
    Pooling3D, Convolution3D, MatrixBandPart, GatherND, DetectionPostProcess = range(112, 117)
    UnravelIndex, ScatterNd, OneHot, BroadcastTo, Dilation2D, Interp3D = range(117, 123)

    Raster, ConvertTensor, ArgMin, LinSpace, RandomUniform, TensorArray, TensorArraySize = range(128, 135)
    TensorArrayRead, TensorArrayWrite, TensorArrayGather, TensorArrayScatter = range(135, 139)
    TensorArraySplit, TensorArrayConcat, LSTMBlockCell, Reverse, ROIAlign, RandomNormal = range(139, 145)
    TensorArrayInsert, TensorArrayErase, EyeLike, CumSum, Det, CumProd, ScatterElements = range(145, 152)
    GatherElements, Svd, Histogram, DynamicQuant, Stft = range(152, 157)

    Plugin, Select, ZerosLike, Broastcast, SetDiff1D, ReluGrad, Identity, PoolGrad = range(256, 264)
    SoftmaxGrad, Conv2DBackPropFilter, TrainableParam, BatchNorm, ConvTranspose3D, ZeroGrad = range(264, 270)

    Attention, FmhaV2, Fmhca, SeqLen2Spatial, SplitGeLU, GroupNorm, LinearAttention, RoPE = range(299, 307)
    FusedLinear, GatedRMSNorm = range(307, 309)  # After 3.6.1.

    Extra, ConvInt8, Int8ToFloat, DepthwiseConvInt8 = range(512, 516)
    FloatToInt8, EltwiseInt8 = range(517, 519)

    While, If = range(600, 602)
    LayerNorm, GridSample = range(603, 605)
