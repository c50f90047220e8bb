"""Which nodes keep samples apart. Any not listed here is taken to mix them, which is safe but slower."""

from typing import Any

import torch
from torch import fx, nn

from ...format.schema import Axis, LayerNorm, Op
from ...ops import elementwise, movement
from ...support import sizes

RESHAPES = frozenset(
    {
        *(torch.reshape, torch.flatten, torch.squeeze, torch.unsqueeze),
        *(movement.reshape_keeping_zeros, movement.flatten_to_matrix, movement.squeeze, movement.unsqueeze),
    }
)
"""Targets that keep every element in its place in flat order."""

SELECTING_OPS = frozenset({"StridedSlice", "SliceTf", "Slice", "Unpack", "Gather", "GatherV2"})

# If one of these works along an axis, that axis's size shows it.
_SHOWN_BY_SIZE = SELECTING_OPS | {
    *(
        "BinaryOp",
        "UnaryOp",
        "Eltwise",
        "ReLU",
        "ReLU6",
        "ELU",
        "Selu",
        "Sigmoid",
        "TanH",
        "Threshold",
        "Select",
    ),
    *("Cast", "CastLike", "ZerosLike", "FloatToInt8", "Int8ToFloat", "EltwiseInt8", "Dequantize", "OneHot"),
    *(
        "Identity",
        "ConvertTensor",
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "ExpandDims",
        "Permute",
        "Transpose",
    ),
    *("Concat", "Pack", "Tile", "BroadcastTo", "Fill", "Padding", "Reduction", "MatMul", "BatchMatMul"),
    *("ArgMax", "ArgMin", "Input"),
}
# These take axis 0 as the batch.
_BATCH_FIRST = frozenset(
    {
        *("Convolution", "ConvolutionDepthwise", "Deconvolution", "DeconvolutionDepthwise", "InnerProduct"),
        *(
            "Convolution3D",
            "ConvTranspose3D",
            "ConvInt8",
            "DepthwiseConvInt8",
            "Pooling",
            "Pooling3D",
            "Dilation2D",
        ),
        *(
            "Interp",
            "Interp3D",
            "Resize",
            "DepthToSpace",
            "SpaceToDepth",
            "ImageProcess",
            "GridSample",
            "Crop",
        ),
        *("Scale", "PReLU", "LRN", "Normalize", "InstanceNorm", "BatchNorm", "GroupNorm", "CosineSimilarity"),
    }
)


def keeps_apart(node: fx.Node, module: Any, op: Op, axis: int, rank: int, operands: int) -> bool:
    """Whether a node that leaves the size of ``axis`` as it is also treats each position on it alone.

    ``operands`` counts its tensors that hold samples.
    """
    if isinstance(module, nn.Linear) or node.target in (sizes.contiguous, sizes.own_copy):
        return True
    if node.target in (movement.index, movement.assign, elementwise.reflow):
        return False
    if op.type.name in SELECTING_OPS:
        return operands == 1
    if op.type.name == "Softmax" and isinstance(op.main, Axis):
        return op.main.axis % rank != axis
    if op.type.name == "LayerNorm" and isinstance(op.main, LayerNorm):
        return axis < rank - 1 and (axis == 0 or op.main.group <= 1)
    return op.type.name in _SHOWN_BY_SIZE or (axis == 0 and op.type.name in _BATCH_FIRST)
