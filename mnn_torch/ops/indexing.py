"""Gathering and scattering. As in MNN, a read outside the tensor gives zero and a write there is dropped."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from ..support.checks import check_choice
from ..support.tracing import holds, known
from .reduction import positive_axis

Combine = Literal["replace", "sum", "subtract", "prod", "amax", "amin"]


def gather(x: Tensor, indices: Tensor, axis: int = 0, reach: int | None = None) -> Tensor:
    """Replace ``axis`` by the slices at ``indices``. An index below 0 or past the end gives zeros.

    ``reach`` promises that every index is in ``range(reach)``, which saves checking them.
    See ``source/geometry/GeometryGather.cpp``.

    >>> gather(torch.tensor([5, 6, 7]), torch.tensor([2, -1, 3])).tolist()
    [7, 0, 0]
    """
    axis = positive_axis(axis, x.ndim)
    size, flat = x.shape[axis], indices.reshape(-1)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if holds(size == 0):
        return x.new_zeros(shape)
    if reach is not None and known(reach <= size):
        return x.index_select(axis, flat).reshape(shape)
    inside = (flat >= 0) & (flat < size)
    picked = x.index_select(axis, torch.where(inside, flat, 0))
    return torch.where(inside.reshape(flat.shape[0], *[1] * (x.ndim - axis - 1)), picked, 0).reshape(shape)


def gather_one(x: Tensor, index: int, axis: int) -> Tensor:
    """:func:`gather` for one index that is a Python number."""
    if known(index >= 0) and known(index < x.shape[axis]):
        return x.select(axis, index)
    return gather(x, x.new_full((), index, dtype=torch.int32), axis)


def gather_nd(x: Tensor, indices: Tensor, batch_axes: int = 0) -> Tensor:
    """The slices of ``x`` whose leading coordinates are the rows of ``indices``.

    A row becomes one flat offset, and only that is checked. The coordinates start after ``batch_axes``,
    and the offset of each batch must already be in them, as MNN's converter arranges.
    """
    end = batch_axes + indices.shape[-1]
    if end > x.ndim:
        raise ValueError(f"cannot index {end} axes of a tensor of shape {list(x.shape)}")
    rows = x.reshape(math.prod(x.shape[:end]), *x.shape[end:])
    return gather(rows, _row_offsets(indices, x.shape[batch_axes:end]))


def gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """``torch.gather``, except that only each element's flat offset is checked."""
    return gather(x.reshape(-1), _element_offsets(indices, x.shape, axis))


def scatter_nd(
    updates: Tensor,
    indices: Tensor,
    shape: Sequence[int],
    base: Tensor | None = None,
    combine: Combine = "replace",
) -> Tensor:
    """``base``, or zeros of ``shape``, with ``updates`` at the coordinates in the rows of ``indices``.

    Under "replace" the last write to a place wins. See ``source/geometry/GeometryScatter.cpp``.

    >>> scatter_nd(torch.tensor([7, 8, 9]), torch.tensor([[2], [0], [2]]), [4]).tolist()
    [8, 0, 9, 0]
    """
    depth = indices.shape[-1]
    if depth > len(shape):
        raise ValueError(f"cannot index {depth} axes of a tensor of shape {list(shape)}")
    if base is None:
        base = updates.new_zeros(shape)
    elif base.ndim == 0:
        base = base.expand(shape)
    offsets, width = _row_offsets(indices, shape[:depth]).reshape(-1), math.prod(shape[depth:])
    rows = base.reshape(math.prod(shape[:depth]), width)
    return _scatter_rows(rows, offsets, updates.reshape(offsets.shape[0], width), combine).reshape(shape)


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, combine: Combine = "replace"
) -> Tensor:
    """``torch.scatter``, except that only each element's flat offset is checked and the last write wins."""
    offsets = _element_offsets(indices, x.shape, axis).reshape(-1)
    rows = updates.reshape(-1)[: offsets.shape[0], None]
    return _scatter_rows(x.reshape(-1)[:, None], offsets, rows, combine).reshape(x.shape)


def _row_offsets(indices: Tensor, shape: Sequence[int]) -> Tensor:
    offsets = indices[..., 0] if shape else indices.new_zeros(indices.shape[:-1])
    for axis in range(1, len(shape)):
        offsets = offsets * shape[axis] + indices[..., axis]
    return offsets


def _element_offsets(indices: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    if indices.ndim != len(shape):
        raise ValueError(f"expected indices of rank {len(shape)}, got shape {list(indices.shape)}")
    axis = positive_axis(axis, len(shape))
    offsets = indices * math.prod(shape[axis + 1 :])
    for other in range(len(shape)):
        if other != axis:
            steps = torch.arange(indices.shape[other], dtype=indices.dtype, device=indices.device)
            steps = steps * math.prod(shape[other + 1 :])
            offsets = offsets + steps.reshape(steps.shape[0], *[1] * (len(shape) - other - 1))
    return offsets


def _scatter_rows(rows: Tensor, offsets: Tensor, updates: Tensor, combine: Combine) -> Tensor:
    check_choice("combine", combine, Combine)
    count = rows.shape[0]
    if holds(offsets.shape[0] == 0):
        return rows
    # Writes outside the tensor go to a spare row.
    offsets = torch.where((offsets >= 0) & (offsets < count), offsets, count).long()
    if combine == "replace":
        # torch does not say which of two writes wins, so find each row's last writer and read from it.
        order = torch.arange(offsets.shape[0], dtype=torch.int32, device=offsets.device)
        last = order.new_full((count + 1,), -1).scatter_reduce(0, offsets, order, "amax")[:count]
        return torch.where(last[:, None] >= 0, updates.index_select(0, last.clamp(min=0)), rows)
    rows = torch.cat([rows, rows.new_zeros(1, rows.shape[1])])
    places = offsets[:, None].expand(updates.shape)
    if combine in ("sum", "subtract"):
        return rows.scatter_add(0, places, updates if combine == "sum" else -updates)[:count]
    return rows.scatter_reduce(0, places, updates, combine)[:count]
