import numpy as np
import torch

from mnn_torch.format.schema import Axis, BinaryOp, Gather, OpType
from mnn_torch.format.schema import BinaryOpOperation as Binary
from tests.cases.case import Case, const, floats, ints, variant
from tests.cases.movement.shapes import shape_of

X, LARGER = floats(4, 3, 5), floats(6, 4, 7)
TOKENS = ints(2, 6, low=0, high=4)
POINTS = np.array([[0, 1], [3, 2], [0, 1], [2, 0]])
REPLACE = BinaryOp(op_type=Binary(-1))


def rearrange_sizes(graph, x):
    """Reverse, gather and scatter the shape, and fill a tensor of the result."""
    sizes = graph.op(OpType.Reverse, None, shape_of(graph, x), graph.const([0]))
    picked = graph.op(OpType.GatherV2, None, sizes, graph.const([2, 0]), graph.const(0))
    spread = graph.const([[0], [2]]), picked, graph.const([3]), graph.const([2, 2, 2])
    return graph.op(OpType.Fill, None, graph.op(OpType.ScatterNd, None, *spread), graph.const(1.5))


def join_at_two_ranks(graph, x):
    """As the converter's weighted losses do: a (1, 1) size joined to a vector of sizes."""
    size = graph.op(OpType.Gather, None, shape_of(graph, x), graph.const([[1]]))
    return graph.op(OpType.Concat, Axis(), size, graph.const([1, 1]))


def assigned(indices, updates, shape):
    result = np.zeros(shape, updates.dtype)
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


def torch_scatter(how):
    def reference(x, indices, updates):
        return (
            torch.tensor(x)
            .scatter_reduce(0, torch.tensor(indices).long(), torch.tensor(updates), how)
            .numpy()
        )

    return reference


COMBINED = dict.fromkeys((Binary.ADD, Binary.SUB, Binary.MUL))
COMBINED |= {Binary.MAXIMUM: torch_scatter("amax"), Binary.MINIMUM: torch_scatter("amin")}
GATHERS = [
    Case(OpType.GatherV2, None, [X, TOKENS, const(-1)], resized=[LARGER, ints(3, 4, low=0, high=7)]),
    Case(OpType.GatherV2, None, [X, const([2, 0, 2]), const(1)], label="stored", resized=[LARGER]),
    Case(OpType.GatherV2, Axis(axis=1), [X, const(2)], label="one", resized=[LARGER]),
    Case(OpType.Gather, Gather(), [const(floats(4, 5)), TOKENS], label="embedding", resized=[TOKENS.T]),
    Case(OpType.Gather, rearrange_sizes, [X], label="sizes", resized=[LARGER], no_gradient=True),
    variant(OpType.Gather, "joined", join_at_two_ranks, [X], resized=[LARGER]),
    variant(OpType.Gather, "outside", None, [X, [-1, 4, 1, 99]]),
    variant(OpType.Gather, "stored-outside", None, [X, const([7, 1])]),
    variant(OpType.Gather, "negative", None, [X, const([-1, 1])]),
    variant(OpType.Gather, "ignores-table-axis", Gather(axis=1), [ints(4, 3), TOKENS], "NHWC"),
    variant(
        OpType.GatherV2,
        "channels",
        None,
        [floats(2, 5, 3, 4), const([4, 1, 0]), const(1)],
        "NC4HW4",
        reference=np.take,
    ),
    variant(OpType.GatherV2, "given-axis", None, [X, const([1, 2]), 2], resized=[LARGER, 0]),
    Case(OpType.GatherND, None, [X, POINTS], resized=[LARGER, POINTS[:3]]),
    variant(OpType.GatherND, "outside", None, [X, [[1, -1], [0, 4], [-1, 0], [4, 0]]]),
    variant(OpType.GatherND, "elements", None, [X, ints(2, 4, 3, low=0, high=3)]),
    variant(OpType.GatherND, "batch", Axis(axis=1), [X, [[2], [3], [7], [9]]]),
    Case(
        OpType.GatherElements,
        None,
        [X, ints(3, 6, 4, low=0, high=3), const(1)],
        resized=[LARGER, ints(5, 2, 7, low=0, high=4)],
    ),
    variant(OpType.GatherElements, "outside", None, [X, ints(4, 3, 2, low=-3, high=8), const(-1)]),
    variant(OpType.GatherElements, "first-axis", None, [X, ints(2, 3, 5, low=0, high=4)]),
]

SCATTERS = [
    Case(OpType.ScatterNd, None, [POINTS, floats(4), const([4, 3])], resized=[POINTS[:3], floats(3)]),
    Case(
        OpType.ScatterNd,
        BinaryOp(op_type=Binary.ADD),
        [[[1], [3], [1]], floats(3, 3, 5), const(X.shape), X],
        label="add",
    ),
    variant(OpType.ScatterNd, "outside", REPLACE, [[[-1], [2], [4]], floats(3, 3, 5), const(X.shape), X]),
    variant(OpType.ScatterNd, "slices", None, [POINTS[1:], floats(3, 5), const(X.shape)], reference=assigned),
    Case(
        OpType.ScatterElements,
        REPLACE,
        [X, ints(3, 3, 4, low=0, high=5), floats(3, 3, 4), const(-1)],
        resized=[LARGER, ints(2, 4, 6, low=0, high=7), floats(2, 4, 6)],
    ),
    *(
        variant(
            OpType.ScatterElements,
            kind.name,
            BinaryOp(op_type=kind),
            [X, ints(6, 3, 5, low=0, high=4), floats(6, 3, 5)],
            reference=reference,
        )
        for kind, reference in COMBINED.items()
    ),
]


CASES = GATHERS + SCATTERS
