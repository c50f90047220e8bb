"""Reading at indices."""

from collections.abc import Sequence
from typing import Any

import torch

from ....format.schema import Extra, OpType
from ..builder import Builder
from ..registry import aten, emits
from ..values import Size, Value, broadcast_shape, constant, without_repeats


@emits(aten.embedding.default)
def embedding(g: Builder, table: Value, indices: Value, *_: Any) -> Value:
    return g.gather(table, 0, indices)


@emits(aten.index_select.default)
def index_select(g: Builder, x: Value, dim: int, indices: Value) -> Value:
    return g.gather(g.with_rank(x, max(x.rank, 1)), x.axis(dim), indices)


@emits(aten.gather.default)
def gather(g: Builder, x: Value, dim: int, indices: Value, _: bool = False) -> Value:
    axis = x.axis(dim)
    x, indices = (g.with_rank(item, max(item.rank, 1)) for item in (x, indices))
    for other in range(x.rank):
        x = x if other == axis else g.slice(x, other, 0, indices.shape[other])
    if indices.const is not None and (core := without_repeats(indices.const)).numel() == core.shape[axis]:
        return g.gather(x, axis, constant(core.flatten().expand(indices.shape[axis])))
    like = Value(indices.shape, x.dtype)
    return g.op(OpType.GatherElements, None, x, indices, g.sizes.vector([axis]), like=like)


@emits(aten.nonzero.default)
def nonzero(g: Builder, x: Value) -> Value:
    if x.const is not None:
        return constant(x.const.nonzero())
    x = g.with_rank(g.cast(x, torch.bool), max(x.rank, 1))
    found = g.op(OpType.Where, Extra(), x, like=Value((g.sizes.new(), x.rank), torch.int64))
    g.sizes.learn(found)
    return found


@emits(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(g: Builder, x: Value, indices: list[Value | None]) -> Value:
    axes, places = flat_indices(g, x, indices)
    first = axes[0] if are_adjacent(axes) else 0
    others = [axis for axis in range(x.rank) if axis not in axes]
    x = g.permute(x, [*others[:first], *axes, *others[first:]])
    return g.gather(g.merge_axes(x, first, first + len(axes)), first, places)


@emits(aten.masked_select.default)
def masked_select(g: Builder, x: Value, mask: Value) -> Value:
    shape = broadcast_shape(x.shape, mask.shape)
    x, mask = (g.merge_axes(g.expand(item, shape), 0, len(shape)) for item in (x, mask))
    return index(g, x, [mask])


def are_adjacent(axes: Sequence[int]) -> bool:
    """If so, NumPy's rule puts the axes of the indices in their place, and otherwise first."""
    return axes[-1] - axes[0] == len(axes) - 1


def flat_indices(g: Builder, x: Value, indices: Sequence[Value | None]) -> tuple[list[int], Value]:
    """The axes that are indexed, and the positions in them once they are merged into one."""
    by_axis: list[Value | None] = []
    for item in indices:
        if item is not None and item.dtype in (torch.bool, torch.uint8):
            found = nonzero(g, item)
            by_axis += [g.reshape(g.slice(found, 1, i, 1), found.shape[:1]) for i in range(item.rank)]
        else:
            by_axis.append(item and _from_start(g, g.cast(item, torch.int64), x.shape[len(by_axis)]))
    given = {axis: item for axis, item in enumerate(by_axis) if item is not None}
    places, *rest = given.values()
    for axis, item in zip(list(given)[1:], rest, strict=True):
        places = g.binary("ADD", g.binary("MUL", places, x.shape[axis]), item)
    return list(given), g.expand(places, broadcast_shape(*(item.shape for item in given.values())))


def _from_start(g: Builder, indices: Value, size: Size) -> Value:
    """MNN does not count negative indices from the end."""
    if indices.const is not None and (indices.const >= 0).all():
        return indices
    negative = g.cast(g.binary("GREATER", 0, indices), torch.int64)
    return g.binary("ADD", indices, g.binary("MUL", negative, size))
