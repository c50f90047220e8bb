"""Any matrix and any pixels, with first derivatives."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....support.devices import is_eager_on_cpu
from ..pixels import blend, sample, taps, whole_levels
from ..points import SamplePoints
from .levels import DOUBT, Channels
from .pieces import Piece, buffer, locate, neighbours, pieces

_MOST_UNSURE = 1 / 32  # Past this share of near ties, MNN's own sum is quicker for a whole piece.


class _Kept(NamedTuple):
    """What the backward pass needs of a piece, so that it reads no pixel again."""

    across: Tensor | None
    down: Tensor | None
    """The slopes of its levels, if the points need a gradient."""
    clamped: Tensor | None


def resample(x: Tensor, points: SamplePoints, fill: int, channels: Channels, planar: bool) -> Tensor:
    """``x`` is (N, C, H, W)."""
    if x.stride(2) != x.shape[3] * x.stride(3):
        x = x.contiguous()
    shape = len(x), points.v.shape[1], points.u.shape[2]
    u, v, inside = (None if table is None else table.expand(shape) for table in points)
    return _Resample.apply(x, u, v, inside, fill, channels, planar)


class _Resample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, u: Tensor, v: Tensor, inside: Tensor | None, *options: Any) -> Tensor:
        ctx.options = fill, channels, planar = options
        count = len(channels.picks)
        shape = (count, *u.shape[1:]) if planar else (*u.shape[1:], count)
        out = x.new_empty(len(x), *shape, dtype=torch.float32)
        planes, sloped = out.unbind(1 if planar else 3), any(ctx.needs_input_grad[1:3])
        ctx.pieces = list(pieces(*u.shape))
        kept = _write(x, SamplePoints(u, v, inside), ctx.pieces, fill, channels, planes, sloped)
        ctx.save_for_backward(x, u, v, inside, *itertools.chain(*kept))
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, u, v, inside, *rest), (fill, channels, planar) = ctx.saved_tensors, ctx.options
        points, planes = SamplePoints(u, v, inside), gradient.unbind(1 if planar else 3)
        wanted, higher = ctx.needs_input_grad[:3], torch.is_grad_enabled()
        if not higher and is_eager_on_cpu(gradient):
            kept = zip(ctx.pieces, map(_Kept, rest[::3], rest[1::3], rest[2::3]), strict=True)
            return *_gradients(x, points, channels, planes, kept, wanted), None, None, None, None
        # A higher derivative, or a batch of gradients: the definition has those.
        with torch.enable_grad():
            levels = sample(x, points, True, fill, False, torch.float32)
            results = [levels[:, pick] * normal for pick, _, normal in zip(*channels, strict=True)]
        sources = list(itertools.compress((x, u, v), wanted))
        found = iter(torch.autograd.grad(results, sources, planes, create_graph=higher))
        return *(next(found) if needed else None for needed in wanted), None, None, None, None


def _write(
    x: Tensor,
    points: SamplePoints,
    parts: Iterable[Piece],
    fill: int,
    channels: Channels,
    planes: Sequence[Tensor],
    sloped: bool,
) -> list[_Kept]:
    """Fill the output's ``planes``, each (N, h, w)."""
    kept, unsure = [], []
    for piece in parts:
        images = x[piece[0]]
        index, a, b = locate(images, points, piece)
        left, right = neighbours(images, index)
        across = (steps := right - left)[:, :, 0].lerp(steps[:, :, 1], b) if sloped else None
        upper, lower = left.lerp_(right, a.unsqueeze(2)).unbind(2)
        down = lower - upper if sloped else None
        estimate, level = buffer("levels", (2, *upper.shape))
        torch.floor(torch.lerp(upper, lower, b, out=estimate).add_(0.5 + DOUBT), out=level)

        near_ties, clamped = np.flatnonzero(estimate.sub_(level).numpy() < 2 * DOUBT), None
        if x.is_floating_point() and not 0 <= level.amin() <= level.amax() <= 255:
            clamped = (level < 0) | (level > 255)
            level.clamp_(0, 255)
        kept.append(_Kept(across, down, clamped))
        if len(near_ties) > _MOST_UNSURE * level.numel():
            part = SamplePoints(points.u[piece], points.v[piece])
            level = sample(images, part, True, fill, False, torch.float32).transpose(1, 2)
        else:
            image, row, _, column = np.unravel_index(near_ties, level.shape)
            unsure.append([image + piece[0].start, row + piece[1].start, column])

        if points.inside is not None:
            inside = points.inside[piece].unsqueeze(2)
            level = torch.where(inside, level, level.new_full((), fill), out=estimate)
        for plane, pick, mean, normal in zip(planes, *channels, strict=True):
            torch.mul(torch.sub(level[:, :, pick], mean, out=a.squeeze(2)), normal, out=plane[piece])
    if unsure:
        _settle(x, points, torch.from_numpy(np.concatenate(unsure, 1)), channels, planes)
    return kept


