"""Detection heads of imported models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....format.schema import DetectionOutput, NonMaxSuppressionV2, OpType
from ....ops import detection, suppression
from ....support.tracing import is_static, known
from ..builder import Builder
from ..graph import NC4HW4
from ..opaque import keeps
from ..values import Value


def _rows(
    inputs: Sequence[Tensor], classes: int, limit: int, iou: float, least: float, objectness: float
) -> Tensor:
    settings: dict[str, Any] = {"iou": iou, "min_score": least, "min_objectness": objectness}
    return detection.detection_output(*inputs, classes=classes, limit=limit, **settings)


@keeps(
    detection.detection_output,
    _rows,
    lambda inputs, _, limit, *__: limit > 0 and known(inputs[0].shape[0] == 1),
)
def detection_output(
    g: Builder, inputs: Sequence[Value], classes: int, limit: int, iou: float, least: float, objectness: float
) -> Value:
    table = DetectionOutput(classes, iou, limit, limit, least, share_location=1, objectness_score=objectness)
    shape = g.out[0].shape
    wire = g.add(
        OpType.DetectionOutput, table, [g.packed(g.as_image(x)) for x in inputs], shape, torch.float32, NC4HW4
    )
    return Value(shape, torch.float32, wire)


def _is_one_class(boxes: Tensor, scores: Tensor, limit: int, *_: Any) -> bool:
    return is_static(limit) and known(scores.shape[0] == 1)


@keeps(suppression.suppress, when=_is_one_class)
def suppress(g: Builder, boxes: Value, scores: Value, limit: int, iou: float, least: float) -> Value:
    settings = g.value(limit, torch.int32), *(g.value(x, torch.float32) for x in (iou, max(least, -3e38)))
    like = Value((g.sizes.new(),), torch.int64)
    scores = g.reshape(scores, scores.shape[1:])
    g.sizes.learn(
        kept := g.op(OpType.NonMaxSuppressionV2, NonMaxSuppressionV2(), boxes, scores, *settings, like=like)
    )
    return g.slice(g.concat([kept, g.expand(g.value(-1, torch.int64), (limit,))], 0), 0, 0, limit)
