"""DepthToSpace and SpaceToDepth: trade channels for resolution."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from ...support.checks import check_choice, check_count
from ...support.proxies import fx_leaf
from ...support.substitutes import substituted
from ...support.tracing import channels_innermost, exporting, holds
from ..layout import Layout, from_nchw, to_nchw

DepthMode = Literal["DCR", "CRD"]


@fx_leaf
def depth_to_space(x: Tensor, block_size: int, *, mode: DepthMode = "DCR", layout: Layout = "NCHW") -> Tensor:
    """Spread channels over b x b tiles: (N, C*b*b, H, W) to (N, C, H*b, W*b), for any dtype.

    MNN defaults to "DCR" (tile position varies slowest); ``pixel_shuffle`` is "CRD". MNN drops channels
    that fill no tile; here they are an error. See ``source/geometry/GeometryDepthToSpace.cpp``.

    >>> import torch
    >>> depth_to_space(torch.arange(8).view(1, 8, 1, 1), 2)[0, 0].tolist()
    [[0, 2], [4, 6]]
    """
    x, b = _image("DepthToSpace", x, block_size, mode, layout), block_size
    n, channels, h, w = x.shape
    if holds(channels % (b * b) != 0):
        raise ValueError(f"block_size={b} needs a multiple of {b * b} channels, got {channels}")
    if (whole := substituted(depth_to_space, x, b, mode)) is not None:
        return from_nchw(whole, layout)
    c = channels // (b * b)
    if _exporting_floats(x):
        return from_nchw(F.pixel_shuffle(_transpose_channels(x, b * b, c) if mode == "DCR" else x, b), layout)
    tiles = (
        x.reshape(n, b, b, c, h, w).permute(0, 3, 1, 2, 4, 5)
        if mode == "DCR"
        else x.reshape(n, c, b, b, h, w)
    )
    if channels_innermost(x):
        y = tiles.permute(0, 4, 2, 5, 3, 1).reshape(n, h * b, w * b, c).permute(0, 3, 1, 2)
    else:
        y = tiles.permute(0, 1, 4, 2, 5, 3).reshape(n, c, h * b, w * b)
    return from_nchw(y, layout)


@fx_leaf
def space_to_depth(x: Tensor, block_size: int, *, mode: DepthMode = "DCR", layout: Layout = "NCHW") -> Tensor:
    """The inverse of :func:`depth_to_space`: (N, C, H*b, W*b) to (N, C*b*b, H, W).

    >>> import torch
    >>> space_to_depth(torch.arange(8).view(1, 2, 2, 2), 2).flatten().tolist()
    [0, 4, 1, 5, 2, 6, 3, 7]
    """
    x, b = _image("SpaceToDepth", x, block_size, mode, layout), block_size
    n, c, height, width = x.shape
    if holds(height % b != 0) or holds(width % b != 0):
        raise ValueError(f"block_size={b} needs a height and width that it divides, got {height} x {width}")
    if (whole := substituted(space_to_depth, x, b, mode)) is not None:
        return from_nchw(whole, layout)
    h, w = height // b, width // b
    if _exporting_floats(x):
        x = F.pixel_unshuffle(x, b)
        return from_nchw(_transpose_channels(x, c, b * b) if mode == "DCR" else x, layout)
    tiles, depth = x.reshape(n, c, h, b, w, b), (3, 5, 1) if mode == "DCR" else (1, 3, 5)
    if channels_innermost(x):
        y = tiles.permute(0, 2, 4, *depth).reshape(n, h, w, c * b * b).permute(0, 3, 1, 2)
    else:
        y = tiles.permute(0, *depth, 2, 4).reshape(n, c * b * b, h, w)
    return from_nchw(y, layout)


def _check(block_size: int, mode: DepthMode, layout: Layout) -> None:
    check_count("block_size", block_size)
    check_choice("mode", mode, DepthMode)
    check_choice("layout", layout, Layout)


def _image(op: str, x: Tensor, block_size: int, mode: DepthMode, layout: Layout) -> Tensor:
    _check(block_size, mode, layout)
    if x.ndim != 4:
        raise ValueError(f"{op} needs 4 axes in {layout}, got shape {tuple(x.shape)}")
    return to_nchw(x, layout)


def _exporting_floats(x: Tensor) -> bool:
    """Other runtimes have a native pixel shuffle for floats, and Core ML has no tensors of rank 6."""
    return exporting() and x.is_floating_point()


def _transpose_channels(x: Tensor, rows: int, columns: int) -> Tensor:
    return x.reshape(x.shape[0], rows, columns, *x.shape[2:]).transpose(1, 2).reshape(x.shape)


class _DepthSpace(nn.Module):
    def __init__(self, block_size: int, *, mode: DepthMode = "DCR", layout: Layout = "NCHW") -> None:
        super().__init__()
        _check(block_size, mode, layout)
        self.block_size, self.mode, self.layout = block_size, mode, layout

    def extra_repr(self) -> str:
        return f"{self.block_size}, mode={self.mode!r}, layout={self.layout!r}"


class DepthToSpace(_DepthSpace):
    """Module form of :func:`depth_to_space`."""

    def forward(self, x: Tensor) -> Tensor:
        return depth_to_space(x, self.block_size, mode=self.mode, layout=self.layout)


class SpaceToDepth(_DepthSpace):
    """Module form of :func:`space_to_depth`."""

    def forward(self, x: Tensor) -> Tensor:
        return space_to_depth(x, self.block_size, mode=self.mode, layout=self.layout)
