"""The cases that the operator catalogue lists as broken in MNN 3.6.1, by page."""

import torch

from ..format.decode import code_bits
from .conditions import (
    Test,
    always,
    batched,
    begins_early,
    binary,
    broadcasts_floats,
    crosses_nhwc,
    floats,
    given,
    gives_integers,
    has_odd_mask,
    int8,
    lacks_scales,
    mirrors_too_far,
    misplaces_blocks,
    pads_many_axes,
    reads_packed_bytes,
    scrambles_axes,
    shape,
    steps_back,
    tagged,
    transposes_a_vector,
)
from .recording import Step

_DROPPED = """EltwiseInt8 TfQuantizedConv2D QuantizedDepthwiseConv2D QuantizedAdd QuantizedAvgPool
QuantizedMaxPool QuantizedLogistic QuantizedSoftmax"""

# The op types, the test, and what MNN does. The first row that applies counts.
DEFECTS: dict[str, list[tuple[str, Test, str]]] = {
    "quantized": [
        ("Pooling PoolInt8", lambda p, s: s.int8 and p.type.name == "MAXPOOL",
         "int8 max pooling takes negative codes for the largest"),
        ("BinaryOp", binary("MINIMUM MAXIMUM", int8), "int8 MINIMUM and MAXIMUM ignore the output's scale"),
        ("BinaryOp", binary("LESS LESS_EQUAL GREATER GREATER_EQUAL EQUAL NOTEQUAL", int8),
         "int8 comparisons write bytes into an int32 tensor"),
        ("BinaryOp", lambda p, s: s.int8 and p.activation_type,
         "a fused int8 ReLU clamps at code 0, not at the zero point"),
        ("Convolution ConvInt8 DepthwiseConvInt8", lambda p, s: s.int8 and p.symmetric_quan.nbits < 8,
         "with fewer than 8 bits it loses the bias or misreads the weights"),
        ("FloatToInt8 Int8ToFloat", lambda p, s: len(set(p.tensor_scale)) > 1 and batched(p, s),
         "on a batch it mixes up the channels' scales"),
        ("Convolution ConvolutionDepthwise", lambda p, s: s.int8 and code_bits(p) == 4,
         "it misreads 4-bit weights in an int8 layer"),
        ("Convolution", lambda p, s: s.int8 and (p.common.group > 1 or not p.common.input_count),
         "its int8 kernel misreads the weights of a layer with groups, or with no count of inputs"),
        ("ConvInt8", lacks_scales, "with quanParameter and no annotations it divides 0 by 0"),
        ("Int8ToFloat", reads_packed_bytes,
         "ConvertTensor packs bytes in wider blocks of channels than this op reads them in"),
        ("Int8ToFloat", lambda p, s: s.inputs[0].const is not None,
         "it reads an int8 Const as the code plus 128"),
        (_DROPPED, always, "it no longer runs this op"),
        ("QuantizedConcat", always, "it copies the bytes, whatever their grids"),
    ],
    "elementwise": [
        ("BinaryOp", binary("LESS EQUAL", floats),
         "on x86, LESS and EQUAL compare the bits of floats as integers"),
        ("BinaryOp", binary("GREATER GREATER_EQUAL LESS_EQUAL NOTEQUAL", broadcasts_floats),
         "where a comparison broadcasts more than one number, it compares the bits of floats as integers"),
        ("BinaryOp", binary("DIV MAX_TEMP MIN_TEMP"), "it does not run DIV, MAX_TEMP or MIN_TEMP"),
        ("Eltwise", lambda p, s: shape(s) != shape(s, 1),
         "it reads stale memory past the end of the smaller operand"),
        ("Eltwise", lambda p, s: len(p.coeff), "it does not run with coefficients"),
        ("PReLU", lambda p, s: len(p.slope) > 1 and s.inputs[0].layout != "NC4HW4",
         "it assumes NC4HW4 storage"),
    ],
    "layout": [
        ("ConvertTensor", scrambles_axes, "at this rank it permutes the shape but not the data"),
        ("ConvertTensor", lambda p, s: crosses_nhwc(p, s) and len(shape(s)) == 1,
         "at rank 1 it gives an empty tensor"),
    ],
    "space": [
        ("SpaceToBatchND BatchToSpaceND", misplaces_blocks,
         "it misplaces blocks with these margins, this batch or this number of axes"),
    ],
    "channel_scale": [
        ("Scale", tagged("NCHW", "NHWC"), "it assumes NC4HW4 storage"),
    ],
    "resizing": [
        ("Resize", tagged("NHWC"), "on NHWC it scales the width and the channels"),
        ("Interp", lambda p, s: s.inputs[0].layout == "NHWC" and s.inputs[1].dtype.is_floating_point,
         "on NHWC it takes the scales from the wrong entries"),
        ("Interp", lambda p, s: len(shape(s)) == 3 and len(s.inputs) == 1,
         "it fails on scale fields at rank 3"),
        ("Interp Interp3D", lambda p, s: len(shape(s)) == 5, "several modes are wrong at rank 5"),
    ],
    "convolution": [
        ("Deconvolution Convolution3D ConvTranspose3D", lambda p, s: p.common.group > 1,
         "it ignores the groups"),
        ("Convolution", lambda p, s: p.common.group > 1 and len(s.inputs) > 1,
         "it ignores the groups when the weights are inputs"),
        ("ConvolutionDepthwise",
         lambda p, s: s.inputs[0].layout != "NHWC" and shape(s)[1] < p.common.output_count,
         "it ignores a channel multiplier"),
        ("Convolution3D ConvTranspose3D", lambda p, s: p.common.pad_mode.name == "SAME",
         "it ignores SAME padding"),
        ("DeconvolutionDepthwise", lambda p, s: any(p.common.pads[2:]), "it crashes with large end pads"),
        ("Deconvolution", lambda p, s: p.quan_parameter.has_scale_int,
         "it crashes on, or refuses, has_scaleInt"),
        ("Dilation2D", batched, "it pads every item but the first with zeros"),
        ("Im2Col Col2Im", lambda p, s: max(p.common.dilate_x, p.common.dilate_y) > 1,
         "it counts the patches without the dilation"),
    ],
    "pooling": [
        ("Pooling3D", batched, "it fills only the first item of a batch"),
        ("Pooling", lambda p, s: len(s.op.output_indexes) > 1,
         "the positions of the maxima skip padded windows and assume packed channels"),
        ("PoolGrad", lambda p, s: p.type.name == "MAXPOOL", "it shifts the gradient by the padding"),
    ],
    "padding": [
        ("Padding", lambda p, s: max(given(s, 1)) <= 0,
         "with no positive amount it copies the first elements instead of cropping"),
        ("Padding", mirrors_too_far, "it cannot mirror further than the axis is long"),
        ("Padding", pads_many_axes, "it fills the outer axes wrongly when more than three are involved"),
    ],
    "movement": [
        ("StridedSlice", lambda p, s: p.ellipsis_mask and p.new_axis_mask,
         "it misplaces the axes with both an ellipsis and a new axis"),
        ("StridedSlice", steps_back, "it misreads most slices with a negative step"),
        ("StridedSlice", begins_early, "it wraps around when a slice begins before the axis does"),
        ("Slice", lambda p, s: p.source_type.name == "CAFFE" and not p.slice_points,
         "it crashes on a Caffe Slice with no positions"),
        ("Flatten", lambda p, s: 0 < p.end_axis < len(shape(s)) - 1, "it gives wrong sizes after endAxis"),
    ],
    "indexing": [
        ("Gather GatherV2", tagged("NC4HW4"), "it gives garbage on NC4HW4"),
        ("ScatterNd ScatterElements", binary("MAXIMUM MINIMUM"),
         "it ignores updates that combine by MAXIMUM or MINIMUM"),
        ("ScatterNd ScatterElements", binary("ADD SUB MUL", gives_integers),
         "it combines the bits of integers as floats"),
        ("ScatterNd", lambda p, s: len(shape(s)) != shape(s)[-1] + 1, "it miscounts the size of a slice"),
    ],
    "selection": [
        ("Where", lambda p, s: p is None, "without a parameter table it gives a row per element"),
        ("ReverseSequence", lambda p, s: 0 in given(s, 1), "it fails on a length of 0"),
        ("Reverse", lambda p, s: given(s, 1)[0] < 0, "it reads outside the shape for a negative axis"),
    ],
    "reduction": [
        ("Moments", always, "it does not run Moments"),
        ("Reduction", lambda p, s: p.operation.name in ("ASUM", "SUMSQ"), "it does not run ASUM or SUMSQ"),
        ("Reduction", lambda p, s: 0 in shape(s) or 0 in shape(s, 1),
         "it writes one element for an empty input or list of axes"),
        ("Segment", always, "it merges the segments after a gap in the ids"),
        ("Histogram", lambda p, s: s.inputs[0].dtype == torch.uint8,
         "it counts only the last value of each uint8 bin"),
    ],
    "ranking": [
        ("ArgMin", tagged("NC4HW4"), "on NC4HW4 it finds the largest"),
        ("ArgMax", tagged("NC4HW4"), "Caffe's form scrambles most shapes"),
        ("ArgMax ArgMin", lambda p, s: not floats(p, s), "it compares the bits of integers as floats"),
        ("TopKV2", always, "it puts equal elements in another order"),
    ],
    "normalization": [
        ("GroupNorm BatchNorm InstanceNorm", always, "it does not run this op on a CPU"),
        ("LayerNorm", lambda p, s: p.group > 1 and len(p.gamma),
         "it reads a grouped layer's weights per element"),
        ("LayerNorm", tagged("NC4HW4"), "on NC4HW4 it writes only part of the output"),
        ("Normalize SpatialProduct", tagged("NHWC"), "it reads NHWC data as NCHW"),
        ("Normalize", lambda p, s: p.channel_shared, "it reads past a shared scale"),
    ],
    "matrices": [
        ("MatMul", transposes_a_vector, "it refuses a transposed vector"),
        ("InnerProduct", lambda p, s: p.quan_parameter is not None, "it reads no quantised weights"),
        ("InnerProduct", batched, "it adds the bias to the first row only"),
        ("EyeLike", lambda p, s: len(shape(s)) > 3, "it fills only the first matrix"),
        ("Svd", always,
         "its singular vectors may have the opposite signs, and only square matrices are right"),
    ],
    "recurrent": [
        ("LSTM", lambda p, s: len(s.inputs) == 5, "given h but not c, it reads a null tensor"),
        ("LSTMBlockCell", lambda p, s: p.use_peephole and p.cell_clip > 0,
         "it crashes with a clip and peepholes"),
        ("RNNSequenceGRU", lambda p, s: p.fw_gate_weight is not None,
         "it cannot run a GRU with its weights in the table"),
        ("RNNSequenceGRU", lambda p, s: p.is_bidirectional_rnn and p.keep_all_outputs,
         "it never writes the last state of the backward direction"),
    ],
    "tensor_array": [
        ("TensorArrayRead", lambda p, s: given(s, 1)[0] < 0,
         "for a negative index it reads with the first element's shape"),
        ("TensorArrayConcat", lambda p, s: p.axis < 0, "it indexes shapes out of range for a negative axis"),
    ],
    "strided": [
        ("While", lambda p, s: any(len(set(c.indexes)) < len(c.indexes) for c in p.commands),
         "where a command names one tensor twice, it uses the last offset for both"),
    ],
    "regions": [
        ("ROIPooling", tagged("NHWC"), "on NHWC it takes the height for the channels"),
        ("ROIAlign", tagged("NHWC"), "it crashes on NHWC"),
    ],
    "warp": [
        ("GridSample", tagged("NHWC"), "on NHWC it takes the height for the channels"),
        ("GridSample", lambda p, s: p.backward and len(shape(s)) == 5, "its backward form fails on a volume"),
    ],
    "detection": [
        ("DetectionOutput", lambda p, s: p.keep_top_k < 0, "it fails with a negative keepTopK"),
        ("DetectionPostProcess", lambda p, s: p.use_regular_nms, "it fails with useRegularNMS"),
        ("DetectionOutput DetectionPostProcess Proposal", batched, "it cannot take a batch"),
        ("DetectionPostProcess", always, "it leaves garbage in the rows that it does not fill"),
    ],
    "attention": [
        ("Attention", lambda p, s: p.kv_shared_layer_index >= 0, "it crashes on a shared cache"),
        ("Attention", batched, "it gives garbage on a batch"),
        ("Attention", lambda p, s: p.attn_scale, "it ignores attn_scale"),
        ("Attention", lambda p, s: len(s.inputs) == 3 and not p.kv_cache,
         "with no mask and no cache it masks the future anyway"),
        ("Attention", lambda p, s: not s.inputs[3].dtype.is_floating_point,
         "it reads the bits of an integer mask as floats"),
        ("Attention", has_odd_mask, "it misreads a mask for each head, or over more keys than queries"),
        ("Attention", lambda p, s: len(s.inputs) == 5 and not shape(s, 3), "with sinks it does not mask"),
    ],
    "image": [
        ("ImageProcess", always,
         "the graph op ignores the transform, and mishandles batches and most layouts"),
    ],
}  # fmt: skip


def known_defect(step: Step) -> str | None:
    """What MNN gets wrong about this op with these inputs, and the page that says more."""
    for page, rows in DEFECTS.items():
        for types, test, text in rows:
            try:
                if step.op.type.name in types.split() and test(step.op.main, step):
                    return f"a known defect of MNN: {text} (ops/{page}.md)"
            except (AttributeError, IndexError, ValueError):
                continue
    return None
