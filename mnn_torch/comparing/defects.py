"""The cases that the operator catalogue lists as broken in MNN 3.6.1, as tests on an op and its inputs."""

from collections.abc import Callable
from typing import Any

import torch

from ..format.blobs import blob_array
from .trace import Step

Test = Callable[[Any, Step], object]
"""Takes the op's parameter table and the step. One that reads a field which the op lacks does not apply."""


def _always(p: Any, s: Step) -> bool:
    return True


def _given(s: Step, position: int) -> list[Any]:
    """The numbers in an input, if it is there and constant."""
    known = s.inputs[position].const if position < len(s.inputs) else None
    return [] if known is None else known.flatten().tolist()


def _shape(s: Step, position: int = 0) -> torch.Size:
    return s.inputs[position].meta.shape


def _tagged(*layouts: str) -> Test:
    return lambda p, s: s.inputs[0].layout in layouts


def _binary(names: str, also: Test = _always) -> Test:
    return lambda p, s: p.op_type.name in names.split() and also(p, s)


def _int8(p: Any, s: Step) -> bool:
    return s.int8


def _floats(p: Any, s: Step) -> bool:
    return s.inputs[0].dtype.is_floating_point


def _batched(p: Any, s: Step) -> bool:
    return _shape(s)[0] > 1


def _crosses_nhwc(p: Any, s: Step) -> bool:
    return (s.inputs[0].layout == "NHWC") != (s.outputs[0].layout == "NHWC")


def _misplaces_blocks(p: Any, s: Step) -> bool:
    if len(s.inputs) == 3:
        blocks, leading = _given(s, 1), _given(s, 2)[::2]
    else:
        blocks, leading = (
            blob_array(p.block_shape).ravel().tolist(),
            blob_array(p.padding).ravel().tolist()[::2],
        )
    space = s.inputs[0] if s.op.type.name == "SpaceToBatchND" else s.outputs[0]
    if space.layout == "NHWC" and len(space.meta) > 1:
        return True
    if len(blocks) == len(leading) == 2:
        return bool(leading[0] % blocks[0]) or leading[1] != leading[0] // blocks[0] * blocks[1]
    return not (len(blocks) == 1 and space.meta.ndim == 3 and leading == [0])


def _steps_back(p: Any, s: Step) -> bool:
    return min(_given(s, 4 if p.from_type else 3), default=1) < 0


