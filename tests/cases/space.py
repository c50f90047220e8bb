import itertools

import numpy as np

from mnn_torch.format.blobs import make_blob
from mnn_torch.format.schema import (
    Axis,
    BinaryOp,
    BinaryOpOperation,
    DepthSpaceParam,
    DepthToSpaceMode,
    OpType,
    Reshape,
    SpaceBatch,
)
from tests.cases.case import Case, const, floats, ints

TO_BATCH, TO_SPACE = OpType.SpaceToBatchND, OpType.BatchToSpaceND
LAYOUTS = ("NCHW", "NHWC", "NC4HW4")


def image(layout, n, c, *space):
    return floats(n, *space, c) if layout == "NHWC" else floats(n, c, *space)


def _phases(blocks, first):
    starts = itertools.product(*map(range, blocks))
    return [
        (slice(None),) * first + tuple(map(slice, start, [None] * len(blocks), blocks)) for start in starts
    ]


def tf_space_to_batch(x, blocks, pads, first):
    """TensorFlow's definition: one strided slice of the padded input per position in the block."""
    x = np.pad(x, [(0, 0)] * first + list(pads) + [(0, 0)] * (x.ndim - first - len(blocks)))
    return np.concatenate([x[phase] for phase in _phases(blocks, first)])


def tf_batch_to_space(x, blocks, crops, first):
    parts, factors = (
        np.split(x, np.prod(blocks)),
        [1] * first + list(blocks) + [1] * (x.ndim - first - len(blocks)),
    )
    y = np.zeros(np.multiply(parts[0].shape, factors), x.dtype)
    for phase, part in zip(_phases(blocks, first), parts, strict=True):
        y[phase] = part
    return y[(slice(None),) * first + tuple(slice(before, -after or None) for before, after in crops)]


def depth(op, mode, layout):
    shapes = [(2, 12, 3, 5), (3, 12, 4, 7)] if op == OpType.DepthToSpace else [(2, 3, 4, 6), (3, 3, 8, 10)]
    x, larger = (image(layout, *shape) for shape in shapes)
    parity_only = (mode.name, layout) not in (("DCR", "NCHW"), ("CRD", "NHWC"))
    table = DepthSpaceParam(block_size=2, mode=mode)
    return Case(
        op, table, [x], layout, label=mode.name, tolerance=0, resized=[larger], parity_only=parity_only
    )


def batch(op, label, x, blocks, margins, layout="NCHW", *, settings=None, mnn_is_right=False, **options):
    definition = tf_space_to_batch if op == TO_BATCH else tf_batch_to_space
    first = 1 if layout == "NHWC" else 2
    return Case(
        op,
        SpaceBatch() if settings else SpaceBatch(block_shape=make_blob(blocks), padding=make_blob(margins)),
        [x, settings(blocks), settings(margins)] if settings else [x],
        layout,
        label=label,
        tolerance=0,
        reference=None if mnn_is_right else lambda x, *_: definition(x, blocks, margins, first),
        data_dependent=settings is np.array,
        **{"parity_only": True} | options,
    )


def pad_to_fit(graph, x):
    """TensorFlow's dilated convolution computes its padding from the input's size."""
    shape = graph.op(OpType.Shape, None, x)
    height = graph.op(OpType.SliceTf, None, shape, graph.const([1]), graph.const([1]))
    odd = graph.op(OpType.BinaryOp, BinaryOp(op_type=BinaryOpOperation.FLOORMOD), height, graph.const([2]))
    pads = graph.op(OpType.Concat, Axis(axis=0), graph.const([0]), odd, graph.const([0, 0]))
    pairs = graph.op(OpType.Reshape, Reshape(dims=(2, 2)), pads)
    return graph.op(TO_BATCH, SpaceBatch(), x, graph.const([2, 1]), pairs)


EVEN, ODD = [[2, 1], [3, 2]], [[1, 2], [4, 1]]
CASES = [
    *(
        depth(op, mode, layout)
        for op in (OpType.DepthToSpace, OpType.SpaceToDepth)
        for mode in DepthToSpaceMode
        for layout in LAYOUTS
    ),
    Case(OpType.DepthToSpace, DepthSpaceParam(block_size=3), [ints(2, 18, 2, 3)], label="int32", tolerance=0),
    Case(
        OpType.SpaceToDepth,
        DepthSpaceParam(block_size=3),
        [ints(2, 6, 3, 2, low=0, high=256, dtype=np.uint8)],
        "NHWC",
        label="uint8",
        tolerance=0,
        parity_only=True,
    ),
    *(
        batch(
            op,
            "fields",
            image(layout, n * (1 if layout == "NHWC" else 2), 5, 5, 7),
            [2, 3],
            EVEN,
            layout,
            mnn_is_right=True,
        )
        for op, n in ((TO_BATCH, 1), (TO_SPACE, 6))
        for layout in LAYOUTS
    ),
    batch(TO_BATCH, "inputs", floats(2, 3, 5, 7), [2, 3], EVEN, settings=const, mnn_is_right=True),
    batch(
        TO_BATCH,
        "given",
        floats(2, 3, 5, 7),
        [2, 3],
        EVEN,
        settings=np.array,
        mnn_is_right=True,
        parity_only=False,
    ),
    batch(TO_SPACE, "given", floats(12, 3, 5, 7), [2, 3], EVEN, settings=np.array, mnn_is_right=True),
    # MNN is wrong for the rest.
    batch(TO_BATCH, "odd", floats(2, 3, 5, 7), [2, 3], ODD, resized=[floats(3, 3, 9, 10)], parity_only=False),
    batch(
        TO_SPACE,
        "odd",
        floats(12, 4, 5, 3),
        [2, 3],
        ODD,
        "NHWC",
        resized=[floats(18, 5, 7, 3)],
        parity_only=False,
    ),
    batch(TO_BATCH, "batch-of-3", floats(3, 5, 7, 2), [2, 3], EVEN, "NHWC"),
    batch(TO_BATCH, "one-axis", floats(2, 3, 5, 4), [3], [[1, 0]]),
    batch(TO_SPACE, "one-axis", floats(6, 5, 4), [3], [[1, 2]], "NHWC"),
    batch(TO_BATCH, "three-axes", floats(2, 3, 4, 5, 2), [2, 1, 3], [[1, 0], [0, 2], [0, 1]], "NHWC"),
    batch(TO_SPACE, "three-axes", floats(12, 3, 2, 4, 3), [2, 1, 3], [[1, 0], [0, 2], [0, 1]], "NC4HW4"),
    Case(
        TO_BATCH,
        pad_to_fit,
        [floats(1, 5, 4, 3)],
        "NHWC",
        label="computed",
        tolerance=0,
        resized=[floats(1, 8, 6, 3)],
    ),
]
