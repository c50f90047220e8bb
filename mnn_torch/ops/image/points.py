"""Where in the source each output pixel is read, from ``source/cv/ImageProcessUtils.cpp``.

MNN maps only the two ends of each run of 512 pixels in a row and walks between them by repeated float32
addition. The drift is worth several grey levels on a sharp image, so the walk is repeated here.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...support.gradients import is_tracked, straight_through
from ...support.internals import outside_transforms
from ...support.tracing import fusing
from .rounding import divide, in_double, is_exporting, without_nan
from .transforms import FixedMatrix, Size, is_separable, matrix_tensor, project

RUN = 512
# Each end of a run is cut at most once an axis; rounding at a corner can ask for one cut more.
_CUTS = 6


class SamplePoints(NamedTuple):
    """Source columns, source rows and the pixels that are not padding. All broadcast to (N, H, W)."""

    u: Tensor
    v: Tensor
    inside: Tensor | None = None


def sample_points(
    matrix: FixedMatrix | Tensor, source: Size, size: Size, x: Tensor, clip: bool, gait: str, smooth: bool
) -> SamplePoints:
    """The grid for the image ``x``. ``clip`` is the wrap "zero".

    ``gait`` is how MNN walks: "single" pixels, "quads" for nearest with four channels, or "chroma" for
    the half-size planes of a camera frame.
    """
    if isinstance(matrix, Tensor) or smooth:
        m = matrix_tensor(matrix, source, size, x.device)
        m = m.to(torch.promote_types(m.dtype, x.dtype) if smooth else torch.float32)
        return _trace(m, source, size, clip, gait, smooth)
    if fusing():
        name, values = (matrix, ()) if isinstance(matrix, str) else ("", matrix)
        return SamplePoints(*_cached_op(name, values, source, size, x.device, clip, gait))
    return (cached_points if is_real(x) else _fixed)(matrix, source, size, x.device, clip, gait)


def is_real(x: Tensor) -> bool:
    """Whether ``x`` holds data and no tracer is watching, so that tables made for it may be kept."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta and not is_exporting()


@contextlib.contextmanager
def lasting() -> Iterator[None]:
    """Make tensors that outlive the call: they belong to neither inference mode nor a transform."""
    with torch.inference_mode(False), outside_transforms():
        yield


def _fixed(
    matrix: FixedMatrix, source: Size, size: Size, device: torch.device, clip: bool, gait: str
) -> SamplePoints:
    m = matrix_tensor(matrix, source, size, device)
    if not is_separable(matrix):
        return _trace(m, source, size, clip, gait)
    # Every row takes the same walk, so trace one that is sure to lie inside the source.
    level = torch.cat([m[:1], torch.eye(3, dtype=m.dtype, device=device)[1:]])
    u, _, inside = _trace(level, source, (1, size[1]), clip, gait, cuts=2)
    v = torch.arange(size[0], dtype=m.dtype, device=device).view(1, -1, 1) * m[1, 1] + m[1, 2]
    if inside is not None:
        inside = inside & (v >= 0) & (v <= source[0] - 1)
    return SamplePoints(u, _to_chroma(v) if gait == "chroma" else v, inside)


@functools.lru_cache(maxsize=32)
def cached_points(
    matrix: FixedMatrix, source: Size, size: Size, device: torch.device, clip: bool, gait: str
) -> SamplePoints:
    """Made once on the CPU, where it is exact and quick, and then kept on the device."""
    with lasting():
        u, v, inside = _fixed(matrix, source, size, torch.device("cpu"), clip, gait)
        return SamplePoints(u.to(device), v.to(device), None if inside is None else inside.to(device))


