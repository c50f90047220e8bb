"""Graphs whose tensors have ``quantInfo``. Rows that ask for identical values pin MNN's order of roundings.

A float op must not write an annotated NC4HW4 output here: unpacking it for the test would round it.
"""

from dataclasses import replace

import numpy as np

from mnn_torch.format import schema
from mnn_torch.format.schema import BinaryOpOperation as Binary
from mnn_torch.format.schema import CoordinateTransformationMode as Ctm
from mnn_torch.format.schema import OpType, Pool, PoolType
from mnn_torch.format.schema import UnaryOpOperation as Unary
from mnn_torch.format.weights import conv_codes
from tests.cases.case import Case, floats
from tests.importer.quantized.records import annotated, common, float_bias

X, Y, OTHER = floats(2, 5, 7, 6), floats(2, 5, 7, 6, seed=1), floats(3, 5, 9, 8)
A, B, C = (0.0083, 5.0), (0.0171, -9.0), (0.0127, 3.0)
ONE_STEP = 0.01
TABLE = np.round(np.tanh((np.arange(-127, 128) - A[1]) * A[0]) / B[0] + B[1]).astype(np.int8)


def row(kind, table, label="", grids=(A, B), operands=(X,), layout="NC4HW4", full=False, **options):
    options = {"tolerance": 0, "straight_through": True, "parity_only": not full} | options
    label = "-".join(filter(None, ("annotated", label)))
    return Case(kind, table, operands, layout, label=label, net_fields=annotated(*grids), **options)


def chain(*steps):
    def build(graph, x):
        for kind, table in steps:
            x = graph.op(kind, table, x)
        return x

    return build


def binary(operation, label="", operands=(X, Y), activation=0, **options):
    table = schema.BinaryOp(op_type=operation, activation_type=activation)
    grids = options.pop("grids", (A, C, B))
    return row(OpType.BinaryOp, table, f"{operation.name}{label}", grids, operands, **options)


def interp(kind, ctm=Ctm.HalfPixels, grids=(A, B), **options):
    table = schema.Interp(resize_type=kind, output_height=11, output_width=13, ctm=ctm)
    return row(OpType.Interp, table, f"{kind}-{ctm.name}", grids, **options)


def mean(*axes):
    return OpType.Reduction, schema.ReductionParam(operation=schema.ReductionType.MEAN, dim=axes)


def four_bits(x):
    """MNN's x86 kernels cannot read 4-bit weights, so it gets the same integers in 8 bits."""
    codes = conv_codes(NARROW)
    wide = replace(NARROW.quan_parameter, type=4, buffer=codes.q)
    return row(OpType.Convolution, replace(NARROW, quan_parameter=wide)).expected()


def joined(graph, x, y):
    left, right = (graph.op(*CONV, item) for item in (x, y))
    return graph.op(*CONV10, graph.op(OpType.Concat, schema.Axis(axis=1), left, right))


def maximum(x, y):
    """MNN's kernel forgets the output's scale."""
    x, y = (np.round(item / grid[0]) * grid[0] for item, grid in ((x, A), (y, C)))
    return np.round(np.maximum(x, y) / B[0]) * B[0]