def _settle(
    x: Tensor, points: SamplePoints, where: Tensor, channels: Channels, planes: Sequence[Tensor]
) -> None:
    """Write the pixels whose image, row and column are in ``where`` again, by MNN's own sum."""
    at = tuple(where if points.inside is None else where[:, points.inside[tuple(where)]])
    (*columns, a), (*rows, b) = taps(points.u[at], x.shape[3]), taps(points.v[at], x.shape[2])
    pixels = [x[at[0], :, row, column].float() for row in rows for column in columns]
    levels = whole_levels(blend(pixels, a[:, None], b[:, None], smooth=False), x)
    for plane, pick, mean, normal in zip(planes, *channels, strict=True):
        plane[at] = (levels[:, pick] - mean) * normal


def _gradients(
    x: Tensor,
    points: SamplePoints,
    channels: Channels,
    planes: Sequence[Tensor],
    kept: Iterable[tuple[Piece, _Kept]],
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Those of the pixels, of ``u`` and of ``v`` that are ``wanted``, from those of the output's planes."""
    storage = torch.channels_last if x.stride(1) == 1 else torch.contiguous_format
    of_pixels = torch.zeros_like(x, dtype=torch.float32, memory_format=storage) if wanted[0] else None
    of_points = [points.u.new_empty(points.u.shape) if needed else None for needed in wanted[1:]]
    for piece, (*slopes, clamped) in kept:
        images, *rest = points.u[piece].shape
        planar, spare = buffer("levels", (2, images, x.shape[1], *rest))
        of_levels = planar.zero_().transpose(1, 2)
        for plane, pick, _, normal in zip(planes, *channels, strict=True):
            planar[:, pick].add_(plane[piece], alpha=normal)
        if points.inside is not None:
            of_levels.masked_fill_(~points.inside[piece].unsqueeze(2), 0)
        if clamped is not None:
            of_levels.masked_fill_(clamped, 0)
        for result, slope in zip(of_points, slopes, strict=True):
            if result is not None and slope is not None:
                torch.sum(torch.mul(slope.transpose(1, 2), planar, out=spare), 1, out=result[piece])
        if of_pixels is not None:
            _spread(planar, spare, locate(x, points, piece), of_pixels[piece[0]])
    for result, position, size in zip(of_points, points[:2], (x.shape[3], x.shape[2]), strict=True):
        if result is not None:  # Past the source's edge, and on its last pixel, the level has no slope.
            at = position.detach().numpy()
            np.copyto(result.numpy(), 0, where=(at < 0) | (at >= size - 1))
    return None if of_pixels is None else of_pixels.to(x.dtype), *of_points


def _spread(of_levels: Tensor, spare: Tensor, located: Sequence[Tensor], of_pixels: Tensor) -> None:
    """Add the gradient of (images, channels, rows, columns) levels to their four neighbours'."""
    index, a, b = located
    index = index.flatten(1).unsqueeze(1).expand(-1, of_levels.shape[1], -1)
    for (row, down), (column, across) in itertools.product(enumerate((1 - b, b)), enumerate((1 - a, a))):
        share = torch.mul(of_levels, (down * across).transpose(1, 2), out=spare).flatten(2)
        of_pixels.flatten(2)[..., row * of_pixels.shape[3] + column :].scatter_add_(2, index, share)
