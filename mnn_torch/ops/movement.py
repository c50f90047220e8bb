"""Operators that only move elements: reshaping, slicing, joining and repeating."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..support import sizes
from ..support.sizes import Number


def shape_of(x: Tensor, start: int | None = None, end: int | None = None) -> Tensor:
    """``x.shape[start:end]`` as an int32 vector."""
    dims = x.shape[start:end]
    return sizes.to_tensor(x, dims, [len(dims)], torch.int32) if dims else x.new_zeros(0, dtype=torch.int32)


def count_of(x: Tensor, axes: bool) -> Tensor:
    """The number of axes, or else of elements, as an int32 scalar."""
    return x.new_full((), x.ndim if axes else x.numel(), dtype=torch.int32)


def reshape_keeping_zeros(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape, where 0 stands for the size that ``x`` has on that axis."""
    return x.reshape(
        [x.shape[axis] if size == 0 and axis < x.ndim else size for axis, size in enumerate(shape)]
    )


def flatten_to_matrix(x: Tensor, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Drop these axes. Unlike ``torch.squeeze``, it refuses one that is not of size 1."""
    for axis in axes:
        if x.shape[axis] != 1:
            raise ValueError(f"axis {axis} must have size 1 to be squeezed, got shape {list(x.shape)}")
    return x.squeeze(tuple(axes))


def unsqueeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Insert axes of size 1 at these positions of the result."""
    rank = x.ndim + len(axes)
    for axis in sorted([axis + rank if axis < 0 else axis for axis in axes]):
        x = x.unsqueeze(axis)
    return x


def reverse_axes(x: Tensor) -> Tensor:
    return x.permute(list(range(x.ndim))[::-1])


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Broadcast ``x`` and ``shape`` against each other, as ONNX's Expand does."""
    shape = [1] * (x.ndim - len(shape)) + list(shape)
    new = len(shape) - x.ndim
    return x.expand([-1 if axis >= new and size == 1 else size for axis, size in enumerate(shape)])


def fill(value: Tensor, shape: Sequence[int]) -> Tensor:
    return value.reshape(-1)[0].expand(shape)


def split(x: Tensor, lengths: Sequence[int], axis: int, count: int) -> tuple[Tensor, ...]:
    """The first ``count`` consecutive pieces of these lengths, of which one may be -1 for the rest."""
    rest = x.shape[axis] - sum(lengths) - 1
    pieces, start = [], 0
    for length in lengths[:count]:
        length = rest if length == -1 else length
        pieces.append(x.narrow(axis, start, length))
        start = start + length
    return tuple(pieces)


def split_evenly(x: Tensor, parts: int, axis: int, count: int) -> tuple[Tensor, ...]:
    return split(x, [x.shape[axis] // parts] * count, axis, count)


def unpack(x: Tensor, axis: int, count: int) -> tuple[Tensor, ...]:
    return tuple([x.select(axis, i) for i in range(count)])


def crop_box(x: Tensor, begin: Sequence[int], size: Sequence[int]) -> Tensor:
    """TensorFlow's slice: a size of -1 reaches the end of its axis."""
    if not x.ndim == len(begin) == len(size):
        raise ValueError(
            f"expected a begin and a size for each of {x.ndim} axes, got {len(begin)} and {len(size)}"
        )
    for axis in range(x.ndim):
        start = begin[axis] + x.shape[axis] if begin[axis] < 0 else begin[axis]
        x = x.narrow(axis, start, x.shape[axis] - start if size[axis] == -1 else size[axis])
    return x


def index(x: Tensor, key: Sequence[Any]) -> Tensor:
    """NumPy's basic indexing, with the negative steps that torch lacks.

    >>> index(torch.arange(6), [slice(4, None, -2)]).tolist()
    [4, 2, 0]
    """
    forward, axis = [], 0
    for position, item in enumerate(key):
        if isinstance(item, slice) and item.step < 0:
            x = x.flip(axis)
            start, stop = [None if end is None else -end - 1 for end in (item.start, item.stop)]
            item = slice(start, stop, -item.step)
        forward.append(item)
        if item is Ellipsis:
            axis = x.ndim - len([later for later in key[position + 1 :] if later is not None])
        elif item is not None:
            axis += 1
    return x[tuple(forward)]


def slice_axes(x: Tensor, axes: Sequence[int], slices: Sequence[slice]) -> Tensor:
    key = [slice(None, None, 1)] * x.ndim
    for axis, item in zip(axes, slices, strict=True):
        key[axis] = item
    return index(x, key)


def assign(x: Tensor, key: Sequence[Any], value: Tensor) -> Tensor:
    """A copy of ``x`` with ``x[key] = value``."""
    where = index(torch.arange(x.numel(), device=x.device).reshape(x.shape), key)
    value = value if value.numel() == where.numel() else value.expand(where.shape)
    return x.reshape(-1).scatter(0, where.reshape(-1), value.reshape(-1)).reshape(x.shape)


def arange(like: Tensor, start: Number, limit: Number, delta: Number, floating: bool) -> Tensor:
    """``start``, ``start + delta`` and so on, short of ``limit``, on the device of ``like``."""
    if floating:
        count = sizes.ceil(sizes.float32(sizes.float32(limit - start) / delta))
    else:
        count = -sizes.floor_divide(start - limit, delta)
    steps = torch.arange(sizes.maximum(count, 0), dtype=torch.int32, device=like.device)
    if floating:
        return (steps.to(torch.promote_types(like.dtype, torch.float32)) * delta + start).to(like.dtype)
    return steps * delta + start
