"""ArgMax, ArgMin and TopKV2."""

import numpy as np

from mnn_torch.format.schema import ArgMax, OpType, TopKV2
from tests.cases.case import Case, const, floats, ints, variant
from tests.cases.reduction import LARGER, WHOLE, X


def caffe_top(x, k, axis, largest=True):
    order = np.take(np.argsort(-x if largest else x, axis), range(k), axis)
    return np.concatenate([order.astype(np.float32), np.take_along_axis(x, order, axis)], axis)


SCORES = floats(1, 7, 1, 1, low=0, high=0.25)
CASES = [
    Case(OpType.ArgMax, ArgMax(axis=1), [X], resized=[LARGER], no_gradient=True),
    Case(OpType.ArgMin, ArgMax(axis=-1), [X], "NHWC", no_gradient=True),
    *(variant(op, "ties", ArgMax(axis=2), [X.round()]) for op in (OpType.ArgMax, OpType.ArgMin)),
    variant(OpType.ArgMax, "ints", ArgMax(axis=0), [WHOLE], reference=lambda x: x.argmax(0)),
    variant(OpType.ArgMax, "last-long-axis", ArgMax(top_k=2, out_max_val=1), [X[:1]], "NC4HW4"),
    variant(OpType.ArgMax, "height", ArgMax(top_k=2), [X[:1, :, :, :1]], "NC4HW4"),
    variant(
        OpType.ArgMax, "threshold", ArgMax(top_k=9, out_max_val=1, softmax_threshold=1), [SCORES], "NC4HW4"
    ),
    variant(OpType.ArgMax, "classes", ArgMax(top_k=3, out_max_val=1, axis=1), [SCORES], "NC4HW4"),
    Case(
        OpType.ArgMax,
        ArgMax(top_k=2, out_max_val=1, axis=1),
        [X],
        "NC4HW4",
        label="caffe",
        resized=[LARGER],
        reference=lambda x: caffe_top(x, 2, 1),
    ),
    variant(
        OpType.ArgMin,
        "caffe",
        ArgMax(top_k=2, out_max_val=1, axis=2),
        [X],
        "NC4HW4",
        reference=lambda x: caffe_top(x, 2, 2, False),
    ),
    variant(
        OpType.ArgMax,
        "flat",
        ArgMax(top_k=3, out_max_val=1, axis=10000),
        [X],
        "NC4HW4",
        reference=lambda x: caffe_top(x.reshape(2, -1), 3, 1).reshape(2, 2, 3, 1),
    ),
    Case(OpType.TopKV2, None, [X, const(3)], outputs=2, resized=[LARGER]),
    variant(OpType.TopKV2, "smallest", TopKV2(largest=False), [X, const([2]), const(-2)], outputs=2),
    variant(OpType.TopKV2, "given-k", TopKV2(), [floats(9), 4], outputs=2, resized=[floats(6), 1]),
    variant(
        OpType.TopKV2,
        "ties",
        TopKV2(),
        [ints(3, 90), const(20)],
        outputs=2,
        reference=lambda x, k: (-np.sort(-x)[:, :k], np.argsort(-x, stable=True)[:, :k]),
    ),
]
