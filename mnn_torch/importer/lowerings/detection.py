"""Detection heads."""

import math

import numpy as np

from ...format.schema import (
    DetectionOutput,
    DetectionPostProcessParam,
    OpType,
    PriorBox,
    Proposal,
)
from ...format.weights import blob_array
from ...ops import detection
from ...support.checks import check_count
from ..builder import Builder
from ..registry import lowers
from ..values import Scalar, Value

_MAX_BOXES_PER_CELL = 4096
_MAX_DETECTIONS = 2**20


@lowers(OpType.PriorBox)
def prior_box(b: Builder, p: PriorBox, features: Value, image: Value | None = None) -> Value:
    if len(p.variances) in (2, 3):
        raise ValueError(f"expected 1 or 4 variances, got {len(p.variances)}")
    size: list[Scalar] = [p.image_height, p.image_width]
    if min(p.image_height, p.image_width) <= 0:
        if image is None:
            raise ValueError("it has neither an image size nor an image input")
        stored = (p.image_height, p.image_width)
        size = [own if own > 0 else found for own, found in zip(stored, _plane(b, image), strict=True)]
    extents, variances = b.constant(_prior_extents(p)), b.constant(np.resize(p.variances or [0.1], 4))
    steps = (p.step_height, p.step_width)
    boxes = b.call(
        detection.prior_box, extents, variances, _plane(b, features), size, steps, p.offset, p.clip
    )
    return boxes.tagged("NC4HW4")


def _plane(b: Builder, x: Value) -> list[Scalar]:
    if x.rank != 4:
        raise ValueError(f"expected an image of rank 4, got rank {x.rank}")
    return b.sizes(x)[1:3] if x.layout == "NHWC" else b.sizes(x)[2:]


def _prior_extents(p: PriorBox) -> list[tuple[float, float]]:
    _check_boxes(len(p.min_sizes) * (1 + len(p.aspect_ratios)))
    if len(p.max_sizes) not in (0, len(p.min_sizes)):
        raise ValueError(
            f"{len(p.min_sizes)} min sizes need as many max sizes or none, got {len(p.max_sizes)}"
        )
    if not all(x > 0 for x in (*p.aspect_ratios, *p.max_sizes)):
        raise ValueError("its aspect ratios and max sizes must be positive")
    ratios = [1.0]
    for ratio in p.aspect_ratios:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if p.flip else [ratio]
    extents = []
    for i, size in enumerate(p.min_sizes):
        squares = [size, *(math.sqrt(size * larger) for larger in p.max_sizes[i : i + 1])]
        extents += [(side, side) for side in squares]
        extents += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios[1:]]
    return extents


def _check_boxes(count: int) -> None:
    if not 0 < count <= _MAX_BOXES_PER_CELL:
        raise ValueError(f"expected 1 to {_MAX_BOXES_PER_CELL} boxes for each cell, got {count}")


def _check_detections(count: int) -> None:
    if not 0 < count <= _MAX_DETECTIONS:
        raise ValueError(f"expected room for 1 to {_MAX_DETECTIONS:,} boxes, got {count:,}")


@lowers(OpType.DetectionOutput)
def detection_output(
    b: Builder, p: DetectionOutput, locations: Value, confidences: Value, priors: Value, *first_stage: Value
) -> Value:
    check_count("the number of classes", p.class_count)
    b.freeze(priors)
    inputs = [b.to_layout(x, "NCHW") for x in (locations, confidences, priors, *first_stage[:2])]
    rows = b.call(
        detection.detection_output,
        *inputs,
        classes=p.class_count,
        limit=p.keep_top_k,
        iou=p.nms_thresholdold,
        min_score=p.confidence_threshold,
        min_objectness=p.objectness_score,
        exact=False,
        rank=4,
    )
    return rows.tagged("NC4HW4")


@lowers(OpType.DetectionPostProcess)
def detection_post_process(
    b: Builder, p: DetectionPostProcessParam, encodings: Value, scores: Value, anchors: Value
) -> tuple[Value, ...]:
    check_count("the number of classes", p.num_classes)
    check_count("the number of classes for each box", p.max_classes_per_detection)
    _check_detections(p.max_detections * p.max_classes_per_detection)
    if len(p.center_size_encoding) < 4 or not all(p.center_size_encoding[:4]):
        raise ValueError(f"expected 4 nonzero box scales, got {list(p.center_size_encoding[:4])}")
    b.freeze(anchors)
    return b.call_many(
        detection.detection_post_process,
        encodings,
        scores,
        anchors,
        tuple(p.center_size_encoding[:4]),
        classes=p.num_classes,
        limit=p.max_detections,
        classes_per_box=p.max_classes_per_detection,
        # Where a file gives no limit for each class, TFLite's default holds.
        limit_per_class=(p.detections_per_class or 100) if p.use_regular_nms else None,
        iou=p.iou_threshold,
        min_score=p.nms_score_threshold,
    )


@lowers(OpType.Proposal)
def proposal(b: Builder, p: Proposal, scores: Value, deltas: Value, image_info: Value) -> list[Value]:
    _check_detections(p.after_nms_top_n)
    b.freeze(image_info)
    results = b.call_many(
        detection.proposal,
        b.to_layout(scores, "NCHW"),
        b.to_layout(deltas, "NCHW"),
        image_info,
        b.constant(_anchors(p)),
        stride=p.feat_stride,
        min_size=p.min_size,
        candidates=p.pre_nms_top_n,
        limit=p.after_nms_top_n,
        iou=p.nms_threshold,
    )
    return [x.tagged("NC4HW4") for x in results]


def _anchors(p: Proposal) -> np.ndarray:
    if p.ratios is None or p.scales is None:
        raise ValueError("it lists no anchor ratios or no scales")
    ratios, scales = (blob_array(x).astype(np.float32).reshape(-1) for x in (p.ratios, p.scales))
    _check_boxes(len(ratios) * len(scales))
    if not (ratios > 0).all():
        raise ValueError("its anchor ratios must be positive")
    widths = np.floor(np.float32(p.base_size) / np.sqrt(ratios) + 0.5)
    sides = np.stack([widths, np.floor(widths * ratios + 0.5)], -1)
    halves = (sides[:, None] * scales[:, None]).reshape(-1, 2) / 2
    return p.base_size / 2 + np.concatenate([-halves, halves], 1)
