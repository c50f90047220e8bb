"""Ops that pick, number and reorder elements."""

import numpy as np

from mnn_torch.format.schema import Extra, OneHotParam, OpType, ReverseSequenceParam
from tests.cases.case import Case, const, ints, variant
from tests.cases.indexing import LARGER, TOKENS, X

REPEATS = np.array([2.5, -1, 7, -3, 2.5, 0, -1], np.float32)
CASES = [
    Case(
        OpType.OneHot,
        OneHotParam(axis=1),
        [ints(2, 3, low=-1, high=6), const(5), 2.0, -0.5],
        resized=[ints(4, 5), 1.0, 0.0],
    ),
    variant(OpType.OneHot, "ints", OneHotParam(), [TOKENS, const(4), const(1), const(0)]),
    Case(OpType.Where, Extra(), [X], data_dependent=True, no_gradient=True, resized=[LARGER]),
    variant(OpType.Where, "ints", Extra(), [ints(9)]),
    variant(OpType.Where, "old", None, [X], reference=lambda x: np.argwhere(x > 0)),
    Case(OpType.Unique, None, [REPEATS], outputs=4, data_dependent=True, no_gradient=True),
    variant(OpType.Unique, "ints", None, [ints(3, 7)], outputs=2),
    Case(OpType.SetDiff1D, None, [ints(12), const([0, 3, -2, 1])], data_dependent=True),
    Case(
        OpType.UnravelIndex, None, [ints(2, 3, low=0, high=70), const([3, 4, 5])], resized=[ints(4, 2, low=0)]
    ),
    variant(OpType.UnravelIndex, "scalar", None, [17, [4, 5]]),
    Case(OpType.Reverse, None, [X, const([1])], resized=[LARGER]),
    variant(OpType.Reverse, "first-of-two", None, [X, const([2, 0])]),
    variant(OpType.Reverse, "negative", None, [X, const([-1])], reference=lambda x, _: x[..., ::-1]),
    Case(
        OpType.ReverseSequence,
        ReverseSequenceParam(batch_dim=1, seq_dim=0),
        [X, [4, 1, 3]],
        resized=[LARGER, [2, 6, 5, 1]],
    ),
    variant(OpType.ReverseSequence, "last", ReverseSequenceParam(seq_dim=-1), [X, const([5, 2, 3, 1])]),
]
