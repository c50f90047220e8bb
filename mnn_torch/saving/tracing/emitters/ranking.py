"""The largest and smallest elements, and sorting."""

from typing import Any

import torch

from ....format.schema import ArgMax, CumSum, OpType, TopKV2
from ..builder import Builder
from ..registry import aten, emits
from ..values import Size, Unsupported, Value, inverse, is_fixed
from .indexing import gather

_LONGEST_SORT = 46340  # Its square fits in an int32.


@emits(aten.argmax.default, aten.argmin.default)
def arg_extreme(g: Builder, x: Value, dim: int | None, _: bool) -> Value:
    if dim is None or not x.rank:
        x, dim = g.reshape(x, (x.numel,)), 0
    axis, kind = x.axis(dim), OpType.ArgMax if "max" in g.job.place.op else OpType.ArgMin
    if not x.is_float:
        # MNN compares the bits of integers as floats, and a cast would round the large ones.
        best = g.reduce("MAXIMUM" if kind == OpType.ArgMax else "MINIMUM", x, [axis])
        x, kind = g.cast(g.equal(x, best), torch.float32), OpType.ArgMax
    x = g.reshape(x, (*x.shape, 1)) if x.rank == 1 else x
    like = Value((*x.shape[:axis], *x.shape[axis + 1 :]), torch.int64)
    return g.op(kind, ArgMax(axis=axis, top_k=1), x, like=like)


@emits(aten.max.dim, aten.min.dim)
def extreme(g: Builder, x: Value, dim: int, keep: bool) -> list[Value]:
    name = "MAXIMUM" if g.job.place.op == "max" else "MINIMUM"
    return [g.reduce(name, x, [x.axis(dim)] if x.rank else []), arg_extreme(g, x, dim, keep)]


@emits(aten.topk.default)
def top_k(g: Builder, x: Value, k: Size, dim: int, largest: bool, _: bool) -> list[Value]:
    x, order = _axis_last(g, x, dim)
    return [g.permute(y, order) for y in _top(g, x, k, largest)]


@emits(aten.sort.default)
def sort(g: Builder, x: Value, dim: int, descending: bool) -> list[Value]:
    """MNN leaves equal elements in any order, and torch in the one they had."""
    x, order = _axis_last(g, x, dim)
    axis, size = x.rank - 1, x.shape[-1]
    if is_fixed(size) and size > _LONGEST_SORT:
        raise Unsupported(f"of more than {_LONGEST_SORT:,} elements")
    values, places = _top(g, x, size, descending)
    previous = g.binary("MAXIMUM", g.binary("SUB", g.arange(size), 1), 0)
    changes = g.cast(g.negate(g.equal(values, g.gather(values, axis, previous))), torch.int64)
    runs = g.op(OpType.CumSum, CumSum(), changes, g.sizes.vector([axis]), like=changes)
    _, stable = _top(g, g.binary("ADD", g.binary("MUL", runs, size), places), size, False)
    return [g.permute(y, order) for y in (values, gather(g, places, axis, stable))]


@emits(aten.sort.stable)
def stable_sort(g: Builder, x: Value, _: Any, dim: int, descending: bool) -> list[Value]:
    return sort(g, x, dim, descending)


def _axis_last(g: Builder, x: Value, dim: int) -> tuple[Value, tuple[int, ...]]:
    """``x`` with this axis at the end, and the order that puts it back."""
    x = g.with_rank(x, max(x.rank, 1))
    order = [*(axis for axis in range(x.rank) if axis != x.axis(dim)), x.axis(dim)]
    return g.permute(x, order), inverse(order)


def _top(g: Builder, x: Value, k: Size, largest: bool) -> list[Value]:
    like = [Value((*x.shape[:-1], k), dtype) for dtype in (x.dtype, torch.int64)]
    return g.ops(OpType.TopKV2, TopKV2(sorted=True, largest=largest), x, g.sizes.vector([k]), like=like)