# The op types, the test, and what MNN does. The first row that applies counts.
_DEFECTS: dict[str, list[tuple[str, Test, str]]] = {
    "int8": [
        ("Pooling PoolInt8", lambda p, s: s.int8 and p.type.name == "MAXPOOL", "int8 max pooling takes negative codes for the largest"),
        ("BinaryOp", _binary("MINIMUM MAXIMUM", _int8), "int8 MINIMUM and MAXIMUM ignore the output's scale"),
        ("BinaryOp", _binary("LESS LESS_EQUAL GREATER GREATER_EQUAL EQUAL NOTEQUAL", _int8), "int8 comparisons write bytes into an int32 tensor"),
        ("BinaryOp", lambda p, s: s.int8 and p.activation_type, "a fused int8 ReLU clamps at code 0, not at the zero point"),
        ("Convolution ConvInt8 DepthwiseConvInt8", lambda p, s: s.int8 and p.symmetric_quan.nbits < 8, "with fewer than 8 bits it loses the bias or misreads the weights"),
        ("FloatToInt8 Int8ToFloat", lambda p, s: len(set(p.tensor_scale)) > 1 and _batched(p, s), "on a batch it mixes up the channels' scales"),
        ("QuantizedConcat", _always, "it copies the bytes, whatever their grids"),
    ],
    "elementwise": [
        ("BinaryOp", _binary("LESS EQUAL", _floats), "on x86, LESS and EQUAL compare the bits of floats as integers"),
        ("BinaryOp", _binary("DIV MAX_TEMP MIN_TEMP"), "it does not run DIV, MAX_TEMP or MIN_TEMP"),
        ("Eltwise", lambda p, s: _shape(s) != _shape(s, 1), "it reads stale memory past the end of the smaller operand"),
        ("Eltwise", lambda p, s: len(p.coeff), "it does not run with coefficients"),
    ],
    "layout": [
        ("ConvertTensor", lambda p, s: _crosses_nhwc(p, s) and len(_shape(s)) in (3, 5, 6), "at ranks 3, 5 and 6 it permutes the shape but not the data"),
        ("ConvertTensor", lambda p, s: _crosses_nhwc(p, s) and len(_shape(s)) == 1, "at rank 1 it gives an empty tensor"),
    ],
    "space": [
        ("SpaceToBatchND BatchToSpaceND", _misplaces_blocks, "it misplaces blocks with these margins, this batch or this number of axes"),
    ],
    "scale": [
        ("Scale", _tagged("NCHW", "NHWC"), "it assumes NC4HW4 storage"),
    ],
    "resize": [
        ("Resize", _tagged("NHWC"), "on NHWC it scales the width and the channels"),
        ("Interp", lambda p, s: s.inputs[0].layout == "NHWC" and s.inputs[1].dtype.is_floating_point, "on NHWC it takes the scales from the wrong entries"),
        ("Interp Interp3D", lambda p, s: len(_shape(s)) == 5, "several modes are wrong at rank 5"),
        ("Interp", lambda p, s: p.resize_type in (2, 3) and s.inputs[0].dtype == torch.int32, "it cannot blend integers"),
    ],
    "convolution": [
        ("Deconvolution Convolution3D ConvTranspose3D", lambda p, s: p.common.group > 1, "it ignores the groups"),
        ("Convolution", lambda p, s: p.common.group > 1 and len(s.inputs) > 1, "it ignores the groups when the weights are inputs"),
        ("ConvolutionDepthwise", lambda p, s: s.inputs[0].layout != "NHWC" and _shape(s)[1] < p.common.output_count, "it ignores a channel multiplier"),
        ("Convolution3D ConvTranspose3D", lambda p, s: p.common.pad_mode.name == "SAME", "it ignores SAME padding"),
        ("InnerProduct", _batched, "it adds the bias to the first row only"),
        ("PReLU", lambda p, s: len(p.slope) > 1 and s.inputs[0].layout != "NC4HW4", "it assumes NC4HW4 storage"),
        ("Dilation2D", _batched, "it pads every item but the first with zeros"),
        ("Im2Col Col2Im", lambda p, s: max(p.common.dilate_x, p.common.dilate_y) > 1, "it counts the patches without the dilation"),
    ],
    "pooling": [
        ("Pooling3D", _batched, "it fills only the first item of a batch"),
        ("Pooling", lambda p, s: len(s.op.output_indexes) > 1, "the positions of the maxima skip padded windows and assume packed channels"),
        ("PoolGrad", lambda p, s: p.type.name == "MAXPOOL", "it shifts the gradient by the padding"),
    ],
    "padding": [
        ("Padding", lambda p, s: max(_given(s, 1)) <= 0, "with no positive amount it copies the first elements instead of cropping"),
        ("Padding", lambda p, s: len(_shape(s)) > 3 and sum(map(bool, _given(s, 1))) > 3, "it fills the outer axes wrongly when more than three are involved"),
    ],
    "shapes": [
        ("StridedSlice", _steps_back, "it misreads most slices with a negative step"),
        ("StridedSlice", lambda p, s: p.ellipsis_mask and p.new_axis_mask, "it misplaces the axes with both an ellipsis and a new axis"),
        ("Flatten", lambda p, s: 0 < p.end_axis < len(_shape(s)) - 1, "it gives wrong sizes after endAxis"),
    ],
    "indexing": [
        ("Gather GatherV2", _tagged("NC4HW4"), "it gives garbage on NC4HW4"),
        ("ScatterNd ScatterElements", _binary("MAXIMUM MINIMUM"), "it ignores updates that combine by MAXIMUM or MINIMUM"),
        ("ScatterNd", lambda p, s: len(_shape(s)) != _shape(s)[-1] + 1, "it miscounts the size of a slice"),
        ("Where", lambda p, s: p is None, "without a parameter table it gives a row per element"),
        ("Reverse", lambda p, s: _given(s, 1)[0] < 0, "it reads outside the shape for a negative axis"),
    ],
    "reduction": [
        ("Reduction", lambda p, s: p.operation.name in ("ASUM", "SUMSQ"), "it does not run ASUM or SUMSQ"),
        ("Reduction", lambda p, s: 0 in _shape(s) or 0 in _shape(s, 1), "it writes one element for an empty input or list of axes"),
        ("ArgMin", _tagged("NC4HW4"), "on NC4HW4 it finds the largest"),
        ("ArgMax", _tagged("NC4HW4"), "Caffe's form scrambles most shapes"),
        ("ArgMax ArgMin", lambda p, s: not _floats(p, s), "it compares the bits of integers as floats"),
        ("TopKV2", _always, "it puts equal elements in another order"),
        ("Segment", _always, "it merges the segments after a gap in the ids"),
        ("Histogram", lambda p, s: s.inputs[0].dtype == torch.uint8, "it counts only the last value of each uint8 bin"),
    ],
    "normalization": [
        ("GroupNorm BatchNorm InstanceNorm Moments", _always, "it does not run this op on a CPU"),
        ("LayerNorm", lambda p, s: p.group > 1 and len(p.gamma), "it reads a grouped layer's weights per element"),
        ("LayerNorm", _tagged("NC4HW4"), "on NC4HW4 it writes only part of the output"),
        ("Normalize SpatialProduct", _tagged("NHWC"), "it reads NHWC data as NCHW"),
        ("Normalize", lambda p, s: p.channel_shared, "it reads past a shared scale"),
    ],
    "matrices": [
        ("EyeLike", lambda p, s: len(_shape(s)) > 3, "it fills only the first matrix"),
        ("Svd", _always, "its vectors may have the opposite signs, and only square matrices are right"),
    ],
    "recurrent": [
        ("RNNSequenceGRU", lambda p, s: p.is_bidirectional_rnn and p.keep_all_outputs, "it never writes the last state of the backward direction"),
    ],
    "control-flow": [
        ("TensorArrayConcat", lambda p, s: p.axis < 0, "it indexes shapes out of range for a negative axis"),
    ],
    "image-process": [
        ("ImageProcess", _always, "the graph op ignores the transform and every image but the first"),
    ],
}  # fmt: skip


def known_defect(step: Step) -> str | None:
    """What MNN gets wrong about this op with these inputs, and the page that says more."""
    for page, rows in _DEFECTS.items():
        for types, test, text in rows:
            try:
                if step.op.type.name in types.split() and test(step.op.main, step):
                    return f"a known defect of MNN: {text} (ops/{page}.md)"
            except (AttributeError, IndexError, ValueError):
                continue
    return None
