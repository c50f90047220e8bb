"""Cutting boxes out of a feature map at a fixed size."""

from typing import Any

import torch
from torch import Tensor

from ..support.devices import divide
from .elementwise import in_range
from .reduction import widen

MAX_SAMPLES = 1024
"""Along each side of one bin of :func:`roi_align`."""


def roi_pool(x: Tensor, rois: Tensor, *, size: tuple[int, int], scale: float) -> Tensor:
    """The maximum in each bin of each region: (N, C, H, W) to (R, C, *size). An empty bin gives 0.

    ``rois`` is (R, 5): image, left, top, right, bottom. See ``source/backend/cpu/CPUROIPooling.cpp``.
    """
    images, boxes = _split(rois, None)
    boxes = boxes * scale
    boxes = (boxes + boxes.sign() / 2).trunc()
    top, heights = _bins(boxes[:, 1], boxes[:, 3], size[0], x.shape[2])
    left, widths = _bins(boxes[:, 0], boxes[:, 2], size[1], x.shape[3])
    # A short bin repeats its last row or column.
    steps = torch.arange(_longest(widths), device=x.device)
    columns = (left[..., None] + steps.minimum(widths[..., None] - 1)).clamp(0, x.shape[3] - 1).flatten(1)
    pixels, best = x.movedim(1, -1), None
    for step in range(_longest(heights)):
        rows = (top + (heights - 1).clamp(max=step)).clamp(0, x.shape[2] - 1)
        row = _pick(pixels, images, rows, columns).unflatten(2, (size[1], len(steps))).max(3).values
        best = row if best is None else torch.where(row > best, row, best)
    assert best is not None
    return best.masked_fill(_either(heights == 0, widths == 0), 0).movedim(-1, 1)


def _bins(first: Tensor, last: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    step = divide((last - first + 1).clamp(min=1), count)
    edges = [torch.zeros_like(step)]
    for _ in range(count):
        edges.append(edges[-1] + step)  # As MNN does: a sum that rounds up takes in one more pixel.
    edge = torch.stack(edges, 1)
    start = (first[:, None] + edge[:, :-1].floor()).nan_to_num().clamp(0, size).long()
    return start, (first[:, None] + edge[:, 1:].ceil()).nan_to_num().clamp(0, size).long() - start


def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor | None = None,
    *,
    size: tuple[int, int],
    scale: float,
    samples: int,
    aligned: bool,
    maximum: bool,
) -> Tensor:
    """The mean or maximum of bilinear samples in each bin of each region: (N, C, H, W) to (R, C, *size).

    ``rois`` is (R, 4) with ``images``, else (R, 5). A bin has ``samples`` points a side or, if that is not
    positive, one for each pixel that it spans. See ``source/backend/cpu/CPUROIAlign.cpp``.
    """
    images, boxes = _split(rois, images)
    boxes = boxes * scale - (0.5 if aligned else 0.0)
    ys, y_used = _sample_points(boxes[:, 1], boxes[:, 3], size[0], samples, aligned)
    xs, x_used = _sample_points(boxes[:, 0], boxes[:, 2], size[1], samples, aligned)
    pixels, xs, result = widen(x).movedim(1, -1), xs.flatten(1), None
    for step in range(ys.shape[2]):
        y = ys[..., step]
        outside = _either((y < -1) | (y > x.shape[2]), (xs < -1) | (xs > x.shape[3]))
        values = (
            _bilinear(pixels, images, y, xs).masked_fill(outside, 0).unflatten(2, (size[1], x_used.shape[1]))
        )
        unused = ~(y_used[:, step, None] & x_used)[:, None, None, :, None]
        if maximum:
            row = values.masked_fill(unused, -torch.inf).max(3).values
            result = row if result is None else torch.where(row > result, row, result)
        else:
            row = values.masked_fill(unused, 0).sum(3)
            result = row if result is None else result + row
    assert result is not None
    count = (y_used.sum(1) * x_used.sum(1))[:, None, None, None]
    result = result.masked_fill(count == 0, 0) if maximum else result / count.clamp(min=1)
    return result.movedim(-1, 1).to(x.dtype)


