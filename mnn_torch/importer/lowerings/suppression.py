"""Non-maximum suppression."""

import math

import torch

from ...format.schema import OpType, Usage
from ...ops import suppression
from .. import probe
from ..builder import Builder
from ..registry import lowers
from ..values import Value


@lowers(OpType.NonMaxSuppressionV2)
def non_max_suppression(
    b: Builder,
    p: object,
    boxes: Value,
    scores: Value,
    limit: Value,
    iou: Value | None = None,
    min_score: Value | None = None,
) -> Value:
    if scores.rank not in (1, 3):
        raise ValueError(f"expected scores of rank 1 or 3, got rank {scores.rank}")
    settings = [
        (b.numbers(x) or [default])[0] if x else default
        for x, default in ((limit, 0), (iou, 0.0), (min_score, -math.inf))
    ]
    # A static model has fixed every shape, so there MNN pads.
    if b.context.net.usage == Usage.INFERENCE_STATIC and scores.rank == 1:
        return b.call(suppression.non_max_suppression, boxes, scores, *settings, pad=True)
    like = probe.meta([1] if scores.rank == 1 else [1, 3], torch.int32)
    return b.call_dynamic(suppression.non_max_suppression, boxes, scores, *settings, like=like)