def _trace(
    m: Tensor, source: Size, size: Size, clip: bool, gait: str, smooth: bool = False, cuts: int = _CUTS
) -> SamplePoints:
    """The run rule. Until the last step, tensors are (N, rows, runs, pixels of a run)."""
    height, width = size
    length = min(width, RUN)
    m = m.reshape(-1, 1, 1, 1, 3, 3)
    y = torch.arange(height, dtype=m.dtype, device=m.device).view(-1, 1, 1)
    left = torch.arange(0, width, RUN, dtype=m.dtype, device=m.device).view(-1, 1)
    count = (width - left).clamp(max=RUN)
    start, end = torch.stack(project(m, left, y)), torch.stack(project(m, left + count, y))
    step = divide(end - start, count)

    index, inside, chroma = torch.arange(length, device=m.device), None, gait == "chroma"
    kept = count.long()
    if chroma:
        index = index // 2
    if clip:
        cut = _clip_op if fusing() else _clip
        first, stop = cut(m.detach(), start.detach(), end.detach(), left, count, source[0], source[1], cuts)
        start = torch.stack(project(m, left + first, y))
        first, kept = first.long(), (stop - first).long()
        if chroma:
            first, kept = first // 2, (kept + 1) // 2
        index = index - first
        inside = ((index >= 0) & (index < kept)).flatten(-2)[..., :width]
        index = index.clamp(0, length - 1)
    if chroma:
        start = _to_chroma(start)

    if smooth:
        points = start + index * step
    else:
        walk = _walk_op if fusing() else _walk
        if gait == "quads":
            # Four steps at a time; only the pixels after the last whole quad are walked to.
            bases = walk(start.detach(), 4 * step.detach(), (length + 3) // 4)
            bases = bases.gather(-1, (index // 4).expand(*bases.shape[:-1], length))
            points = bases
            for taken in range(3):
                points = torch.where(index % 4 > taken, points + step, points)
            points = torch.where(index < kept // 4 * 4, bases + index % 4 * step, points)
        else:
            points = walk(start.detach(), step.detach(), length)
            if clip or chroma:
                points = points.gather(-1, index.expand(points.shape))
        if is_tracked(m):
            points = straight_through(points, start + index * step)
    u, v = points.flatten(-2)[..., :width].unbind()
    return SamplePoints(u, v, inside)


def _to_chroma(position: Tensor) -> Tensor:
    return (position - 0.01) / 2


def _walk(start: Tensor, step: Tensor, length: int) -> Tensor:
    # torch.cumsum will not do: it sums in float64 on the CPU and in a tree elsewhere.
    points = [start]
    for _ in range(length - 1):
        points.append(points[-1] + step)
    return torch.cat(points, -1)


def _clip(
    m: Tensor, start: Tensor, end: Tensor, left: Tensor, count: Tensor, height: int, width: int, cuts: int
) -> tuple[Tensor, Tensor]:
    """Cut each run to the source (Cohen-Sutherland): the first kept pixel, and one past the last."""
    affine = (m[..., 2, 0] == 0) & (m[..., 2, 1] == 0) & (m[..., 2, 2] == 1)
    inverse = _invert(m, affine[..., None, None])
    du, dv = (end - start).unbind()
    slope = torch.where(du.abs() > 0.01, dv / du, 0)
    coslope = torch.where(slope.abs() > 0.01, du / dv, 0)
    limit = torch.stack([torch.ones_like(du) * (width - 1), torch.ones_like(du) * (height - 1)])
    first, stop = torch.zeros_like(du), count.expand(du.shape)
    for done in range(cuts + 1):
        start_in, end_in = [point.clamp(min=0).minimum(limit) for point in (start, end)]
        start_off, end_off = (start - start_in).sign(), (end - end_in).sign()
        missed = (start_off * end_off > 0).any(0)
        if done == cuts:
            break
        at_start = (start_off != 0).any(0) & ~missed
        at_end = (end_off != 0).any(0) & ~missed & ~at_start
        u, v = torch.where(at_start, start, end).unbind()
        u_in, v_in = torch.where(at_start, start_in, end_in).unbind()
        point = torch.where(
            u != u_in,
            torch.stack([u_in, v + slope * (u_in - u)]),
            torch.stack([u + coslope * (v_in - v), v_in]),
        )
        column = _column(inverse, affine, point[0], point[1])
        whole = column.floor()
        first = torch.where(at_start, whole + (column - whole >= 0.5) - left, first)
        stop = torch.where(at_end, whole + 1 - left, stop)
        start, end = torch.where(at_start, point, start), torch.where(at_end, point, end)
    first = without_nan(first).clamp(0, RUN)
    return first, torch.where(missed, first, without_nan(stop).minimum(count).maximum(first))


def _column(inverse: Tensor, affine: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """The output column of a source point. ``Matrix::mapXY`` adds in another order than ``mapPoints``."""
    a, b, c, _, _, _, g, h, i = inverse.flatten(-2).unbind(-1)
    return torch.where(affine, u * a + (v * b + c), (u * a + v * b + c) * (u * g + v * h + i).reciprocal())


def _invert(m: Tensor, affine: Tensor) -> Tensor:
    """The inverse as ``Matrix::invert`` rounds it: a cut on a pixel centre depends on the last bit."""

    def cofactors(m: Tensor) -> Tensor:
        a, b = m.roll(-1, -2), m.roll(-2, -2)
        return a.roll(-1, -1) * b.roll(-2, -1) - a.roll(-2, -1) * b.roll(-1, -1)

    eye = torch.eye(3, dtype=m.dtype, device=m.device)
    upright = affine & (m[..., :1, 1:2] == 0) & (m[..., 1:2, :1] == 0)
    wide = cofactors(in_double(m))
    scale = (wide * m)[..., :1, :].sum(-1, keepdim=True).reciprocal()
    inverse = (torch.where(affine, wide, cofactors(m)).transpose(-1, -2) * scale).to(m.dtype)
    direct = (eye - m.triu(1)) * (m * eye).sum(-1, keepdim=True).reciprocal()
    return torch.where(upright, direct, inverse)


# Under torch.compile these three stay opaque: the tables are looked up, not rebuilt at each call, the
# compiler is spared hundreds of tiny steps, and it cannot fuse a rounding away.
_walk_op = torch.library.custom_op("mnn_torch::image_walk", _walk, mutates_args=())
_walk_op.register_fake(lambda start, step, length: start.new_empty(*start.shape[:-1], length))
_clip_op = torch.library.custom_op("mnn_torch::image_clip", _clip, mutates_args=())
_clip_op.register_fake(
    lambda m, start, *_: (start.new_empty(start.shape[1:]), start.new_empty(start.shape[1:]))
)


@torch.library.custom_op("mnn_torch::image_grid", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _cached_op(
    name: str,
    values: list[float],
    source: list[int],
    size: list[int],
    device: torch.device,
    clip: bool,
    gait: str,
) -> list[Tensor]:
    grid = cached_points(name or tuple(values), tuple(source), tuple(size), device, clip, gait)
    # Compiled code reuses the memory of its operands.
    return [table.clone(memory_format=torch.contiguous_format) for table in grid if table is not None]


@_cached_op.register_fake
def _(
    name: str,
    values: list[float],
    source: list[int],
    size: list[int],
    device: torch.device,
    clip: bool,
    gait: str,
) -> list[Tensor]:
    shapes = [(1, size[1]), (size[0], 1)] if is_separable(name or tuple(values)) else [size, size]
    tables = [torch.empty(1, *shape, dtype=torch.float32, device=device) for shape in shapes]
    return [*tables, torch.empty(1, *size, dtype=torch.bool, device=device)] if clip else tables
