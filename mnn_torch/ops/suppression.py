"""Greedy non-maximum suppression, which every detection head shares."""

import heapq
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.sizes import maximum, minimum
from ..support.substitutes import substituted
from .reduction import widen

_BLOCK = 256


def suppress(
    boxes: Tensor, scores: Tensor, limit: int, iou: float, min_score: float = -math.inf, heap: bool = False
) -> Tensor:
    """Pick from ``boxes`` (n, 4) by ``scores`` (classes, n), best first. Only boxes of one class compete.

    Returns ``min(limit, classes * n)`` positions in the flattened scores, and -1 after the last pick.
    Equal scores go by position or, with ``heap``, in the order that a C++ priority queue gives them up.
    """
    if boxes.ndim != 2 or scores.ndim != 2 or boxes.shape[1] != 4 or boxes.shape[0] != scores.shape[1]:
        raise ValueError(f"expected 4 corners per score, got {list(boxes.shape)} and {list(scores.shape)}")
    boxes, scores = widen(boxes.detach()), widen(scores.detach())
    limit = maximum(minimum(limit, scores.numel()), 0)
    if torch.onnx.is_in_onnx_export():
        return _suppress_in_onnx(boxes, scores, limit, iou, min_score)
    if (whole := substituted(suppress, boxes, scores, limit, iou, min_score)) is not None:
        return whole
    run = _traceable if torch.compiler.is_compiling() else _unknown_picks if scores.is_meta else _suppress
    return run(boxes, scores, limit, iou, min_score, heap)


def picked(positions: Tensor) -> Tensor:
    """The result of :func:`suppress` without its padding."""
    return positions if positions.is_meta else positions[positions >= 0]


def take(rows: Tensor, positions: Tensor, count: int) -> Tensor:
    """``count`` of the ``rows`` (n, k), by the result of :func:`suppress`, with zeros after the last pick."""
    positions = F.pad(positions, (0, count - positions.shape[0]), value=-1)
    return F.pad(rows, (0, 0, 1, 0))[positions + 1]


def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: int,
    iou: float = 0.0,
    min_score: float = -math.inf,
    pad: bool = False,
) -> Tensor:
    """The int32 indices of the boxes that overlap no better box by more than ``iou``.

    Scores (n,) give (k,), as in TensorFlow. Scores (N, classes, n) give (k, 3) rows of image, class and box,
    as in ONNX, with at most ``limit`` for each class. ``pad`` fills the first form up to ``limit`` with -1.
    See ``express/module/NMSModule.cpp``.

    >>> boxes = torch.tensor([[0, 0, 2, 2], [0, 0, 2, 2.2], [3, 3, 4, 4]])
    >>> non_max_suppression(boxes, torch.tensor([0.5, 0.9, 0.1]), 3, 0.5).tolist()
    [1, 2]
    """
    if scores.ndim == 1:
        positions = suppress(boxes, scores[None], limit, iou, min_score, heap=True)
        return (positions if pad else picked(positions)).int()
    images, classes, count = scores.shape
    boxes = boxes.reshape(images, count, 4)
    rows = [scores.new_zeros((0, 3), dtype=torch.int32)]
    for image in range(images):
        for label in range(classes):
            kept = non_max_suppression(boxes[image], scores[image, label], limit, iou, min_score)
            rows.append(torch.stack([torch.full_like(kept, image), torch.full_like(kept, label), kept], 1))
    return torch.cat(rows)


def _suppress(boxes: Tensor, scores: Tensor, limit: int, iou: float, min_score: float, heap: bool) -> Tensor:
    count, scores = scores.shape[1], scores.flatten()
    candidates = (scores > min_score).nonzero()[:, 0]
    ranked, order = scores[candidates].sort(descending=True, stable=True)
    if heap and (ranked[1:] == ranked[:-1]).any():
        order = order.new_tensor(_heap_order(scores[candidates].tolist()))
    boxes = torch.cat([boxes[:, :2].minimum(boxes[:, 2:]), boxes[:, :2].maximum(boxes[:, 2:])], 1)

    def clashes(a: Tensor, b: Tensor) -> Tensor:
        return (_overlap(boxes[a % count], boxes[b % count]) > max(iou, 0)) & (
            a[:, None] // count == b // count
        )

    kept = candidates[:0]
    for block in candidates[order].split(_BLOCK):
        if len(kept) >= limit or not len(block):
            break
        block = block[~clashes(kept, block).any(0)]
        beats = clashes(block, block).triu(1)
        # Each round settles at least one more box, and the only fixed point is the greedy choice.
        alive = ~beats.any(0)
        while not torch.equal(alive, following := ~beats[alive].any(0)):
            alive = following
        kept = torch.cat([kept, block[alive]])[:limit]
    return F.pad(kept, (0, limit - len(kept)), value=-1)


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union for each pair. Two empty boxes give NaN, which is above no threshold."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = a.T[:, :, None], b.T.contiguous()
    shared = (ax1.minimum(bx1) - ax0.maximum(bx0)).relu_() * (ay1.minimum(by1) - ay0.maximum(by0)).relu_()
    return shared / ((ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared)


def _heap_order(scores: list[float]) -> list[int]:
    """``heapq`` sifts exactly as libstdc++ does, provided that nothing but the score is compared."""
    keys = [-score for score in scores]
    positions = {id(key): position for position, key in enumerate(keys)}
    queue: list[float] = []
    for key in keys:
        heapq.heappush(queue, key)
    return [positions[id(heapq.heappop(queue))] for _ in keys]


def _suppress_in_onnx(boxes: Tensor, scores: Tensor, limit: int, iou: float, min_score: float) -> Tensor:
    """The same through ONNX's own op, where equal scores always go by position."""
    flat = scores.flatten()
    settings = [
        flat.new_full((1,), limit, dtype=torch.int64),
        flat.new_full((1,), min(max(iou, 0), 1), dtype=torch.float32),
        flat.new_full((1,), min_score, dtype=torch.float32),
    ]
    unknown = flat.nonzero().shape[0]  # Only a name for the number of rows: nothing reads it.
    inputs = [boxes[None].float(), scores[None].float(), *settings]
    rows = torch.onnx.ops.symbolic("NonMaxSuppression", inputs, dtype=torch.int64, shape=(unknown, 3))
    kept = rows[:, 1] * scores.shape[1] + rows[:, 2]
    best, positions = torch.full_like(flat, -math.inf).scatter(0, kept, flat[kept]).topk(limit)
    return positions.masked_fill(best == -math.inf, -1)


def _unknown_picks(boxes: Tensor, scores: Tensor, limit: int, *_: object) -> Tensor:
    return scores.new_empty(limit, dtype=torch.int64)


# Tracers see one opaque call of a known size.
_traceable = torch.library.custom_op("mnn_torch::suppress", _suppress, mutates_args=())
_traceable.register_fake(_unknown_picks)
