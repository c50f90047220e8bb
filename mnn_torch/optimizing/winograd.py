"""3x3 convolution by Winograd's minimal filtering, as MNN does it by default."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..engines.eager.forms import product_by_onednn, suits_onednn
from ..support.tracing import stored

_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2), 5: (0, 1, -1, 1 / 2, -2, -1 / 2)}
"""Where the polynomials are evaluated, by the side of a tile's result. The usual 1 and 2 lose more bits."""
_IN_CACHE, _FEWEST_TILES = 1_000_000, 32


def best_unit(pixels: Tensor, outputs: int) -> int:
    """The side of a tile's result, or 0 where direct convolution is faster.

    It takes enough channels to outweigh the transforms, and enough tiles to share the enlarged weights.
    """
    batch, height, width, channels = pixels.shape
    tiles = {unit: batch * -(-height // unit) * -(-width // unit) for unit in _POINTS}
    products = {unit: count * (unit + 2) ** 2 for unit, count in tiles.items()}
    for unit in (5, 4, 2) if products[5] < 0.8 * products[4] else (4, 2):
        if tiles[unit] >= _FEWEST_TILES and min(height, width) >= unit + 2:
            fits = products[unit] * max(channels, outputs) <= _IN_CACHE
            return unit if min(channels, outputs) >= (256 if unit == 2 else 64 if fits else 128) else 0
    return 0


def convolve(x: Tensor, weight: Tensor, padding: Sequence[int], unit: int) -> Tensor:
    """(N, H, W, C) with (O, C, 3, 3) at stride 1."""
    to_tiles, to_filters, from_tiles = (torch.tensor(item, dtype=torch.float32) for item in _matrices(unit))
    filters = torch.einsum("ia,jb,ocab->ijco", to_filters, to_filters, weight).flatten(0, 1).contiguous()
    (batch, height, width, channels), (top, left), span = x.shape, padding, unit + 2
    height, width = height + 2 * top - 2, width + 2 * left - 2
    x = F.pad(x, (0, 0, left, left + -width % unit, top, top + -height % unit))
    x = stored(_mix(to_tiles, x.unfold(1, span, unit).movedim(-1, 2), 2))  # (N, rows, span, W, C)
    x = stored(_mix(to_tiles, x.unfold(3, span, unit).permute(0, 1, 3, 2, 5, 4), 4))
    rows, columns = x.shape[1:3]
    if suits_onednn(x.numel() * len(weight)):
        y = product_by_onednn(x.view(batch * rows * columns, -1), filters)
        y = y.view(batch, rows, columns, span, span, -1).transpose(2, 3)
    else:
        y = torch.bmm(x.view(-1, span * span, channels).transpose(0, 1), filters)
        y = y.view(span, span, batch, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
    y = stored(_mix(from_tiles, y, 4))  # (N, rows, span, columns, unit, O)
    y = stored(_mix(from_tiles, y, 2))
    return y.view(batch, rows * unit, columns * unit, -1)[:, :height, :width]


def _mix(matrix: Tensor, x: Tensor, axis: int) -> Tensor:
    """Multiply one axis by a small matrix, in a form that Inductor unrolls."""
    return (x.unsqueeze(axis) * matrix.view(*matrix.shape, *[1] * (x.ndim - axis - 1))).sum(axis + 1)


def _matrices(unit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom-Cook's transforms of the input, the filter and the products. The last point is infinity."""

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[unit], count, increasing=True), np.eye(count)[-1]])

    return np.linalg.inv(powers(unit + 2)).T, powers(3), powers(unit).T
