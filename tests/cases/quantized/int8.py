"""The explicit int8 ops."""

import numpy as np
import torch
import torch.nn.functional as F

from mnn_torch.format import schema
from mnn_torch.format.schema import OpType, PadMode, Pool, PoolPadType, PoolType
from mnn_torch.format.weights import conv_weight
from tests.cases.case import Case, const, floats, ints
from tests.importer.quantized.records import between_casts, cast, common, float_bias, integer_bias

IMAGE, OTHER = floats(2, 5, 7, 6, low=-1.5, high=1.5), floats(3, 5, 9, 8)
SCALES = floats(5, low=50, high=120)
CODES = ints(2, 5, 3, 4, low=-127, high=128, dtype=np.int8)


def row(kind, build, label="", operands=(IMAGE,), layout="NC4HW4", tolerance=0, **options):
    return Case(
        kind, build, operands, layout, label=label, tolerance=tolerance, straight_through=True, **options
    )


def layer(kind, table, label="", zeros=(0, 0), **options):
    return row(kind, between_casts(kind, table, zeros), label, **options)


def variant(*args, **options):
    return layer(*args, parity_only=True, **options)


def round_trip(there, back):
    return lambda graph, x: graph.op(OpType.Int8ToFloat, back, graph.op(OpType.FloatToInt8, there, x))


def torch_codes(x, scale, zero=0):
    rounded = torch.fake_quantize_per_tensor_affine(torch.tensor(x), scale, zero, -128, 127)
    return (rounded / scale + zero).round().char()


def torch_convolution(p, zeros):
    """What :func:`layer` means for a layer in real units, from torch's own fake quantisation."""
    c, quan = p.common, p.quan_parameter
    weight = torch.tensor(conv_weight(p)).view(c.output_count, -1, 3, 3)

    def reference(x):
        x = (torch_codes(x, 1 / 90, zeros[0]).float() - zeros[0]) * quan.scale_in
        y = F.conv2d(x, weight, torch.tensor(p.bias), padding=1, groups=c.group)
        return (torch_codes(y.numpy(), quan.scale_out, zeros[1]).float() - zeros[1]).numpy() * 0.02

    return reference


def real_units(kind, c, label, zeros=(5, -9), **options):
    p = float_bias(c, scales=(0.011, 0.017), zero_point=zeros[0], output_zero_point=zeros[1])
    exact = kind == OpType.DepthwiseConvInt8  # MNN's dense kernel divides by 0 without annotations.
    reference = None if exact else torch_convolution(p, zeros)
    return layer(kind, p, label, zeros, reference=reference, tolerance=0 if exact else 0.01, **options)


def seven_bits(x):
    """MNN's x86 kernel for 7 bits loses the bias, so its 8-bit kernel is the reference."""
    return variant(OpType.ConvInt8, integer_bias(common(5, 6), 63, clamp_min=-63, clamp_max=63)).expected()


def eltwise(graph, x, y):
    table = schema.EltwiseInt8(
        input_quan0=cast(*1 / SCALES), input_quan1=cast(*0.5 / SCALES), output_quan=cast(*SCALES * 0.8)
    )
    return graph.op(OpType.Int8ToFloat, cast(1.0), graph.op(OpType.EltwiseInt8, table, x, y))


def torch_sum(x, y):
    scales, zeros = torch.tensor(1 / SCALES), torch.zeros(5, dtype=torch.int32)
    total = (torch.tensor(x) + 0.5 * torch.tensor(y)) * scales.view(-1, 1, 1)
    rounded = torch.fake_quantize_per_channel_affine(total, scales / 0.8, zeros, 1, -127, 127)
    return (rounded / (scales / 0.8).view(-1, 1, 1)).numpy()


def dynamic(graph, x):
    codes, scale, zero = graph.op(OpType.DynamicQuant, None, x, outputs=3)
    return graph.op(OpType.Int8ToFloat, cast(1.0), codes), scale, zero


def moved(graph, x):
    codes = graph.op(OpType.FloatToInt8, cast(90.0), x)
    codes = graph.op(OpType.Concat, schema.Axis(axis=1), codes, codes)
    codes = graph.op(OpType.Permute, schema.Permute(dims=(0, 1, 3, 2)), codes)
    return graph.op(OpType.Int8ToFloat, cast(0.02), codes)


def stored_weight(graph, x, weight):
    return graph.op(OpType.BinaryOp, schema.BinaryOp(), x, graph.op(OpType.Int8ToFloat, cast(0.02), weight))


def pool(kind, **fields):
    return Pool(type=kind, **{"kernel_x": 3, "kernel_y": 3, "stride_x": 2, "stride_y": 2} | fields)


def torch_max_pool(x):
    return F.max_pool2d(torch_codes(x, 1 / 90).float(), 3, 2, ceil_mode=True).numpy() * np.float32(0.02)


