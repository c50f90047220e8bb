"""NonMaxSuppressionV2."""

import numpy as np

from mnn_torch.format.schema import OpType
from tests.cases.case import Case, const, floats, given
from tests.cases.detection import corners, shares


def nms(label, *operands, parity_only=True, **options):
    options |= {"parity_only": parity_only, "data_dependent": True, "no_gradient": True}
    return Case(OpType.NonMaxSuppressionV2, None, operands, label=label, **options)


SETTINGS = (const(20), const(0.3))
CASES = [
    nms("", corners(30), shares(30), *SETTINGS, parity_only=False, resized=[corners(9), shares(9)]),
    nms("limit-only", corners(30), shares(30), const(2)),
    nms("no-limit", corners(700), floats(700), const(2**31 - 1), const(0.6)),
    nms("zero-limit", corners(30), shares(30), const(0), const(0.3)),
    nms("given-settings", corners(30), shares(30), given([9]), given([0.3]), given([0.5])),
    nms("flipped-corners", floats(30, 4), shares(30), *SETTINGS),
    nms("empty-boxes", np.round(corners(30) * 2), shares(30), *SETTINGS),
    nms("equal-scores", corners(300), np.round(shares(300) * 3), const(300), const(0.5)),
    nms("onnx", corners(2, 30), shares(2, 3, 30), *SETTINGS, const(0.5), parity_only=False),
    nms("onnx-nothing", corners(2, 30), shares(2, 3, 30), *SETTINGS, const(2.0)),
]
