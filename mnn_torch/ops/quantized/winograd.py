"""Convolution that is quantised in the Winograd domain, as MNN's EMA quantiser makes by default."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...support.devices import divide
from .convolution import Int8Conv2d, Integers
from .rounding import Grid, quantize, reciprocal, round_through_

_POINTS = (0, 1, -1, 2, -2)
_DIVISORS = {4: (1, 2, 2, 1), 6: (4, -6, -6, 24, 24, 1)}
TILE_SIZES = tuple(_DIVISORS)


class WinogradInt8Conv2d(Int8Conv2d):
    """An :class:`Int8Conv2d` of stride 1 that rounds again after transforming its tiles and its filters.

    A square tile of T positions gives ``unit`` outputs along each axis. ``tile_scale`` and ``tile_zero``
    have shape (T,), and ``filter_scale`` (T, out). One step in a tile is several in the output, so both
    transforms add in MNN's order. See ``source/backend/cpu/compute/ConvInt8Winograd.cpp``.
    """

    tile_scale: Tensor
    tile_zero: Tensor
    filter_scale: Tensor
    filter_rows: Tensor
    filter_columns: Tensor
    from_tiles: Tensor

    def __init__(
        self,
        *args: Any,
        unit: tuple[int, int],
        tile_scale: Tensor,
        tile_zero: Tensor,
        filter_scale: Tensor,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.unit, self.tile = unit, unit[0] + self.kernel_size[0] - 1
        matrices = *(to_filters(self.tile, size) for size in self.kernel_size), from_tiles(self.tile, unit)
        tensors = *matrices, tile_scale, tile_zero, filter_scale
        names = "filter_rows", "filter_columns", "from_tiles", "tile_scale", "tile_zero", "filter_scale"
        for name, tensor in zip(names, tensors, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    def _codes(self, steps: Tensor, integers: Integers, target: Grid) -> Tensor:
        weight, scale, bias = integers
        filters = _product(_product(weight * scale.view(-1, 1, 1, 1), self.filter_rows), self.filter_columns)
        divisor = torch.where(self.filter_scale == 0, 1.0, self.filter_scale).T[:, None]
        filters = filters.flatten(2) / divisor
        filters = round_through_(filters + 1e-6 * filters.detach().sign(), "away", -127, 127)

        top, left = map(int, self.padding)
        height = steps.shape[2] + 2 * top - self.kernel_size[0] + 1
        width = steps.shape[3] + 2 * left - self.kernel_size[1] + 1
        tiles = transformed_tiles(steps * self.input_grid.scale, (top, left), self.tile, self.unit)
        tiles = quantize(tiles, 1 / self.tile_scale, self.tile_zero, -127, 127) - self.tile_zero

        sums = torch.einsum("oit,nihwt->nothw", filters, tiles)
        sums = sums * (self.filter_scale.T * self.tile_scale)[..., None, None]
        y = F.conv_transpose2d(sums.flatten(0, 1), self.from_tiles.view(-1, 1, *self.unit), None, self.unit)
        y = F.pad(y, (0, width - y.shape[3], 0, height - y.shape[2]))[:, 0].unflatten(0, (-1, len(bias)))
        return y * reciprocal(target.scale) + (divide(bias, target.scale) + target.zero).view(-1, 1, 1)


def to_filters(tile: int, size: int) -> Tensor:
    """The matrix that transforms one axis of a filter."""
    return torch.from_numpy(_powers(tile, size) / np.c_[list(_DIVISORS[tile])]).float()


def from_tiles(tile: int, unit: tuple[int, int]) -> Tensor:
    """What each position of a tile adds to each of its outputs."""
    return torch.from_numpy(np.kron(*(_powers(tile, size) for size in unit))).float()


def transformed_tiles(x: Tensor, padding: tuple[int, int], tile: int, unit: tuple[int, int]) -> Tensor:
    """An image as (samples, channels, rows of tiles, columns of tiles, positions)."""
    top, left = padding
    x = F.pad(x, (left, left + unit[1] - 1, top, top + unit[0] - 1))
    return _transform(_transform(x.unfold(2, tile, unit[0]).unfold(3, tile, unit[1]), 5), 4).flatten(4)


def _powers(tile: int, count: int) -> np.ndarray:
    """The first powers of Toom-Cook's points, with a last row for the point at infinity."""
    return np.vstack([np.vander(_POINTS[: tile - 1], count, increasing=True), np.eye(count)[-1]])


def _product(filters: Tensor, matrix: Tensor) -> Tensor:
    """Multiply axis 2 by ``matrix``, a term at a time, and make it the last axis."""
    first, *rest = (filters[:, :, i, :, None] * matrix[:, i] for i in range(matrix.shape[1]))
    return sum(rest, first)


def _transform(tiles: Tensor, axis: int) -> Tensor:
    """See ``source/backend/cpu/x86_x64/avx/WinogradFunctions.cpp``."""
    x = tiles.unbind(axis)
    if len(x) == 4:
        return torch.stack([x[0] - x[2], x[1] + x[2], x[2] - x[1], x[3] - x[1]], axis)
    first, odd, even, last = (x[i + 2] - 4 * x[i] for i in range(4))
    near, far = x[4] - x[2], (x[3] - x[1]) * 2
    return torch.stack([even - first, even + odd, even - odd, near + far, near - far, last - odd], axis)
