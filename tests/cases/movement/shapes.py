import numpy as np

from mnn_torch.format.schema import (
    Axis,
    BinaryOp,
    CastParam,
    DataFormat,
    DataType,
    ExpandDims,
    Flatten,
    OpType,
    PackParam,
    Permute,
    QuantizedReshape,
    Reshape,
    ShapeParam,
    SqueezeParam,
    UnaryOp,
)
from mnn_torch.format.schema import BinaryOpOperation as Binary
from mnn_torch.format.schema import UnaryOpOperation as Unary
from mnn_torch.format.weights import make_blob
from tests.cases.case import UNTRACEABLE, Case, const, floats, ints

LAYOUTS = ("NCHW", "NHWC", "NC4HW4")
X, LARGER = floats(2, 3, 4, 5), floats(3, 3, 6, 7)
THIN = floats(2, 1, 4, 1)


def row(op, table, operands, layout="NCHW", **options):
    return Case(op, table, operands, layout, tolerance=0, **options)


def shape_of(graph, x):
    return graph.op(OpType.Shape, None, x, default_dimention_format=DataFormat.NCHW)


def binary(graph, operation, x, y):
    return graph.op(OpType.BinaryOp, BinaryOp(op_type=operation), x, y)


def fill_at_scaled_size(graph, x):
    """floor(size * 0.7) in float32, as exporters write an upsample: 10 gives 7, where float64 gives 6."""
    sizes = graph.op(OpType.Cast, CastParam(dst_t=DataType.DT_FLOAT), shape_of(graph, x))
    scaled = binary(graph, Binary.MUL, sizes, graph.const([1.0, 0.7]))
    whole = graph.op(OpType.UnaryOp, UnaryOp(op_type=Unary.FLOOR), scaled)
    shape = graph.op(OpType.Cast, CastParam(dst_t=DataType.DT_INT32), whole)
    return graph.op(OpType.Fill, None, shape, graph.const(1.5))


def fold_pairs(graph, x):
    """(a, b, c, d) to (a * b, c / 2, -1), with every step done on the shape tensor."""
    a, b, c, _ = graph.op(OpType.Unpack, Axis(axis=0), shape_of(graph, x), outputs=4)
    sizes = binary(graph, Binary.MUL, a, b), binary(graph, Binary.REALDIV, c, graph.const(2)), graph.const(-1)
    return graph.op(OpType.Reshape, Reshape(), x, graph.op(OpType.Pack, PackParam(axis=0), *sizes))


def positions(graph, x):
    count = graph.op(OpType.Size, None, x)
    return graph.op(OpType.Range, None, graph.const(1), count, graph.const(3))


def plus_trainable(graph, x):
    return binary(
        graph, Binary.ADD, x, graph.op(OpType.TrainableParam, make_blob(np.ones((1, 1), np.float32)))
    )


def nhwc_shape(graph, x):
    return graph.op(OpType.Shape, None, x, default_dimention_format=DataFormat.NHWC)


