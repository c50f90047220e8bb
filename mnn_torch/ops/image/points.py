"""Where in the source each output pixel is read, from ``source/cv/ImageProcessUtils.cpp``.

MNN maps only the two ends of each run of 512 pixels in a row and walks between them by repeated float32
addition. The drift is worth several grey levels on a sharp image, so the walk is repeated here.
Until the last step, tensors end with the axes (runs, pixels of a run).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...support.gradients import is_tracked, straight_through
from ...support.tracing import fusing
from .clipping import cut_level_runs, cut_runs, cut_runs_op
from .rounding import divide
from .transforms import FixedMatrix, Size, is_separable, matrix_tensor, project
from .walking import walk

RUN = 512


class SamplePoints(NamedTuple):
    """Source columns, source rows and the pixels that are not padding. All broadcast to (N, H, W)."""

    u: Tensor
    v: Tensor
    inside: Tensor | None = None


def points_of(
    m: Tensor, source: Size, size: Size, clip: bool, stepping: str, smooth: bool = False
) -> SamplePoints:
    """The points of one (3, 3) matrix or of a batch of them. ``clip`` is the wrap "zero".

    ``stepping`` is how MNN walks: "single" pixels, "quads" for nearest with four channels, or "chroma" for
    the half-size planes of a camera frame.
    """
    m = m.reshape(-1, 1, 1, 1, 3, 3)
    y = torch.arange(size[0], dtype=m.dtype, device=m.device).view(-1, 1, 1)
    left, count = _runs(size[1], m)
    start, end = torch.stack(project(m, left, y)), torch.stack(project(m, left + count, y))
    step, first, stop = divide(end - start, count), None, count
    if clip:
        cut = cut_runs_op if fusing() else cut_runs
        first, stop = cut(m.detach(), start.detach(), end.detach(), left, count, source[0], source[1])
        start = torch.stack(project(m, left + first, y))
    points, inside = _along_runs(start, step, first, stop, size[1], stepping, smooth)
    u, v = points.unbind()
    return SamplePoints(u, v, inside)


def fixed_points(
    matrix: FixedMatrix, source: Size, size: Size, device: torch.device, clip: bool, stepping: str
) -> SamplePoints:
    """:func:`points_of` a name or numbers. If they only scale and shift, every row takes the same walk."""
    m = matrix_tensor(matrix, source, size, device)
    if not is_separable(matrix):
        return points_of(m, source, size, clip, stepping)
    u, v, columns, rows = separable_points(m, source, size, clip, stepping)
    inside = None if columns is None or rows is None else columns & rows.view(1, -1, 1)
    return SamplePoints(u.view(1, 1, -1), v.view(1, -1, 1), inside)


def separable_points(
    m: Tensor, source: Size, size: Size, clip: bool, stepping: str = "single"
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The source position of each output column and of each row, and with ``clip`` which are inside."""
    scale, _, shift, _, row_scale, row_shift = m.flatten()[:6].unbind()
    left, count = _runs(size[1], m)
    start, end = left * scale + shift, (left + count) * scale + shift
    step, first, stop = divide(end - start, count), None, count
    if clip:
        first, stop = cut_level_runs(scale, shift, start, end, left, count, source[1])
        start = (left + first) * scale + shift
    u, columns = _along_runs(start, step, first, stop, size[1], stepping, smooth=False)
    v = torch.arange(size[0], dtype=m.dtype, device=m.device) * row_scale + row_shift
    rows = (v >= 0) & (v <= source[0] - 1) if clip else None
    return u, _to_chroma(v) if stepping == "chroma" else v, columns, rows


def _runs(width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The first column of each run of a row, and its length."""
    left = torch.arange(0, width, RUN, dtype=like.dtype, device=like.device).view(-1, 1)
    return left, (width - left).clamp(max=RUN)


def _along_runs(
    start: Tensor, step: Tensor, first: Tensor | None, stop: Tensor, width: int, stepping: str, smooth: bool
) -> tuple[Tensor, Tensor | None]:
    """Each row's positions, and which are inside: those of a run from ``first`` up to ``stop``."""
    length, chroma = min(width, RUN), stepping == "chroma"
    index, inside = torch.arange(length, device=start.device), None
    if chroma:
        index, start = index // 2, _to_chroma(start)
    kept = (stop if first is None else stop - first).long()
    if first is not None:
        first, kept = (first.long() // 2, (kept + 1) // 2) if chroma else (first.long(), kept)
        index = index - first
        inside = ((index >= 0) & (index < kept)).flatten(-2)[..., :width]
        index = index.clamp(0, length - 1)

    if smooth:
        return (start + index * step).flatten(-2)[..., :width], inside
    if stepping == "quads":
        points = _by_quads(start.detach(), step.detach(), index, kept, length)
    else:
        points = walk(start.detach(), step.detach(), length)
        if first is not None or chroma:
            points = points.gather(-1, index.expand(points.shape))
    if is_tracked(start):
        points = straight_through(points.contiguous(), torch.addcmul(start, index.to(step.dtype), step))
    return points.flatten(-2)[..., :width], inside


def _by_quads(start: Tensor, step: Tensor, index: Tensor, kept: Tensor, length: int) -> Tensor:
    """Four steps at a time. Only the pixels after the last whole quad are walked to."""
    bases = walk(start, 4 * step, (length + 3) // 4)
    points = bases = bases.gather(-1, (index // 4).expand(*bases.shape[:-1], length))
    for taken in range(3):
        points = torch.where(index % 4 > taken, points + step, points)
    return torch.where(index < kept // 4 * 4, bases + index % 4 * step, points)


def _to_chroma(position: Tensor) -> Tensor:
    return (position - 0.01) / 2
