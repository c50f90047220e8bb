"""PReLU."""

import numpy as np

from mnn_torch.format.schema import OpType, PRelu
from tests.cases.case import Case, floats

SLOPE = floats(5, seed=1)


def prelu(label, x, layout="NC4HW4", slope=SLOPE, **options):
    return Case(OpType.PReLU, PRelu(slope_count=len(slope), slope=slope), [x], layout, label=label, **options)


CASES = [
    prelu("", floats(2, 5, 3, 4), resized=[floats(3, 5, 6, 7)]),
    prelu("rank-2", floats(2, 5), parity_only=True),
    prelu("shared", floats(2, 3, 4), "NCHW", SLOPE[:1], parity_only=True),
    # MNN's kernel assumes packed storage.
    prelu(
        "", floats(2, 3, 4, 5), "NHWC", reference=lambda x: np.where(x < 0, x * SLOPE, x), parity_only=True
    ),
]
