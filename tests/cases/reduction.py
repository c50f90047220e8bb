import numpy as np
import torch

from mnn_torch.format.schema import ArgMax, Axis, CumSum, MomentsParam, OpType, ReductionParam
from mnn_torch.format.schema import ReductionType as Kind
from tests.cases.case import Case, const, floats, ints, variant
from tests.cases.movement.shapes import shape_of

X, LARGER = floats(2, 3, 4, 5), floats(3, 3, 6, 7)
WHOLE, FLAGS = ints(2, 3, 4, 5), ints(2, 3, 4, 2, low=-1, high=2)
NOTHING = np.zeros((2, 0, 3), np.float32)


def table(kind, *axes, keep=False):
    return ReductionParam(operation=kind, dim=axes, keep_dims=keep)


def reduction(kind, label, axes, x, layout="NCHW", keep=False, **options):
    row = table(kind, *axes, keep=keep)
    return variant(OpType.Reduction, f"{kind.name}-{label}", row, [x], layout, **options)


def reduce_sizes(graph, x):
    kinds = Kind.SUM, Kind.PROD, Kind.MAXIMUM, Kind.MINIMUM, Kind.ANY, Kind.ALL
    return [graph.op(OpType.Reduction, table(kind, 0, keep=True), shape_of(graph, x)) for kind in kinds]


def torch_moments(axes, keep):
    return lambda x: [y.numpy() for y in torch.var_mean(torch.tensor(x), axes, correction=0, keepdim=keep)][
        ::-1
    ]


def bins(count, low, high, channel=-1):
    return ArgMax(out_max_val=count, softmax_threshold=low, top_k=high, axis=channel)


ARITHMETIC = Kind.SUM, Kind.MEAN, Kind.MAXIMUM, Kind.MINIMUM, Kind.PROD
REDUCTIONS = [
    *(
        Case(OpType.Reduction, table(kind, 1, -1), [X], label=kind.name, resized=[LARGER])
        for kind in (Kind.MEAN, Kind.MAXIMUM, Kind.PROD)
    ),
    Case(OpType.Reduction, table(Kind.MEAN, 0, 2, 3), [WHOLE], label="MEAN-staged-ints"),
    Case(OpType.Reduction, reduce_sizes, [X], label="sizes", resized=[LARGER], no_gradient=True),
    *(reduction(kind, "keep", [2, 3], X, "NC4HW4", keep=True) for kind in ARITHMETIC),
    *(reduction(kind, "one", [-1], X, "NHWC") for kind in ARITHMETIC),
    *(reduction(kind, "ints", [1], WHOLE) for kind in ARITHMETIC),
    *(reduction(kind, "flags", [3], FLAGS) for kind in (Kind.ANY, Kind.ALL)),
    reduction(Kind.SUM, "all", [], X),
    reduction(Kind.MAXIMUM, "all-keep", [], X, keep=True),
    reduction(Kind.SUM, "scalar", [], np.float32(2.5)),
    reduction(Kind.SUM, "missing-axis", [2, 4], X),
    reduction(Kind.ASUM, "caffe", [1], X, reference=lambda x: np.abs(x).sum(1)),
    reduction(Kind.SUMSQ, "caffe", [1], X, reference=lambda x: np.square(x).sum(1)),
    reduction(Kind.PROD, "empty", [1], NOTHING, reference=lambda x: x.prod(1)),
    reduction(Kind.SUM, "empty", [1], NOTHING, reference=lambda x: x.sum(1)),
    reduction(Kind.MAXIMUM, "empty", [1], NOTHING, reference=lambda x: x.max(1, initial=-np.inf)),
    variant(OpType.Reduction, "stored-axes", table(Kind.SUM), [X, const([0, -1])]),
    variant(OpType.Reduction, "given-axes", table(Kind.MEAN), [X, [3, 1]], resized=[LARGER, [0, 2]]),
    variant(
        OpType.Reduction,
        "no-axes",
        table(Kind.SUM),
        [X, const(np.zeros(0, np.int32))],
        reference=lambda x, axes: x.sum(tuple(axes)),
    ),
    Case(
        OpType.Moments,
        MomentsParam(dim=(2, 3)),
        [X],
        "NC4HW4",
        outputs=2,
        resized=[LARGER],
        reference=torch_moments((2, 3), True),
    ),
    variant(
        OpType.Moments,
        "dropped",
        MomentsParam(dim=(1, 2), keep_dims=False),
        [X],
        "NHWC",
        outputs=2,
        reference=torch_moments((1, 2), False),
    ),
    Case(OpType.Softmax, Axis(axis=1), [X], "NC4HW4", resized=[LARGER]),
    *(variant(OpType.Softmax, f"axis{axis}", Axis(axis=axis), [X * 9], "NHWC") for axis in (0, 2, -1)),
]


SEGMENTS = np.array([0, 0, 1, 2, 2, 2])
TOTALS = [
    Case(OpType.CumSum, CumSum(exclusive=True, reverse=True), [X, const(-2)], resized=[LARGER]),
    variant(OpType.CumSum, "ints", CumSum(), [WHOLE, const(1)]),
    variant(OpType.CumSum, "exclusive", CumSum(exclusive=True), [X, const(0)]),
    variant(OpType.CumSum, "reverse", CumSum(reverse=True), [X, const([3])]),
    Case(OpType.CumProd, Axis(axis=-1), [X], resized=[LARGER]),
    variant(OpType.CumProd, "ints", Axis(axis=1), [WHOLE]),
    Case(OpType.Segment, None, [floats(6, 3), const(SEGMENTS)], resized=[floats(6, 5)]),
    Case(
        OpType.Segment,
        None,
        [floats(6, 2, 3), SEGMENTS],
        label="given",
        data_dependent=True,
        resized=[floats(2, 2, 3), [0, 0]],
    ),
    variant(
        OpType.Segment,
        "gap",
        None,
        [floats(3), const([0, 2, 2])],
        reference=lambda x, _: np.array([x[0], 0, x[1:].mean()]),
    ),
    Case(OpType.Histogram, bins(7, -2, 3), [X * 4], resized=[LARGER * 4], no_gradient=True),
    variant(OpType.Histogram, "ints", bins(4, -3, 5, channel=2), [WHOLE]),
    variant(
        OpType.Histogram,
        "bytes",
        bins(256, 0, 256, channel=1),
        [ints(9, 8, 3, low=0, high=256, dtype=np.uint8)],
    ),
]

CASES = REDUCTIONS + TOTALS
