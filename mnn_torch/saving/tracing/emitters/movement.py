"""Ops that only change shapes, or cut and join tensors."""

import itertools
from typing import Any

import sympy
import torch
from torch import Tensor

from ....format.schema import OpType
from ..builder import Builder
from ..registry import aten, emits, prims, rewrites
from ..sizes import as_size, larger
from ..values import Size, Unsupported, Value, constant, is_fixed
from .elementwise import operands


@emits(
    aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze, aten.alias.default,
    aten.clone.default, aten.detach.default, aten.lift_fresh_copy.default, prims.split_dim.default,
    prims.collapse_view.default, prims.view_of.default, prims.squeeze.default,
)  # fmt: skip
def view(g: Builder, x: Value, *_: Any) -> Value:
    return g.reshape(x, g.out.shape)


@emits(aten.native_dropout.default)
def dropout(g: Builder, x: Value, rate: float, train: bool | None) -> list[Value]:
    if train is not False and rate:
        raise Unsupported("in training mode")
    return [x, g.expand(g.value(True, torch.bool), x.shape)]


@emits(aten.permute.default)
def permute(g: Builder, x: Value, dims: list[int]) -> Value:
    return g.permute(x, dims)


@emits(aten.expand.default)
def expand(g: Builder, x: Value, *_: Any) -> Value:
    return g.expand(x, g.out.shape)


@emits(prims.broadcast_in_dim.default)
def broadcast_in_dim(g: Builder, x: Value, shape: list[Size], dims: list[int]) -> Value:
    sizes = dict(zip(dims, x.shape, strict=True))
    return expand(g, g.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]))


@emits(aten.copy.default)
def copy(g: Builder, target: Value, source: Value, _: bool) -> Value:
    return expand(g, *operands(g, source))


@emits(aten.repeat.default)
def repeat(g: Builder, x: Value, counts: list[Size]) -> Value:
    x = g.with_rank(x, len(counts))
    return x if x.shape == g.out.shape else g.op(OpType.Tile, None, x, g.sizes.vector(counts))


@emits(aten.cat.default)
def cat(g: Builder, xs: list[Value], dim: int) -> Value:
    return g.concat(operands(g, *(x for x in xs if x.rank == g.out.rank)), g.out.axis(dim))


def first_position(start: Size | None, size: Size) -> Size:
    """Where a slice begins, counted from the start of the axis."""
    if start is None:
        return 0
    if sympy.sympify(start).is_negative:
        return larger(size + start, 0)
    return start if sympy.sympify(start).is_nonnegative else as_size(sympy.Piecewise(
        (larger(size + start, 0), start < 0), (start, True)
    ))  # fmt: skip


@emits(aten.slice.Tensor)
def slice_(g: Builder, x: Value, dim: int, start: Size | None, stop: Size | None, step: Size) -> Value:
    axis = x.axis(dim)
    return g.slice(x, axis, first_position(start, x.shape[axis]), g.out.shape[axis], step)


@emits(aten.select.int)
def select(g: Builder, x: Value, dim: int, index: Size) -> Value:
    axis = x.axis(dim)
    return g.slice(x, axis, first_position(index, x.shape[axis]), 1)


@emits(aten.split_with_sizes.default)
def split(g: Builder, x: Value, lengths: list[Size], dim: int) -> list[Value]:
    starts = itertools.accumulate(lengths, initial=0)
    return [
        g.slice(x, x.axis(dim), start, length) if length != 0 or not is_fixed(*like.shape) else
        constant(torch.empty(like.shape, dtype=x.dtype))
        for start, length, like in zip(starts, lengths, g.out, strict=False)
    ]  # fmt: skip


@emits(aten.flip.default)
def flip(g: Builder, x: Value, dims: list[int]) -> Value:
    for axis in map(x.axis, dims if x.rank else ()):
        x = g.op(OpType.Reverse, None, x, g.sizes.vector([axis])) if x.shape[axis] != 1 else x
    return x


@emits(aten.as_strided.default)
def as_strided(g: Builder, x: Value, shape: list[Size], strides: list[Size], offset: Size | None) -> Value:
    traced: Any = g.node.args[0]
    traced = traced.meta["val"]
    own = [g.sizes.of(stride) for stride in traced.stride()]
    order = sorted(range(x.rank), key=lambda axis: -sympy.sympify(own[axis]).subs(_hints(own)))
    x = g.permute(x, order)
    dense = [Value(x.shape[axis + 1 :], x.dtype).numel for axis in range(x.rank)]
    start = 0 if offset is None else offset - g.sizes.of(traced.storage_offset())
    if any(x.shape[i] != 1 and own[axis] != dense[i] for i, axis in enumerate(order)):
        raise Unsupported("of a tensor with gaps")
    last = start + sum((n - 1) * k for n, k in zip(shape, strides, strict=True))
    if is_fixed(start, last, x.numel) and (start < 0 or last >= x.numel):
        raise Unsupported("past the ends of a view")
    places = g.value(start, torch.int64)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        steps = g.binary("MUL", g.arange(size), stride)
        places = g.binary("ADD", g.reshape(steps, (size, *[1] * (len(shape) - axis - 1))), places)
    if places.const is not None and torch.equal(places.const.flatten(), torch.arange(places.numel)):
        return g.slice(g.reshape(x, (x.numel,)), 0, 0, places.numel)
    return g.gather(g.reshape(x, (x.numel,)), 0, places)


def _hints(sizes: list[Size]) -> dict[Size, int]:
    return {symbol: 2 for size in sizes for symbol in sympy.sympify(size).free_symbols}


@rewrites(aten.unfold.default)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    if not x.ndim:
        return x.unsqueeze(0)[:size]
    dim %= x.ndim
    starts = torch.arange((x.shape[dim] - size) // step + 1) * step
    windows = x.index_select(dim, (starts[:, None] + torch.arange(size)).flatten())
    return windows.unflatten(dim, (starts.shape[0], size)).movedim(dim + 1, -1)


@emits(aten.diagonal.default)
def diagonal(g: Builder, x: Value, offset: int, first: int, second: int) -> Value:
    axes = x.axis(first), x.axis(second)
    x = g.permute(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    width, flat = x.shape[-1], g.merge_axes(x, x.rank - 2, x.rank)
    return g.slice(flat, x.rank - 2, offset if offset >= 0 else -offset * width, g.out.shape[-1], width + 1)
