"""Writing at indices, which is also what assignments to slices become."""

import math
from typing import Any

import torch
from torch import Tensor

from ....format.schema import BinaryOp, BinaryOpOperation, OpType
from ..builder import Builder
from ..registry import aten, emits, rewrites
from ..values import Size, Value, inverse
from .elementwise import operands
from .indexing import are_adjacent, flat_indices
from .movement import first_position

_REPLACE = BinaryOpOperation(-1)
_COMBINE = {None: _REPLACE, "add": BinaryOpOperation.ADD, "multiply": BinaryOpOperation.MUL}


@emits(aten.slice_scatter.default)
def slice_scatter(g: Builder, x: Value, part: Value, dim: int, start: Size, stop: Size, step: Size) -> Value:
    axis = x.axis(dim)
    (part,), size, length = operands(g, part), x.shape[axis], part.shape[axis]
    start = first_position(start, size)
    if length in (0, size):
        return x if length == 0 else part
    if step != 1:
        places = g.binary("ADD", g.binary("MUL", g.arange(length), step), start)
        return index_put(g, x, [*[None] * axis, places], part, False)
    before, after = (0, start), (start + length, size - start - length)
    head, tail = ([g.slice(x, axis, *span)] if span[1] != 0 else [] for span in (before, after))
    return g.concat([*head, part, *tail], axis)


@emits(aten.select_scatter.default)
def select_scatter(g: Builder, x: Value, part: Value, dim: int, index: Size) -> Value:
    return slice_scatter(g, x, g.reshape(part, x.with_size(x.axis(dim), 1)), dim, index, None, 1)


@rewrites(aten.diagonal_scatter.default)
def diagonal_scatter(x: Tensor, part: Tensor, offset: int, first: int, second: int) -> Tensor:
    steps = torch.arange(part.shape[-1])
    x, places = x.movedim((first, second), (-2, -1)), [steps + max(-offset, 0), steps + max(offset, 0)]
    return aten.index_put(x, [*[None] * (x.ndim - 2), *places], part).movedim((-2, -1), (first, second))


@emits(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(g: Builder, x: Value, indices: list[Value | None], updates: Value, accumulate: bool) -> Value:
    if accumulate and not x.is_float:  # MNN combines updates as floats, whatever their type.
        return index_put(g, g.cast(x, torch.float32), indices, updates, True)
    updates = g.cast(updates, x.dtype)
    given = [(axis, item) for axis, item in enumerate(indices) if item is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool and updates.numel == 1:
        axis, mask = given[0]
        mask = g.reshape(mask, (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
        updates = g.reshape(updates, ())
        return g.where(mask, g.binary("ADD", x, updates) if accumulate else updates, x)
    axes, places = flat_indices(g, x, indices)
    if places.numel == 0:
        return x
    order = [*axes, *(axis for axis in range(x.rank) if axis not in axes)]
    moved = g.permute(x, order)
    rest, first = moved.shape[len(axes) :], axes[0] if are_adjacent(axes) else 0
    shape = (*rest[:first], *places.shape, *rest[first:])
    updates = g.expand(g.reshape(updates, updates.shape[max(updates.rank - len(shape), 0) :]), shape)
    last = first + places.rank
    updates = g.permute(updates, [*range(first, last), *range(first), *range(last, len(shape))])
    rows = g.reshape(moved, (math.prod(moved.shape[: len(axes)]), math.prod(rest)))
    y = g.op(
        OpType.ScatterNd,
        BinaryOp(op_type=_COMBINE["add" if accumulate else None]),
        g.reshape(places, (places.numel, 1)),
        g.reshape(updates, (places.numel, rows.shape[1])),
        g.sizes.vector(rows.shape),
        rows,
        like=rows,
    )
    return g.permute(g.reshape(y, moved.shape), inverse(order))


@emits(aten.scatter)
def scatter(g: Builder, x: Value, dim: int, indices: Value, source: Any, reduce: str | None = None) -> Value:
    if indices.numel == 0:
        return x
    if reduce and not x.is_float:
        return scatter(g, g.cast(x, torch.float32), dim, indices, source, reduce)
    axis, rank = x.axis(dim), max(x.rank, 1)
    x, indices, source = (g.with_rank(item, rank) for item in (x, indices, g.value(source, x.dtype)))
    for other, size in enumerate(indices.shape):
        source = source if source.shape[other] == 1 else g.slice(source, other, 0, size)
    table, source = BinaryOp(op_type=_COMBINE[reduce]), g.expand(source, indices.shape)
    return g.op(OpType.ScatterElements, table, x, indices, source, g.sizes.vector([axis]), like=x)


@emits(aten.scatter_add.default)
def scatter_add(g: Builder, x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter(g, x, dim, indices, source, "add")


@rewrites(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, with_own: bool
) -> Tensor:
    if not x.ndim:
        return scatter_reduce(x[None], 0, indices.reshape(1), source.reshape(1), reduce, with_own)[0]
    if indices.numel() == 0:
        return x
    limits: Any = (-math.inf, math.inf) if x.is_floating_point() else (-(2**31) + 1, 2**31 - 1)
    neutral = {"sum": 0, "mean": 0, "prod": 1, "amax": limits[0], "amin": limits[1]}[reduce]
    start = x if with_own else x.scatter(dim, indices, neutral)
    if reduce in ("amax", "amin"):
        # MNN's scatter ignores the updates for these, so each is compared with every place on the axis.
        dim %= x.ndim
        source = source[tuple(map(slice, indices.shape))].movedim(dim, -1)[..., None]
        hits = indices.movedim(dim, -1)[..., None] == torch.arange(x.shape[dim])
        best = getattr(torch, reduce)(torch.where(hits, source, neutral), -2).movedim(-1, dim)
        spare = [
            n for own, size in zip(best.shape[::-1], x.shape[::-1], strict=True) for n in (0, size - own)
        ]
        best = torch.constant_pad_nd(best, spare, neutral)
        return torch.maximum(start, best) if reduce == "amax" else torch.minimum(start, best)
    total = aten.scatter.reduce(start, dim, indices, source, reduce="multiply" if reduce == "prod" else "add")
    if reduce != "mean":
        return total
    counts = torch.full_like(x, with_own).scatter_add(dim, indices, torch.ones_like(source)).clamp(min=1)
    return total / counts if x.is_floating_point() else total // counts


@rewrites(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten().index_select(0, places).view(x.shape), x)


@rewrites(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int,
) -> tuple[Tensor, ...]:
    bags = (torch.arange(indices.shape[0])[:, None] >= offsets).sum(1) - 1
    spare = offsets.shape[0] - has_last_offset  # One more bag collects what is left out.
    bags = torch.where(indices == padding, spare, bags)
    rows = table.index_select(0, indices) * (1 if weights is None else weights[:, None])
    empty, places = table.new_zeros(spare + 1, table.shape[1]), bags[:, None].expand(rows.shape)
    pooled = scatter_reduce(empty, 0, places, rows, ("sum", "mean", "amax")[mode], False)[:spare]
    return pooled, bags, offsets.clone(), offsets.clone()