def pool_int8(graph, x):
    return graph.op(OpType(-516), pool(PoolType.MAXPOOL), x)


ZEROS = {"zero_point": 7, "output_zero_point": -11}
SAME = {"pad_x": 0, "pad_y": 0, "pad_mode": PadMode.SAME, "stride_x": 2, "stride_y": 2}
CASES = [
    row(OpType.FloatToInt8, round_trip(cast(*SCALES), cast(*1 / SCALES)), operands=[IMAGE[:1]]),
    row(
        OpType.FloatToInt8,
        round_trip(cast(90.0, zero_point=9, clamp_min=-60, clamp_max=100), cast(0.01, zero_point=9)),
        "clamped",
        layout="NCHW",
        resized=[OTHER],
    ),
    row(
        OpType.FloatToInt8,
        round_trip(cast(2.0, floatzeros=np.float32([3])), cast(0.5, floatzeros=np.float32([3]))),
        "halves",
        [np.arange(-24, 24, dtype=np.float32).reshape(2, 2, 3, 4) / 4],
        "NHWC",
        parity_only=True,
    ),
    # On x86 MNN's bytes are the codes plus 128, which shows wherever an int8 tensor enters or leaves.
    row(
        OpType.FloatToInt8,
        cast(90.0),
        "int8-output",
        reference=lambda x: torch_codes(x, 1 / 90).numpy(),
        no_gradient=True,
    ),
    row(
        OpType.Int8ToFloat, cast(0.5, zero_point=3), "int8-input", [CODES], reference=lambda x: (x - 3.0) / 2
    ),
    row(
        OpType.Int8ToFloat,
        cast(0.5, zero_point=3),
        "uint8-input",
        [CODES.view(np.uint8)[0, 0, 0]],
        "NCHW",
        parity_only=True,
    ),
    row(
        OpType.Int8ToFloat,
        stored_weight,
        "stored",
        [floats(2, 5, 3, 4), const(CODES)],
        "NCHW",
        1e-6,
        reference=lambda x, weight: x + weight * 0.02,
    ),
    layer(OpType.ConvInt8, integer_bias(common(5, 6, relu=True)), resized=[OTHER]),
    variant(OpType.ConvInt8, integer_bias(common(5, 6, **SAME), **ZEROS), "zero-points", (7, -11)),
    variant(OpType.ConvInt8, integer_bias(common(5, 9, 1, relu6=True), **ZEROS), "relu6", (7, -11)),
    variant(OpType.ConvInt8, integer_bias(common(5, 6, dilate_x=2), clamp_min=-20, clamp_max=30), "clamped"),
    variant(
        OpType.ConvInt8,
        integer_bias(common(5, 6), 63, nbits=7, clamp_min=-63, clamp_max=63),
        "7-bit",
        reference=seven_bits,
    ),
    real_units(OpType.ConvInt8, common(5, 6), "real-units"),
    layer(OpType.DepthwiseConvInt8, integer_bias(common(5, 5, group=5, relu=True)), resized=[OTHER]),
    variant(
        OpType.DepthwiseConvInt8, integer_bias(common(5, 5, group=5, **SAME), **ZEROS), "zeros", (7, -11)
    ),
    real_units(OpType.DepthwiseConvInt8, common(5, 5, group=5), "real-units", parity_only=True),
    layer(
        OpType.Pooling, pool(PoolType.AVEPOOL, pad_x=1, pad_y=1, ceil_model=False), "int8", resized=[OTHER]
    ),
    variant(OpType.Pooling, pool(PoolType.AVEPOOL, pad_type=PoolPadType.SAME), "int8-same"),
    variant(OpType.Pooling, Pool(type=PoolType.AVEPOOL, is_global=True), "int8-global"),
    variant(OpType.Pooling, pool(PoolType.MAXPOOL), "int8-max", operands=[abs(IMAGE)]),
    # MNN's x86 kernel takes any negative code for larger than a positive one.
    variant(OpType.Pooling, pool(PoolType.MAXPOOL), "int8-max-signed", reference=torch_max_pool),
    variant(OpType.ReLU, schema.Relu(), "int8", operands=[floats(2, 8, 4, 3)]),
    variant(OpType.Interp, schema.Interp(resize_type=2, output_height=10, output_width=11), "int8"),
    row(OpType.Concat, moved, "int8", operands=[floats(2, 8, 4, 3)]),
    row(OpType.EltwiseInt8, eltwise, "", [CODES, CODES[::-1].copy()], tolerance=0.008, reference=torch_sum),
    row(
        OpType.DynamicQuant,
        dynamic,
        layout="NCHW",
        operands=[floats(2, 4, 6, high=3)],
        resized=[floats(3, 8, 5)],
    ),
    row(
        OpType(-516),
        pool_int8,
        operands=[CODES],
        reference=lambda x: F.max_pool2d(torch.tensor(x).float(), 3, 2, ceil_mode=True).char().numpy(),
    ),
]
