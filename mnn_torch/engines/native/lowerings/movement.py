"""Ops that only move elements. Most are views."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..plan.builder import Plan, leading
from ..plan.expressions import load, number
from ..plan.views import Ints, View
from .registry import lowers, require


@lowers("view.default", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze")
def reshape(plan: Plan, y: Tensor, x: View, *_: Any) -> View:
    return plan.reshape(x, y.shape)


@lowers("alias", "detach", "clone")
def same(plan: Plan, y: Tensor, x: View, memory_format: Any = None) -> View:
    return x


@lowers("_to_copy")
def convert(plan: Plan, y: Tensor, x: View, **_: Any) -> View:
    require(y.is_cpu)
    return x if x.dtype == y.dtype else plan.map(load(x).to(y.dtype), y.shape)


@lowers("copy", "fill", "zero")
def assign(plan: Plan, y: Tensor, x: View, value: Any = 0, non_blocking: bool = False) -> View:
    new = load(value.expand(y.shape)).to(y.dtype) if isinstance(value, View) else number(value, y.dtype)
    return plan.map(new, y.shape)


@lowers("permute")
def permute(plan: Plan, y: Tensor, x: View, axes: Ints) -> View:
    return x.axes(axes)


@lowers("transpose.int", "t")
def transpose(plan: Plan, y: Tensor, x: View, first: int = 0, second: int = -1) -> View:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return x.axes(axes)


@lowers("expand")
def expand(plan: Plan, y: Tensor, x: View, *_: Any, implicit: bool = False) -> View:
    return x.expand(y.shape)


@lowers("slice.Tensor")
def narrow(
    plan: Plan, y: Tensor, x: View, axis: int = 0, start: Any = 0, end: Any = None, step: int = 1
) -> View:
    return x.narrow(axis, slice(start, end, step).indices(x.shape[axis])[0], y.shape[axis], step)


@lowers("select.int")
def select(plan: Plan, y: Tensor, x: View, axis: int, index: int) -> View:
    return x.select(axis, index % x.shape[axis])


@lowers("unbind.int")
def unbind(plan: Plan, y: Tensor, x: View, axis: int = 0) -> list[View]:
    return [x.select(axis, i) for i in range(x.shape[axis])]


@lowers("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def split(plan: Plan, y: Tensor, x: View, sizes: int | Ints, axis: int = 0) -> list[View]:
    length = x.shape[axis]
    ends = [*range(sizes, length, sizes), length] if isinstance(sizes, int) else itertools.accumulate(sizes)
    return [x.narrow(axis, start, end - start) for start, end in itertools.pairwise([0, *ends])]


@lowers("unfold")
def unfold(plan: Plan, y: Tensor, x: View, axis: int, size: int, step: int) -> View:
    require(x.ndim)
    return x.windows(axis, y.shape[axis % x.ndim], step, size)


@lowers("flip")
def flip(plan: Plan, y: Tensor, x: View, axes: Ints) -> View:
    return plan.laid_out(x.flip(axes), x.order) if x.ndim else x  # Only elementwise steps read backward.


@lowers("cat")
def cat(plan: Plan, y: Tensor, parts: Sequence[View], axis: int = 0) -> View:
    parts = [x for x in parts if x.size]
    out, start = View.new(y.shape, y.dtype, leading(parts).order), 0
    for x in parts:
        plan.copy(x, out.narrow(axis, start, x.shape[axis]))
        start += x.shape[axis]
    return out


@lowers("stack")
def stack(plan: Plan, y: Tensor, parts: Sequence[View], axis: int = 0) -> View:
    return cat(plan, y, [x.axes([*range(x.ndim), None]).move(-1, axis) for x in parts], axis)


@lowers("roll")
def roll(plan: Plan, y: Tensor, x: View, shifts: Ints, axes: Ints = ()) -> View:
    require(len(shifts) == len(axes))
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        cut = -shift % size
        x = cat(plan, y, [x.narrow(axis, cut, size - cut), x.narrow(axis, 0, cut)], axis)
    return x


@lowers("repeat")
def repeat(plan: Plan, y: Tensor, x: View, counts: Ints) -> View:
    x = x.axes([*[None] * (y.ndim - x.ndim), *range(x.ndim)])
    tiles = x.axes(i for axis in range(x.ndim) for i in (None, axis))
    return plan.reshape(
        tiles.expand([n for pair in zip(counts, x.shape, strict=True) for n in pair]), y.shape
    )


@lowers("constant_pad_nd")
def pad(plan: Plan, y: Tensor, x: View, amounts: Ints, value: Any = 0) -> View:
    margins = list(zip(amounts[::2], amounts[1::2], strict=True))
    return plan.pad(x, [(0, 0)] * (x.ndim - len(margins)) + margins[::-1], value)


@lowers("pixel_shuffle")
def pixel_shuffle(plan: Plan, y: Tensor, x: View, block: int) -> View:
    require(x.ndim == 4)
    return plan.reshape(x.split(1, y.shape[1]).split(2, block).axes((0, 1, 4, 2, 5, 3)), y.shape)


@lowers("pixel_unshuffle")
def pixel_unshuffle(plan: Plan, y: Tensor, x: View, block: int) -> View:
    require(x.ndim == 4)
    return plan.reshape(x.split(3, y.shape[3]).split(2, y.shape[2]).axes((0, 1, 3, 5, 2, 4)), y.shape)


@lowers("channel_shuffle")
def channel_shuffle(plan: Plan, y: Tensor, x: View, groups: int) -> View:
    return plan.reshape(x.split(1, groups).move(1, 2), y.shape)
