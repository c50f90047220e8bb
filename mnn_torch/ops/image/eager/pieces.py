"""Reading the 2 x 2 neighbours of any points, a piece of the output at a time, with one index a pixel.

A piece is some rows of a few images, with the axes (images, rows, channels, columns). Rows come before
channels so that all reads for a row follow each other, while their source is in the cache.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..points import SamplePoints
from .levels import scratch

Piece = tuple[slice, slice]

_PIECE = 2**16  # Pixels. Torch shares an op among its threads from half this many.


def pieces(batch: int, height: int, width: int) -> Iterator[Piece]:
    """With an image for each thread, no two threads add to the same part of the pixels' gradient."""
    images = min(batch, max(_PIECE // (height * width), torch.get_num_threads()))
    rows = -(-height // -(-images * height * width // _PIECE))
    for image, row in itertools.product(range(0, batch, images), range(0, height, rows)):
        yield slice(image, image + images), slice(row, row + rows)


def buffer(name: str, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.from_numpy(scratch(name, shape, f"u{dtype.itemsize}")).view(dtype)


def locate(x: Tensor, points: SamplePoints, piece: Piece) -> tuple[Tensor, Tensor, Tensor]:
    """The flat index of each point's upper left neighbour, and the fractions across and down.

    A point on the last row or column counts as a whole step from the one before, so all neighbours exist.
    """
    height, width = x.shape[2:]
    positions = points.u[piece], points.v[piece]
    fractions, corners = buffer("points", (2, 2, *positions[0].shape)).unbind()
    for position, fraction, corner, size in zip(positions, fractions, corners, (width, height), strict=True):
        torch.floor(fraction.copy_(position).clamp_(0, size - 1), out=corner).clamp_(max=size - 2)
    a, b = fractions.sub_(corners).unsqueeze(3)
    columns, rows = corners if height * width <= 2**24 else corners.double()
    flat = columns.add_(rows, alpha=width).nan_to_num_()
    return buffer("index", flat.shape, torch.int64).copy_(flat), a, b


def neighbours(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """The left and the right ones as float32, each (images, rows, upper and lower, channels, columns)."""
    (images, count, height, width), (_, rows, columns) = x.shape, index.shape
    shape, (image, channel, row, column) = (images, rows, 2, 2, count, columns), x.stride()
    blocks = x.as_strided((*shape[:5], (height - 1) * width - 1), (image, 0, column, row, channel, column))
    index, floats = index.view(images, rows, 1, 1, 1, columns).expand(shape), buffer("floats", shape)
    if x.dtype == torch.float32:
        torch.gather(blocks, 5, index, out=floats)
    else:
        floats.copy_(torch.gather(blocks, 5, index, out=buffer("pixels", shape, x.dtype)))
    return floats[:, :, 0], floats[:, :, 1]
