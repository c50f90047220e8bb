"""Gathers. They are elementwise, so they fuse with what computes their indices and what follows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan.builder import Plan, constant
from ..plan.expressions import Expr, load
from ..plan.views import View
from .reductions import along
from .registry import lowers, require


def gathered(x: View, start: View, picks: dict[int, Expr]) -> Expr:
    """The elements of ``start``, a view of ``x`` at the first place of some axes, moved along those."""
    axes = tuple((x.shape[axis], x.strides[axis]) for axis in picks)
    return Expr("gather", x.dtype, tuple(picks.values()), start, axes)


def from_tables(x: View, tables: dict[int, Tensor]) -> Expr:
    """``x`` at a list of places along each of some axes."""
    shape = [len(tables[axis]) if axis in tables else size for axis, size in enumerate(x.shape)]
    picks = {axis: along(constant(table, torch.int32), axis, shape) for axis, table in tables.items()}
    return gathered(
        x, x.axes(None if axis in tables else axis for axis in range(x.ndim)).expand(shape), picks
    )


def _advanced(plan: Plan, y: Tensor, x: View, indices: dict[int, View], wraps: bool) -> View:
    """As NumPy indexes: the indices' axes take the place of neighbouring ones, and otherwise come first."""
    require(all(index.dtype in (torch.int32, torch.int64) and index.size for index in indices.values()))
    rest, new = [axis for axis in range(x.ndim) if axis not in indices], y.ndim - x.ndim + len(indices)
    place = min(indices) if max(indices) - min(indices) < len(indices) else 0
    picks = {}
    for axis, index in indices.items():
        checked = index.is_constant and 0 <= index.tensor().min() <= index.tensor().max() < x.shape[axis]
        index = constant(index.tensor(), torch.int32) if checked else index
        pick = load(index.axes([*range(index.ndim), *[None] * (len(rest) - place)]).expand(y.shape))
        picks[axis] = (
            pick.compare("lt", 0).select(pick + x.shape[axis], pick) if wraps and not checked else pick
        )
    start = x.axes([*rest[:place], *[None] * new, *rest[place:]]).expand(y.shape)
    axis = y.ndim - 1
    if (inner := x.innermost) is not None and inner in rest and x.shape[inner] > plan.target.lanes // 4:
        axis = rest.index(inner) + new * (rest.index(inner) >= place)
    order = [*(i for i in range(y.ndim) if i != axis), axis] if y.ndim else []
    return plan.map(gathered(x, start, picks), y.shape, order)


@lowers("index.Tensor", "_unsafe_index.Tensor")
def index(plan: Plan, y: Tensor, x: View, indices: Sequence[View | None]) -> View:
    return _advanced(plan, y, x, {axis: view for axis, view in enumerate(indices) if view}, wraps=True)


@lowers("index_select")
def index_select(plan: Plan, y: Tensor, x: View, axis: int, places: View) -> View:
    require(x.ndim)
    return _advanced(plan, y, x, {axis % x.ndim: places.expand([places.size])}, wraps=False)


@lowers("embedding")
def embedding(plan: Plan, y: Tensor, table: View, places: View, *_: Any) -> View:
    return _advanced(plan, y, table, {0: places}, wraps=False)


@lowers("gather")
def gather(plan: Plan, y: Tensor, x: View, axis: int, places: View, sparse_grad: bool = False) -> View:
    require(x.ndim and places.ndim)
    strides = tuple(0 if i == axis % x.ndim else stride for i, stride in enumerate(x.strides))
    start = View(x.buffer, places.shape, strides, x.offset)
    return plan.map(gathered(x, start, {axis: load(places)}), y.shape, places.order)
