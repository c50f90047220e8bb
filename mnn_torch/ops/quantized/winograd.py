"""Convolution that is quantised in the Winograd domain, as MNN's EMA quantiser makes by default."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mnn_torch.ops.quantized.convolution import Int8Conv2d, Integers
from mnn_torch.ops.quantized.rounding import Grid, quantize, reciprocal, round_through_

_POINTS = (0, 1, -1, 2, -2, 3, -3)
TILE_SIZES = (4, 6, 8)


class WinogradInt8Conv2d(Int8Conv2d):
    """An :class:`Int8Conv2d` of stride 1 that rounds again after transforming its tiles and its filters.

    A square tile of T positions gives ``unit`` outputs along each axis. ``tile_scale`` and ``tile_zero``
    have shape (T,), and ``filter_scale`` (T, out). See ``source/backend/cpu/compute/ConvInt8Winograd.cpp``.
    """

    tile_scale: Tensor
    tile_zero: Tensor
    filter_scale: Tensor
    to_tiles: Tensor
    to_filters: Tensor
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
        rows, columns = map(_transforms, unit, self.kernel_size)
        matrices = [torch.from_numpy(np.kron(*pair)).float() for pair in zip(rows, columns, strict=True)]
        names = "to_tiles", "to_filters", "from_tiles", "tile_scale", "tile_zero", "filter_scale"
        for name, tensor in zip(names, (*matrices, tile_scale, tile_zero, filter_scale), strict=True):
            self.register_buffer(name, tensor, persistent=False)

    def _codes(self, steps: Tensor, integers: Integers, target: Grid) -> Tensor:
        weight, scale, bias = integers
        filters = torch.einsum("tk,oik->toi", self.to_filters, weight.flatten(2) * scale.view(-1, 1, 1))
        divisor = torch.where(self.filter_scale == 0, 1.0, self.filter_scale)[..., None]
        filters = round_through_(filters / divisor + 1e-6 * filters.detach().sign(), "away", -127, 127)

        top, left = self.padding
        assert not isinstance(top, str) and not isinstance(left, str)
        x = F.pad(steps, (left, left + self.unit[1] - 1, top, top + self.unit[0] - 1))
        height, width = (x.shape[2 + i] - self.tile + 1 for i in range(2))
        kernels = self.to_tiles.view(-1, 1, self.tile, self.tile)
        tiles = F.conv2d(x.flatten(0, 1)[:, None], kernels, None, self.unit) * self.input_grid.scale
        zero = self.tile_zero.view(-1, 1, 1)
        tiles = quantize(tiles, 1 / self.tile_scale.view(-1, 1, 1), zero, -127, 127) - zero

        sums = torch.einsum("toi,nithw->nothw", filters, tiles.unflatten(0, (-1, x.shape[1])))
        sums = sums * (self.filter_scale.T * self.tile_scale)[..., None, None]
        y = F.conv_transpose2d(sums.flatten(0, 1), self.from_tiles.view(-1, 1, *self.unit), None, self.unit)
        y = F.pad(y, (0, width - y.shape[3], 0, height - y.shape[2]))[:, 0].unflatten(0, (-1, len(bias)))
        return y * reciprocal(target.scale) + (bias / target.scale + target.zero).view(-1, 1, 1)


def _transforms(unit: int, kernel: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook's matrices for one axis, with a row per point and the last for infinity."""
    points = np.array(_POINTS[: unit + kernel - 2], np.float64)
    rows = [np.append(np.poly(np.delete(points, i))[::-1], 0) for i in range(len(points))]
    rows[0] *= np.sign(rows[0][0])
    values = [np.polyval(row[::-1], point) for row, point in zip(rows, points, strict=True)]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return np.vstack([*rows, np.poly(points)[::-1]]), powers(kernel) / np.c_[[*values, 1]], powers(unit)