CASES = [
    row(OpType.Identity, None, [X]),
    row(OpType.TrainableParam, plus_trainable, [X]),
    row(
        OpType.Const,
        lambda graph, x, c: binary(graph, Binary.ADD, x, c),
        [X, const(X * 2, "NC4HW4")],
        "NC4HW4",
    ),
    row(OpType.Shape, None, [X], resized=[LARGER], no_gradient=True),
    row(OpType.Shape, nhwc_shape, [X], "NC4HW4", label="as-NHWC", parity_only=True),
    row(OpType.Shape, nhwc_shape, [X[0]], "NC4HW4", label="rank3-as-NHWC", parity_only=True),
    row(
        OpType.Shape,
        ShapeParam(has_start=True, start=1, has_end=True, end=-1),
        [X],
        label="part",
        parity_only=True,
    ),
    row(OpType.Rank, None, [X], no_gradient=True),
    row(OpType.Size, None, [X], resized=[LARGER], no_gradient=True),
    row(OpType.Reshape, Reshape(dims=(0, -1, 3)), [X], label="stored", resized=[LARGER]),
    row(OpType.Reshape, Reshape(), [X, const([0, 0, -1])], "NC4HW4", label="const", parity_only=True),
    row(
        OpType.Reshape,
        Reshape(),
        [X, np.array([0, -1, 5])],
        label="given",
        data_dependent=True,
        gaps=UNTRACEABLE,
    ),
    row(OpType.Reshape, fold_pairs, [X], label="from-sizes", resized=[LARGER]),
    *(
        row(
            OpType.Reshape,
            Reshape(dims=dims, dim_type=DataFormat.NHWC),
            [X],
            "NC4HW4",
            label=f"rank{len(dims)}-through-NHWC",
            parity_only=True,
        )
        for dims in ((2, 60), (2, 6, 10), (0, 6, -1, 2))
    ),
    row(
        OpType.Reshape,
        Reshape(dim_type=DataFormat.NHWC),
        [X, const([2, 5, -1, 6], "NHWC")],
        "NC4HW4",
        label="tf",
    ),
    row(
        OpType.QuantizedReshape,
        QuantizedReshape(dims=(6, -1)),
        [ints(2, 3, 4, low=0, dtype=np.uint8)],
        "NHWC",
    ),
    *(
        row(
            OpType.Flatten,
            Flatten(axis=axis),
            [X],
            label=f"at{axis}",
            resized=[LARGER],
            parity_only=axis != 1,
        )
        for axis in (0, 1, -1, 4)
    ),
    row(OpType.Flatten, Flatten(axis=1, end_axis=-1), [X], "NC4HW4", label="to-end"),
    row(OpType.Squeeze, SqueezeParam(squeeze_dims=(1, -1)), [THIN], resized=[floats(3, 1, 5, 1)]),
    row(OpType.Squeeze, SqueezeParam(), [THIN], label="all", resized=[floats(1, 1, 5, 1)], parity_only=True),
    row(
        OpType.Squeeze,
        SqueezeParam(),
        [THIN, np.array([3])],
        label="given",
        data_dependent=True,
        gaps=UNTRACEABLE,
    ),
    row(OpType.Unsqueeze, SqueezeParam(squeeze_dims=(-1, 1)), [X], resized=[LARGER]),
    row(
        OpType.Unsqueeze,
        SqueezeParam(),
        [X, np.array([4, 0])],
        label="given",
        data_dependent=True,
        gaps=UNTRACEABLE,
    ),
    row(OpType.ExpandDims, ExpandDims(axis=-2), [X], "NHWC", parity_only=True),
    row(OpType.ExpandDims, ExpandDims(), [X, const(1)], label="const", parity_only=True),
    *(
        row(OpType.Permute, Permute(dims=(0, 2, 3, 1)), [X], tag, parity_only=tag != "NCHW")
        for tag in LAYOUTS
    ),
    row(OpType.Permute, Permute(), [X], label="reversed"),
    row(OpType.Transpose, None, [X, const([2, 0, 3, 1])], "NHWC", parity_only=True),
    *(
        row(OpType.Concat, Axis(axis=-3), [X, floats(2, 2, 4, 5)], tag, parity_only=tag != "NC4HW4")
        for tag in LAYOUTS
    ),
    row(OpType.Pack, PackParam(axis=-2), [X, X * 2]),
    row(OpType.Tile, None, [X, const([1, 2, 1, 3])], resized=[LARGER]),
    row(OpType.BroadcastTo, None, [THIN, const([2, 1, 3, 1, 5])]),
    row(OpType.BroadcastTo, Axis(axis=1), [floats(3), const([3, 2, 3])], label="leading", parity_only=True),
    row(OpType.Fill, None, [const([2, 3]), floats()]),
    row(OpType.Fill, fill_at_scaled_size, [ints(3, 13)], label="scaled", resized=[ints(4, 10)]),
    row(OpType.Range, positions, [X], resized=[LARGER], no_gradient=True),
    row(OpType.Range, None, [np.array(9), np.array(-3), np.array(-4)], label="given", data_dependent=True),
    Case(OpType.Range, None, [const(0.5), np.array(2.0), const(0.2)], label="float", parity_only=True),
]
