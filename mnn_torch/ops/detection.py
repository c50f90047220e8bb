"""Detection heads: SSD as in Caffe and in TFLite, and Faster R-CNN's region proposals."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.sizes import maximum
from ..support.substitutes import substituted
from .reduction import widen
from .suppression import picked, suppress, take


def prior_box(
    extents: Tensor,
    variances: Tensor,
    cells: tuple[int, int],
    image: tuple[int, int],
    steps: tuple[int, int],
    offset: float,
    clip: bool,
) -> Tensor:
    """SSD's default boxes, as (1, 2, 4 * boxes, 1): corners as shares of the image, then variances.

    Each cell gets a box for each (width, height) in ``extents``. ``cells``, ``image`` and ``steps`` are
    (height, width), and a step of 0 spreads the cells evenly. See ``source/geometry/GeometryShape.cpp``.
    """
    halves, sides = widen(extents) / 2, []
    for axis, (count, size, step) in enumerate(zip(cells, image, steps, strict=True)):
        centres = torch.arange(count, dtype=halves.dtype, device=halves.device)[:, None] + offset
        centres = centres * step if step > 0 else centres * size / count
        sides.append([(centres - halves[:, 1 - axis]) / size, (centres + halves[:, 1 - axis]) / size])
    (top, bottom), (left, right) = sides
    boxes = torch.stack(torch.broadcast_tensors(left, top[:, None], right, bottom[:, None]), -1)
    boxes = (boxes.clamp(0, 1) if clip else boxes).to(extents.dtype)
    return torch.stack([boxes, variances.expand_as(boxes)]).reshape(1, 2, -1, 1)


def detection_output(
    locations: Tensor,
    confidences: Tensor,
    priors: Tensor,
    objectness: Tensor | None = None,
    coarse_locations: Tensor | None = None,
    *,
    classes: int,
    limit: int,
    iou: float,
    min_score: float,
    min_objectness: float = 0.01,
) -> Tensor:
    """Caffe's SSD head: (N, 1, found, 6) rows of label, score, left, top, right and bottom, best first.

    Class 0 is the background, and a negative ``limit`` keeps every box. In a batch, images with fewer
    boxes are padded with -1. The two optional inputs are RefineDet's first stage.
    See ``source/backend/cpu/CPUDetectionOutput.cpp``.
    """
    inputs = [x for x in (locations, confidences, priors, objectness, coarse_locations) if x is not None]
    if (
        whole := substituted(detection_output, inputs, classes, limit, iou, min_score, min_objectness)
    ) is not None:
        return whole
    boxes, variances = widen(priors[0]).reshape(2, -1, 4)
    images, count = locations.shape[0], boxes.shape[0]
    scores = widen(confidences).reshape(images, count, classes)[..., 1:]
    if objectness is not None and coarse_locations is not None:
        boxes = _decode(boxes, coarse_locations.reshape(images, count, 4) * variances)
        scores = scores.masked_fill(widen(objectness).reshape(images, count, 2)[..., 1:] < min_objectness, 0)
    boxes = _decode(boxes, locations.reshape(images, count, 4) * variances)
    found = []
    for own_boxes, own_scores in zip(boxes, scores.mT, strict=True):
        kept = picked(
            suppress(own_boxes, own_scores, own_scores.numel() if limit < 0 else limit, iou, min_score)
        )
        labels = kept // count
        index = kept - labels * count
        columns = [
            (labels + 1)[:, None].to(boxes.dtype),
            own_scores[labels, index][:, None],
            own_boxes[index],
        ]
        found.append(torch.cat(columns, 1))
    if images > 1:
        most = 0
        for rows in found:
            most = maximum(most, rows.shape[0])
        found = [F.pad(rows, (0, 0, 0, most - rows.shape[0]), value=-1) for rows in found]
    return torch.stack(found)[:, None].to(locations.dtype)


def detection_post_process(
    encodings: Tensor,
    scores: Tensor,
    anchors: Tensor,
    scales: tuple[float, ...],
    *,
    classes: int,
    limit: int,
    classes_per_box: int,
    limit_per_class: int | None,
    iou: float,
    min_score: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """TFLite's SSD head: boxes (N, k, 4), classes (N, k), scores (N, k) and counts (N,), padded with zeros.

    ``k`` is ``limit * classes_per_box``. Boxes compete by their best class or, given ``limit_per_class``,
    within each class. See ``source/backend/cpu/CPUDetectionPostProcess.cpp``.
    """
    if scores.shape[2] < classes:
        raise ValueError(f"expected scores for {classes} classes, got {scores.shape[2]}")
    centres, sizes = widen(anchors).reshape(-1, 4).chunk(2, -1)
    deltas = torch.stack([widen(encodings[..., i]) / scale for i, scale in enumerate(scales)], -1)
    boxes = _corners(deltas[..., :2] * sizes + centres, deltas[..., 2:].exp() * sizes)
    tables, counts = [], []
    for own_boxes, own_scores in zip(boxes, widen(scores[..., -classes:]), strict=True):
        if limit_per_class is None:
            table, kept = _by_best_class(own_boxes, own_scores, limit, classes_per_box, iou, min_score)
        else:
            table, kept = _by_each_class(own_boxes, own_scores, limit, limit_per_class, iou, min_score)
        tables.append(F.pad(table, (0, 0, 0, limit * classes_per_box - table.shape[0])))
        counts.append((kept >= 0).sum())
    rows = torch.stack(tables).to(encodings.dtype)
    return rows[..., :4], rows[..., 4], rows[..., 5], torch.stack(counts).to(encodings.dtype)


def _by_best_class(
    boxes: Tensor, scores: Tensor, limit: int, per_box: int, iou: float, min_score: float
) -> tuple[Tensor, Tensor]:
    if per_box == 1:
        best, labels = scores.max(1, keepdim=True)
    else:
        best, labels = (x[:, :per_box] for x in _ranked(scores))
    kept = suppress(boxes, best[:, :1].T, limit, iou, min_score, heap=True)
    rows = F.pad(_rows(boxes[:, None], labels, best), (0, 0, 0, per_box - best.shape[1]))
    return take(rows.flatten(1), kept, limit).reshape(-1, 6), kept


def _by_each_class(
    boxes: Tensor, scores: Tensor, limit: int, per_class: int, iou: float, min_score: float
) -> tuple[Tensor, Tensor]:
    tables, picks = [], []
    for label, own in enumerate(scores.T):
        picks.append(suppress(boxes, own[None], min(per_class, limit), iou, min_score))
        tables.append(take(_rows(boxes, torch.full_like(own, label), own), picks[-1], picks[-1].shape[0]))
    table, kept = torch.cat(tables), torch.cat(picks)
    order = _ranked(table[:, 5].masked_fill(kept < 0, -torch.inf))[1][:limit]
    return table[order], kept[order]


def _rows(boxes: Tensor, labels: Tensor, scores: Tensor) -> Tensor:
    return torch.cat([boxes.expand(*scores.shape, 4), torch.stack([labels.to(scores.dtype), scores], -1)], -1)


def proposal(
    scores: Tensor,
    deltas: Tensor,
    image_info: Tensor,
    anchors: Tensor,
    *,
    stride: int,
    min_size: int,
    candidates: int,
    limit: int,
    iou: float,
) -> tuple[Tensor, Tensor]:
    """Faster R-CNN's regions (N * limit, 5, 1, 1) and their scores (N * limit, 1, 1, 1), padded with zeros.

    ``scores`` is (N, 2 * A, H, W), ``deltas`` (N, 4 * A, H, W) and ``anchors`` the (A, 4) corners at the
    first cell. ``image_info`` holds height, width and scale. See ``source/backend/cpu/CPUProposal.cpp``.
    """
    (images, _, height, width), count = deltas.shape, anchors.shape[0]
    ys, xs = (torch.arange(size, device=deltas.device) * stride for size in (height, width))
    shifts = torch.stack(torch.broadcast_tensors(xs, ys[:, None], xs, ys[:, None]), -1)
    moves = widen(deltas).unflatten(1, (count, 4)).movedim(2, -1)
    boxes = _decode(widen(anchors)[:, None, None] + shifts, moves).flatten(1, 3)
    info = widen(image_info).reshape(image_info.shape[0] if image_info.ndim > 1 else 1, 1, -1)
    boxes = boxes.minimum(info[..., :2].flip(-1).repeat(1, 1, 2) - 1).clamp(min=0)
    large = (boxes[..., 2:] - boxes[..., :2] + 1 >= min_size * info[..., 2:3]).all(-1)
    ranked, order = _ranked(widen(scores[:, count : 2 * count]).flatten(1).masked_fill(~large, -torch.inf))
    if candidates > 0:
        ranked, order = ranked[:, :candidates], order[:, :candidates]
    tables = []
    for image in range(images):
        own_boxes, own_scores = boxes[image][order[image]], ranked[image, :, None]
        rows = torch.cat([torch.full_like(own_scores, image), own_boxes, own_scores], 1)
        tables.append(take(rows, suppress(own_boxes, own_scores.T, limit, iou), limit))
    table = torch.cat(tables).to(deltas.dtype)[..., None, None]
    return table[:, :5], table[:, 5:]


def _ranked(scores: Tensor) -> tuple[Tensor, Tensor]:
    """A stable sort of the last axis, largest first. ONNX has no such op, but its TopK is stable."""
    if torch.onnx.is_in_onnx_export():
        return scores.topk(scores.shape[-1])
    return scores.sort(dim=-1, descending=True, stable=True)


def _decode(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Move each box's centre by a share of its size, and scale that size exponentially."""
    low, high = boxes[..., :2], boxes[..., 2:]
    return _corners(deltas[..., :2] * (high - low) + (low + high) / 2, deltas[..., 2:].exp() * (high - low))


def _corners(centres: Tensor, sizes: Tensor) -> Tensor:
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