CONV = OpType.Convolution, float_bias(common(5, 5))
NARROW = float_bias(common(5, 6), 4)
CONV10 = OpType.Convolution, float_bias(common(10, 3, 1))
RELU, CLIP = (OpType.ReLU, schema.Relu()), (OpType.ReLU6, schema.Relu6(min_value=-0.3, max_value=0.4))
AVERAGE = OpType.Pooling, Pool(type=PoolType.AVEPOOL, kernel_x=3, kernel_y=3, stride_x=2, stride_y=2)
SWAP = OpType.Permute, schema.Permute(dims=(0, 1, 3, 2))
FLOAT = OpType.UnaryOp, schema.UnaryOp(op_type=Unary.SQUARE)
SCALE = schema.Scale(channels=5, scale_data=floats(5) * 2, bias_data=floats(5, seed=1) / 2)
NORM = schema.LayerNorm(axis=(3,), epsilon=1e-5, gamma=floats(6), beta=floats(6, seed=1))
CASES = [
    row(*CONV, full=True, resized=[OTHER]),
    row(OpType.Convolution, float_bias(common(5, 9, 1, relu=True)), "relu"),
    row(
        OpType.Convolution,
        float_bias(common(5, 6, relu6=True, stride_x=2)),
        "relu6",
        ((0.1, 5), (0.09, -9)),
        [X * 12],
    ),
    row(*CONV, "nchw", layout="NCHW"),
    row(OpType.Convolution, float_bias(common(5, 6), symmetric=False), "offsets", tolerance=2 * ONE_STEP),
    row(OpType.Convolution, NARROW, "4-bit", reference=four_bits),
    row(*CONV, "float-output", (A, None), tolerance=1e-5),
    row(OpType.ConvInt8, float_bias(common(5, 6), scales=(A[0], B[0]))),
    row(OpType.ConvolutionDepthwise, float_bias(common(5, 5, group=5, relu=True)), full=True),
    binary(Binary.ADD),
    binary(Binary.ADD, "-halves", grids=((2**-7, 5), (2**-6, 3), (2**-5, -9)), full=True),
    binary(Binary.ADD, "-relu", activation=1, grids=(A, C, (B[0], 0))),
    binary(Binary.SUB),
    binary(Binary.SquaredDifference),
    binary(Binary.REALDIV, operands=(X, abs(Y) + 0.5)),
    binary(Binary.MAXIMUM, reference=maximum, tolerance=1e-6),
    binary(Binary.MUL, "-broadcast", (X, floats(2, 5, 1, 1))),
    binary(Binary.MUL, "-loop", (X, floats(2, 5, 1, 1)), layout="NCHW"),
    binary(Binary.MUL, "-float-broadcast", (X, floats(2, 5, 1, 1)), grids=(A, C)),
    row(OpType.Eltwise, schema.Eltwise(type=schema.EltwiseType.SUM), "", (A, C, B), (X, Y), "NCHW"),
    row(OpType.UnaryOp, schema.UnaryOp(op_type=Unary.TANH, table_int8=TABLE), "table", full=True),
    *(row(OpType.UnaryOp, schema.UnaryOp(op_type=f), f.name) for f in (Unary.ABS, Unary.NEG, Unary.SIGN)),
    row(OpType.UnaryOp, schema.UnaryOp(op_type=Unary.SIGMOID), "float", layout="NCHW", tolerance=1e-5),
    row(OpType.Scale, SCALE, full=True),
    row(OpType.PReLU, schema.PRelu(slope_count=5, slope=floats(5))),
    row(OpType.Softmax, schema.Axis(axis=1), grids=(A, (1 / 256, -128.0)), layout="NCHW"),
    row(OpType.LayerNorm, NORM, layout="NCHW"),
    interp(1),
    interp(2, full=True, resized=[OTHER]),
    interp(2, Ctm.AlignCorners, (A, None)),
    interp(3, tolerance=ONE_STEP),
    interp(4),
    row(OpType.Resize, schema.Resize(x_scale=1.5, y_scale=2.0)),
    row(*AVERAGE, "same-grid", (A, A)),
    row(OpType.Pooling, chain(AVERAGE, FLOAT), "other-grid", tolerance=1e-6),
    row(OpType.Pooling3D, schema.Pool3D(type=PoolType.AVEPOOL, is_global=True), "global", (None, B)),
    row(*RELU, "spread", (A, None), [floats(2, 8, 4, 3)]),
    row(*RELU, "own-grid", (A, A), layout="NCHW"),
    row(*SWAP, "spread", (A, None)),
    row(*SWAP, "other-grid", layout="NCHW"),
    row(*mean(2), "one-axis", layout="NCHW", tolerance=1e-6),
    row(*mean(2, 3), "two-axes", layout="NCHW"),
    row(OpType.ReLU6, chain(CLIP, AVERAGE, CONV), "forward", (A, None, None, B)),
    row(OpType.Permute, chain(CONV, SWAP, CLIP, CONV), "backward", (A, None, None, B, C)),
    row(OpType.Permute, chain(SWAP, SWAP, CONV), "fused", (A, B, None, C)),
    row(OpType.Concat, joined, "backward", (A, A, None, None, B, C), (X, Y)),
    row(OpType.Concat, joined, "mixed", (A, A, B, C, A, C), (X, Y)),
]