def _sample_points(
    first: Tensor, last: Tensor, bins: int, samples: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Positions (R, bins, S) along one axis, and which of the S each region uses."""
    step = divide(last - first if aligned else (last - first).clamp(min=1), bins)[:, None]
    counts = torch.full_like(step, samples) if samples > 0 else step.detach().nan_to_num().ceil()
    most = samples if samples > 0 else _longest(counts)
    if most > MAX_SAMPLES:
        raise ValueError(f"a bin of {most:,} samples a side is past the limit of {MAX_SAMPLES:,}")
    index = torch.arange(most, dtype=step.dtype, device=step.device)
    starts = first[:, None] + torch.arange(bins, dtype=step.dtype, device=step.device) * step
    return starts[..., None] + ((index + 0.5) * (step / counts.clamp(min=1)))[:, None], index < counts


def roi_pool_gradient(gradient: Tensor, x: Tensor, *args: Any, **options: Any) -> Tensor:
    """What :func:`roi_pool` passes back to ``x`` for the ``gradient`` of its result."""
    return torch.func.vjp(lambda x: roi_pool(x, *args, **options), x)[1](gradient)[0]


def roi_align_gradient(gradient: Tensor, x: Tensor, *args: Any, **options: Any) -> Tensor:
    """What :func:`roi_align` passes back to ``x`` for the ``gradient`` of its result."""
    return torch.func.vjp(lambda x: roi_align(x, *args, **options), x)[1](gradient)[0]


def crop_and_resize(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    size: tuple[int, int],
    *,
    nearest: bool = False,
    fill: float = 0.0,
) -> Tensor:
    """TensorFlow's op: (N, H, W, C) to (R, *size, C), for (R, 4) top, left, bottom and right in [0, 1].

    Points outside the image give ``fill``, and a box of an image that does not exist gives zeros.
    See ``source/backend/cpu/CPUCropAndResize.cpp``.
    """
    batch, height, width, _ = x.shape
    boxes, images = widen(boxes), images.long()
    ys = _crop_points(boxes[:, 0:1], boxes[:, 2:3], size[0], height - 1)
    xs = _crop_points(boxes[:, 1:2], boxes[:, 3:4], size[1], width - 1)
    source = images.clamp(0, batch - 1)
    if nearest:
        crops = _pick(x, source, _index(ys + 0.5, height), _index(xs + 0.5, width))
    else:
        crops = _bilinear(x, source, ys, xs).to(x.dtype)
    outside = _either((ys < 0) | (ys > height - 1), (xs < 0) | (xs > width - 1))
    crops = crops.masked_fill(outside, in_range(fill, crops.dtype))
    return crops.masked_fill((source != images)[:, None, None, None], 0)


def _crop_points(first: Tensor, last: Tensor, count: int, end: int) -> Tensor:
    if count == 1:
        return 0.5 * (first + last) * end
    # Every rounding is MNN's, since they decide whether a box's edge at 1.0 is inside the image.
    step = divide((last - first) * end, count - 1)
    return first * end + torch.arange(count, dtype=first.dtype, device=first.device) * step


def _split(rois: Tensor, images: Tensor | None) -> tuple[Tensor, Tensor]:
    rois, columns = widen(rois).flatten(1), 5 if images is None else 4
    if rois.shape[1] < columns:
        raise ValueError(f"expected {columns} numbers for each region, got {rois.shape[1]}")
    return (rois[:, 0].long(), rois[:, 1:5]) if images is None else (images.flatten().long(), rois[:, :4])


def _longest(counts: Tensor) -> int:
    return 1 if counts.is_meta or not counts.numel() else max(int(counts.max()), 1)


def _either(rows: Tensor, columns: Tensor) -> Tensor:
    """Where either of the masks (R, A) and (R, B) is set, as (R, A, B, 1)."""
    return (rows[:, :, None] | columns[:, None])[..., None]


def _index(points: Tensor, size: int) -> Tensor:
    return points.detach().clamp(0, size - 1).long().clamp(0, size - 1)  # Twice, for NaN.


def _pick(pixels: Tensor, images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(N, H, W, C) at rows (R, A) and columns (R, B), as (R, A, B, C)."""
    return pixels[images[:, None, None], rows[:, :, None], columns[:, None]]


def _bilinear(pixels: Tensor, images: Tensor, ys: Tensor, xs: Tensor) -> Tensor:
    """:func:`_pick` between pixels. Points outside move to the border."""
    _, height, width, _ = pixels.shape
    ys, xs = ys.clamp(0, height - 1), xs.clamp(0, width - 1)
    top, left = _index(ys, height), _index(xs, width)
    across, lines = (xs - left)[:, None, :, None], []
    for rows in (top, (top + 1).clamp(max=height - 1)):
        start = widen(_pick(pixels, images, rows, left))
        lines.append(start + (_pick(pixels, images, rows, (left + 1).clamp(max=width - 1)) - start) * across)
    return lines[0] + (lines[1] - lines[0]) * (ys - top)[:, :, None, None]
