"""Reading and writing strided windows of flat tensors, which is what MNN reduces all data movement to.

Reads are views. Writes are a transpose or a concatenation where the windows allow, and else one gather.
See ``source/backend/cpu/CPURaster.cpp``.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Window(NamedTuple):
    """The elements at ``offset + i * strides``, for every index ``i`` within ``sizes``."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def bounds(window: Window) -> tuple[int, int]:
    """The lowest position of a window, and the one after its highest."""
    reach = [(size - 1) * stride for size, stride in zip(window[1], window[2], strict=True)]
    return window[0] + sum([min(n, 0) for n in reach]), window[0] + sum([max(n, 0) for n in reach]) + 1


def is_dense(window: Window) -> bool:
    """Whether the window has each position between its bounds exactly once."""
    _, _, stride = _slab(window)
    return stride == 0


def read(x: Tensor, window: Window) -> Tensor:
    """A window of ``x`` in row-major order. Strides may be negative, zero or overlapping.

    >>> read(torch.arange(6), Window(2, (3, 2), (-1, 3))).tolist()
    [[2, 5], [1, 4], [0, 3]]
    """
    (_, sizes, strides), (low, high) = window, bounds(window)
    if 0 in sizes:
        return x.new_zeros(sizes)
    if low < 0 or high > x.numel():
        raise ValueError(f"a region reads elements {low} to {high - 1} of a tensor of {x.numel()}")
    x, axes, span = x.reshape(-1), _axes(window), high - low
    for axis in axes:
        size, stride = sizes[axis], abs(strides[axis])
        inner = span - (size - 1) * stride
        # Whole rows make a plain reshape, even if the window starts within the first or ends within the last.
        start = min(low, x.shape[-1] - size * stride)
        if start >= 0 and low - start + inner <= stride:
            x, low = _narrow(x, start, size * stride).unflatten(-1, (size, stride)), low - start
        else:
            x, low = _narrow(x, low, span).unfold(-1, inner, stride), 0
        span = inner
    x = x.select(-1, low).permute([axes.index(axis) for axis in sorted(axes)])
    flipped = [i for i, axis in enumerate(sorted(axes)) if strides[axis] < 0]
    x = x.flip(flipped) if flipped else x
    return x.reshape([size if axis in axes else 1 for axis, size in enumerate(sizes)]).expand(sizes)


def tiles(windows: Sequence[Window], count: int) -> bool:
    """Whether the windows are the parts of a concatenation, in order, that has ``count`` elements."""
    slabs = [_slab(window) for window in windows]
    row, end = sum([width for _, width, _ in slabs]), 0
    for window, (rows, width, stride) in zip(windows, slabs, strict=True):
        if bounds(window)[0] != end or rows * row != count or stride not in (0, row):
            return False
        end += width
    return bool(windows)


def join(pieces: Sequence[Tensor], windows: Sequence[Window]) -> Tensor:
    """The flat tensor that holds each piece in its window, for windows that :func:`tiles` accepts."""
    parts = []
    for piece, window in zip(pieces, windows, strict=True):
        axes = _axes(window)
        flipped = [axis for axis in axes if window[2][axis] < 0]
        piece = piece.flip(flipped) if flipped else piece
        order = axes + [axis for axis in range(piece.ndim) if axis not in axes]
        parts.append(piece.permute(order).reshape(_slab(window)[:2]))
    return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).reshape(-1)


def positions(like: Tensor, window: Window) -> Tensor:
    """The position of each element of a window."""
    index = like.new_full((), window[0], dtype=torch.int64)
    for size, stride in zip(window[1], window[2], strict=True):
        index = index.unsqueeze(-1) + torch.arange(size, device=like.device) * stride
    return index


def last_writes(index: Tensor, count: int) -> Tensor:
    """For each of ``count`` positions, 1 more than where it last occurs in ``index``, or 0."""
    numbers = torch.arange(1, index.numel() + 1, dtype=torch.int32, device=index.device)
    return numbers.new_zeros(count).scatter_reduce(0, index, numbers, "amax")


def window_table(like: Tensor, windows: Sequence[Window], count: int) -> Tensor:
    return last_writes(torch.cat([positions(like, window).reshape(-1) for window in windows]), count)


def place(pieces: Sequence[Tensor], table: Tensor, old: Tensor | None = None) -> Tensor:
    """The flat tensor that a table of :func:`last_writes` describes. The rest is ``old``, or zeros."""
    pool = torch.cat([pieces[0].new_zeros(1), *[piece.reshape(-1) for piece in pieces]])
    new = pool.index_select(0, table)
    return new if old is None else torch.where(table > 0, new, old.reshape(-1))


def zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return like.new_zeros(shape, dtype=like.dtype if dtype.is_floating_point else dtype)


def expect_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    if list(x.shape) != list(shape):
        raise ValueError(
            f"this static model was saved for an input of shape {list(shape)}, got {list(x.shape)}"
        )
    return x


def _narrow(x: Tensor, start: int, length: int) -> Tensor:
    return x if length == x.shape[-1] else x.narrow(-1, start, length)


def _axes(window: Window) -> list[int]:
    """The axes along which the position changes, slowest first."""
    _, sizes, strides = window
    moving = [(-abs(strides[axis]), axis) for axis in range(len(sizes)) if sizes[axis] > 1 and strides[axis]]
    return [axis for _, axis in sorted(moving)]


def _slab(window: Window) -> tuple[int, int, int]:
    """The window as evenly spaced runs: their number, length and spacing. That is 0 for one, -1 if uneven."""
    _, sizes, strides = window
    rows, width, spacing = 1, 1, 0
    for axis in _axes(window)[::-1]:
        size, stride = sizes[axis], abs(strides[axis])
        if not spacing and stride == width:
            width *= size
        elif stride > width and (not spacing or stride == spacing * rows):
            rows, spacing = rows * size, spacing or stride
        else:
            return 1, 1, -1
    return rows, width, spacing if rows * width == math.prod(sizes) else -1
