"""Sampling an image or a volume at a grid of points."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support import devices
from .reduction import widen


def grid_sample(
    x: Tensor, grid: Tensor, *, nearest: bool = False, zeros: bool = True, align_corners: bool = False
) -> Tensor:
    """``F.grid_sample`` in two or three dimensions, with zeros or the border outside.

    MNN's nearest mode rounds halves up, where torch rounds them to even.
    See ``source/backend/cpu/GridSampler.hpp``.

    >>> grid_sample(torch.tensor([[[[1.0, 2.0]]]]), torch.zeros(1, 1, 1, 2), nearest=True).item()
    2.0
    """
    _check(x.shape, grid)
    # torch's kernels lack a second derivative, and some modes on MPS.
    learning = torch.is_grad_enabled() and (x.requires_grad or grid.requires_grad)
    if not (nearest or learning) and devices.backend(x) in ("cpu", "cuda"):
        padding = "zeros" if zeros else "border"
        return F.grid_sample(widen(x), widen(grid), "bilinear", padding, align_corners).to(x.dtype)
    flat = widen(x).flatten(2)
    terms = [
        flat.gather(2, index.expand(-1, x.shape[1], -1)) * weight
        for index, weight in _taps(grid, x.shape[2:], nearest, zeros, align_corners)
    ]
    return sum(terms[1:], terms[0]).reshape(*x.shape[:2], *grid.shape[1:-1]).to(x.dtype)


def grid_sample_gradient(
    gradient: Tensor,
    grid: Tensor,
    shape: Sequence[int],
    *,
    nearest: bool = False,
    zeros: bool = True,
    align_corners: bool = False,
) -> Tensor:
    """What :func:`grid_sample` passes back to an input of ``shape`` for the ``gradient`` of its result."""
    _check(shape, grid)
    flat = widen(gradient).flatten(2)
    result = flat.new_zeros(shape).flatten(2)
    for index, weight in _taps(grid, shape[2:], nearest, zeros, align_corners):
        result = result.scatter_add(2, index.expand_as(flat), flat * weight)
    return result.reshape(shape).to(gradient.dtype)


def _check(shape: Sequence[int], grid: Tensor) -> None:
    rank = len(shape)
    if rank not in (4, 5) or grid.ndim != rank or grid.shape[-1] != rank - 2 or grid.shape[0] != shape[0]:
        raise ValueError(
            f"expected (N, C, H, W) with a grid (N, h, w, 2), or (N, C, D, H, W) with (N, d, h, w, 3), "
            f"got {list(shape)} and {list(grid.shape)}"
        )


def _taps(
    grid: Tensor, sizes: Sequence[int], nearest: bool, zeros: bool, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """The flat index and the weight, each (N, 1, points), of every pixel that a point draws on."""
    points = widen(grid).flatten(1, -2)[:, None]
    taps = [(torch.zeros_like(points[..., 0], dtype=torch.int64), torch.ones_like(points[..., 0]))]
    for axis, size in enumerate(sizes):
        u = points[..., -1 - axis] + 1
        u = u * (size - 1) / 2 if align_corners else (u * size - 1) / 2
        u = u.clamp(-2, size + 1)
        low = (u + 0.5 if nearest else u).detach().floor()
        sides = [(low, torch.ones_like(u))] if nearest else [(low, low + 1 - u), (low + 1, u - low)]
        if zeros:
            sides = [(at, share.masked_fill((at < 0) | (at >= size), 0)) for at, share in sides]
        sides = [(at.long().clamp(0, size - 1), share) for at, share in sides]
        taps = [(index * size + at, weight * share) for index, weight in taps for at, share in sides]
    return taps
